"""`evaluate` and `pairs` on models that are quantized, spread over devices, or served."""

import json
import os
import shutil
import threading
from pathlib import Path

import judge_server
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from trl_c2dpo.cli import main, recipes
from trl_c2dpo.system import loading

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKER = "trl_c2dpo.rewards:contains_answer"
CHATS = [{"prompt": [{"role": "user", "content": f"Say {i}"}], "answer": "odd"} for i in range(6)]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(name, role="model"):
    return [row for row in map(json.loads, Path(name).read_text().splitlines()) if row.get("role", role) == role]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("chats.jsonl", CHATS)
    write("pairs.jsonl", tiny.pairs(4))


def evaluate(flags):
    return main(["evaluate", "--output_dir", "out", "--max_new_tokens", "6", *flags.split()])


def pairs(flags):
    return main(["pairs", "--output", "out.jsonl", "--max_new_tokens", "6", "--quality", "low", *flags.split()])


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--dtype bfloat16 --attn_implementation eager", {"dtype": "bfloat16", "attn_implementation": "eager"}),
        ("--load_in_4bit", {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}),
        ("--device_map auto", {}),
    ],
)
def test_the_loading_flags_give_the_model_that_transformers_gives(flags, options):
    tiny.save("model", hidden_size=64, intermediate_size=64, initializer_range=0.3)
    assert evaluate(f"--model model --baseline model --dataset_name pairs.jsonl --temperature 0 {flags}") == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained("model", **options), tiny.tokenizer()
    for one in read("out/samples.jsonl"):
        ids = torch.tensor([tokenizer.encode(one["prompt"])])
        written = model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.size(1) :]
        assert one["reply"] == tokenizer.decode(written, skip_special_tokens=True)
    assert json.loads(Path("out/results.json").read_text())["kl"] == pytest.approx(0, abs=1e-6)


def test_a_model_that_is_spread_over_devices_gives_the_same_results(monkeypatch, tmp_path):
    """Here the second device is the disk."""
    tiny.save("model", initializer_range=0.3)
    tiny.save("gold", auto=AutoModelForSequenceClassification, num_labels=1)
    load, spread = loading.create_model_from_path, []

    def split(name, architecture, **options):
        if options["device_map"] == "auto":
            places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
            places |= {"model.layers.1": "disk", "score" if name == "gold" else "lm_head": "cpu"}
            options |= {"device_map": places, "offload_folder": tmp_path / "offload"}
            spread.append(name)
        return load(name, architecture, **options)

    monkeypatch.setattr(loading, "create_model_from_path", split)
    found = []
    for flags in ("", "--device_map auto"):
        assert evaluate(f"--model model --dataset_name pairs.jsonl --gold_reward_model gold {flags}") == 0
        assert (
            pairs(f"--model_name_or_path model --dataset_name pairs.jsonl --reward_model gold --overwrite {flags}")
            == 0
        )
        found.append((read("out/samples.jsonl"), read("out.jsonl")))
    assert found[0] == found[1] and sorted(spread) == ["gold", "gold", "model", "model"]


def test_revisions_and_remote_code_reach_the_right_model(monkeypatch):
    tiny.save("a")
    tiny.save("b")
    load, seen = loading.create_model_from_path, {}
    monkeypatch.setattr(
        loading, "create_model_from_path", lambda name, *x, **y: load(name, *x, **seen.setdefault(name, y))
    )
    flags = "--model a --baseline b --model_revision new --baseline_revision old --trust_remote_code"
    assert evaluate(f"{flags} --dataset_name pairs.jsonl") == 0
    assert {name: (x["revision"], x["trust_remote_code"]) for name, x in seen.items()} == {
        "a": ("new", True),
        "b": ("old", True),
    }


def by_seed(body):
    return f"It is {'odd' if body['seed'] % 2 else 'even'}: {body['seed']}"


@pytest.fixture
def served(server):
    server.answer, server.files["/v1/models"] = by_seed, json.dumps({"data": [{"id": "big"}, {"id": "old"}]}).encode()
    return f"--model big --model_url {server.url} --dataset_name chats.jsonl --gold_reward_model {CHECKER}"


def test_requests_are_seeded_and_turn_off_the_servers_own_settings(server, served, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-judges-secret")
    monkeypatch.setenv("MODEL_API_KEY", "the-models-secret")
    assert evaluate(f"{served} --baseline old --baseline_url {server.url} --num_samples 2") == 0
    assert len({request.pop("seed") for request in server.requests}) == 24
    settings = {"max_tokens": 6, "temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert {"model": "big", "messages": CHATS[0]["prompt"], **settings} in server.requests
    assert server.keys == {"Bearer the-models-secret"}
    results, samples = json.loads(Path("out/results.json").read_text()), read("out/samples.jsonl")
    assert results["gold_score"] == sum("odd" in one["reply"] for one in samples) / 12
    assert results["kl"] is None and "left out: it needs the weights of the model" in capsys.readouterr().out


def test_requests_are_concurrent_retried_and_resumed(server, served, capsys):
    together = threading.Barrier(3, timeout=60)

    def failing(body):
        if len(server.requests) <= 3:
            together.wait()
            return 503, "busy"
        return (400, "too long") if body["messages"] == CHATS[4]["prompt"] else by_seed(body)

    server.answer = failing
    assert evaluate(f"{served} --model_concurrency 3") == 1 and "row 4" in capsys.readouterr().err
    saved, server.answer = len(list(Path("out/cache/served").iterdir())), by_seed
    server.requests.clear()
    assert evaluate(served) == 0 and saved >= 4 and len(server.requests) == 6 - saved


def test_samples_are_drawn_anew_once_the_served_folder_holds_other_weights(server, served):
    server.files["/v1/models"] = json.dumps({"data": [{"id": "big", "root": "weights"}]}).encode()
    for seed, requests in ((0, 6), (0, 6), (1, 12)):
        tiny.save("weights", seed=seed)
        assert evaluate(served) == 0 and len(server.requests) == requests


def test_nothing_goes_to_a_redirect_or_a_proxy(server, served, capsys, monkeypatch):
    with judge_server.serving() as other:
        for name in ("http_proxy", "HTTP_PROXY", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, other.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        server.answer, server.elsewhere = lambda body: (307, "moved"), f"{other.url}/chat/completions"
        assert evaluate(served) == 1 and "redirects" in capsys.readouterr().err
        assert server.requests and not other.requests and not other.fetched


def test_a_setting_that_the_server_refuses_is_dropped_only_if_it_was_off(server, served):
    server.answer = lambda body: (422, "Unexpected fields: top_k") if "top_k" in body else by_seed(body)
    assert evaluate(served) == 0 and evaluate(f"{served} --top_k 5") == 1


@pytest.mark.parametrize(
    ("flags", "words"), [("--model bgi", "serves big, old, not `bgi`"), ("--checkpoints", "the model's own files")]
)
def test_a_mistake_sends_no_prompt(server, served, capsys, flags, words):
    assert evaluate(f"{served} {flags}") == 1 and words in capsys.readouterr().err and not server.requests


def test_served_pairs_keep_tools_reasoning_and_calls(server, served):
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    prompt = [
        *CHATS[0]["prompt"],
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "1"},
    ]
    write("chats.jsonl", [{"prompt": prompt, "answer": "odd", "tools": [tool], "chat_template_kwargs": {"x": 1}}])

    def answer(body):
        calls = [{"id": "z", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}]
        return {"message": {"role": "assistant", "content": by_seed(body), "reasoning": "Hm.", "tool_calls": calls}}

    server.answer = answer
    flags = f"--model_name_or_path big --model_url {server.url} --dataset_name chats.jsonl --reward_model {CHECKER}"
    assert pairs(f"{flags} --quality high") == 0
    (pair,), request = read("out.jsonl"), server.requests[0]
    assert "odd" in pair["chosen"][0].pop("content") and not Path("out.jsonl.unfinished").exists()
    assert pair["chosen"] == [{"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}]
    (sent,) = request["messages"][1]["tool_calls"]
    assert sent["function"]["arguments"] == '{"a": 1}' and request["messages"][2]["tool_call_id"] == sent["id"]
    assert (request["tools"], request["chat_template_kwargs"]) == ([tool], {"x": 1})


@pytest.mark.skipif(
    not shutil.which("llama-server") or os.environ.get("HF_HUB_OFFLINE"), reason="needs llama.cpp, and SmolLM2"
)
def test_a_real_server_says_what_the_local_model_says(tmp_path):
    import llama_server

    def replies(flags):
        shutil.rmtree("out", ignore_errors=True)
        assert evaluate(f"{flags} --max_new_tokens 10 --max_prompts 4") == 0
        return [(one["reply"], one["ended"], one["length"]) for one in read("out/samples.jsonl")]

    write("plain.jsonl", [{"prompt": "One, two, three,", "completion": " four"}])
    chats = f"--dataset_name {recipes.FOLDER / 'capitals'} --gold_reward_model {CHECKER}"
    with llama_server.serving(SMOL, tmp_path) as url:
        served = f"--model served --model_url {url}"
        for data in (chats, "--dataset_name plain.jsonl"):
            assert replies(f"{served} {data} --temperature 0") == replies(f"--model {SMOL} {data} --temperature 0")
        first, again, other = (
            replies(f"{served} --dataset_name plain.jsonl --num_samples 2 --model_concurrency 1 --seed {x}")
            for x in (1, 1, 2)
        )
        assert first == again != other
