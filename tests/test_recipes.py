"""Every recipe runs on a tiny model of its architecture, with data in the layout of its real data set."""

import json
import os
from pathlib import Path

import chats
import datasets
import families
import launch
import pytest
import tiny
import torch
import yaml
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from tokenizers import normalizers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, LlamaTokenizer

from trl_c2dpo import data as preferences
from trl_c2dpo.cli import main, recipes, settings
from trl_c2dpo.report import verdict
from trl_c2dpo.rewards import contains_answer
from trl_c2dpo.system.loading import load_policy

PAIRS = tiny.pairs(20)
ZEPHYR = (recipes.FOLDER / "zephyr.jinja").read_text()
SHORT = ["--fdpo_generation_kwargs", '{"max_new_tokens": 4}', "--fdpo_margin", "0.01"]


def run(command, recipe, **flags):
    extra = flags.pop("extra", [])
    assert main([command, "--config", recipe, *(x for k, v in flags.items() for x in (f"--{k}", str(v))), *extra]) == 0


def hub_folder(folder, **splits):
    for name, rows in splits.items():
        Dataset.from_list(rows).to_parquet(folder / f"data/{name}-00000-of-00001.parquet")
    return folder


def ultrafeedback(folder):
    def row(pair):
        user = {"content": pair["prompt"], "role": "user"}
        chosen, rejected = ([user, {"content": pair[side], "role": "assistant"}] for side in ("chosen", "rejected"))
        scores = {"score_chosen": 8.0, "score_rejected": 3.0}
        return {
            "prompt": pair["prompt"],
            "prompt_id": "0",
            "chosen": chosen,
            "rejected": rejected,
            "messages": chosen,
            **scores,
        }

    rows = list(map(row, PAIRS))
    return hub_folder(folder, train_prefs=rows[:18], test_prefs=rows[18:], train_sft=rows[:3])


def reward_model(folder, kind="llama", **config):
    return tiny.save(folder, kind, auto=AutoModelForSequenceClassification, **{"num_labels": 1, **config})


def logs(folder, key):
    return [x[key] for x in json.loads((folder / "trainer_state.json").read_text())["log_history"] if key in x]


def assert_trained(folder, start):
    """The folder loads in plain transformers, and holds other weights than `start`."""
    assert {"README.md", "resolved_config.yaml"} <= {path.name for path in folder.iterdir()}
    assert AutoTokenizer.from_pretrained(folder)("a").input_ids == tiny.tokenizer()("a").input_ids
    before, after = (AutoModelForCausalLM.from_pretrained(x).get_output_embeddings().weight for x in (start, folder))
    assert 0 < (after - before).abs().max() < 0.1


@pytest.mark.parametrize("name", recipes.names())
def test_a_recipe_opens_with_its_command_and_hardware(name):
    launch, hardware = recipes.find(name).read_text().splitlines()[:2]
    assert name in launch and "--config" in launch and hardware.startswith("# Hardware: ")
    in_this_file = name.replace("_alpaca_", "_{data}_").replace("_hh_", "_{data}_")
    assert f'"{in_this_file}"' in Path(__file__).read_text(), "a recipe needs a test that runs it"


@pytest.mark.parametrize(
    ("recipe", "kind"), [("zephyr_c2dpo", "mistral"), ("olmo2_13b_c2dpo", "olmo2"), ("zephyr_c2dpo_fdpo", "mistral")]
)
def test_ultrafeedback_recipes(tmp_path, recipe, kind):
    model, out = tiny.save(tmp_path / "model", kind), tmp_path / "out"
    extra = (
        ["--fdpo_reward_model", reward_model(tmp_path / "reward"), *SHORT, "--fdpo_margin", "9"]
        if "fdpo" in recipe
        else []
    )
    run(
        "train",
        recipe,
        model_name_or_path=model,
        dataset_name=ultrafeedback(tmp_path / "data"),
        output_dir=out,
        extra=extra,
    )
    assert_trained(out, model)
    assert logs(out, "eval_c2/penalty") and (out / "report.html").exists()
    assert json.loads((out / "displacement.json").read_text())["pairs_total"] == 18
    assert yaml.safe_load((out / "resolved_config.yaml").read_text())["beta"] == 0.01
    assert (AutoTokenizer.from_pretrained(out).chat_template.strip() == ZEPHYR.strip()) == ("zephyr" in recipe)


def test_the_capitals_recipe_trains_on_places_that_no_other_split_has(tmp_path, model_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("train", "capitals", model_name_or_path=model_dir, max_steps=2)
    found = json.loads((tmp_path / "runs/capitals/displacement.json").read_text())
    assert (found["pairs_total"], found["held_out_total"]) == (48, 64)
    rows = [
        row
        for split in ("train", "validation", "test")
        for row in preferences.load(recipes.FOLDER / "capitals", split)
    ]
    assert len({row["prompt"][-1]["content"] for row in rows}) == 160
    answers = [row["answer"] for row in rows]
    assert set(contains_answer([row["chosen"] for row in rows], answers)) == {1}
    assert set(contains_answer([row["rejected"] for row in rows], answers)) == {0}


@pytest.mark.parametrize("recipe", [name for name in recipes.names() if name.startswith("zephyr")])
def test_zephyr_recipes_find_their_template_from_any_folder(tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(tmp_path)
    assert Path(recipes.read_config(recipe)["chat_template_path"]).read_text() == ZEPHYR


def turns(**texts):
    return [{"role": role, "content": text} for role, text in texts.items()]


@pytest.mark.parametrize("marks_in_normalizer", [False, True])
@pytest.mark.parametrize("system", ["", "Be brief."])
def test_zephyr_gets_the_tokens_that_it_was_tuned_on(marks_in_normalizer, system):
    """The handbook tokenized the text without a BOS, then put one in front. Mistral marks a space after each."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127))]
    tokenizer = LlamaTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}, merges=[], legacy=True)
    if marks_in_normalizer:  # the older form of the same tokenizer
        core = tokenizer.backend_tokenizer
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.pre_tokenizer = None
    tokenizer.chat_template = ZEPHYR
    prompt = (turns(system=system) if system else []) + turns(user="Is it so?")
    pair = {"prompt": prompt, "chosen": turns(assistant="It is."), "rejected": turns(assistant="No.")}
    (row,) = preferences.prepare(Dataset.from_list([pair]), tokenizer, max_length=None)
    opening = f"<|system|>\n{system}</s>\n<|user|>\nIs it so?</s>\n<|assistant|>\n"
    assert row["prompt_ids"] == [1, *tokenizer.encode(opening, add_special_tokens=False)]
    whole = tokenizer.encode(opening + "It is.</s>\n", add_special_tokens=False)
    assert row["prompt_ids"] + row["chosen_ids"] == [1, *whole]


@pytest.mark.parametrize("bos", [None, "<|im_start|>", "<|im_end|>"])
def test_the_zephyr_template_suits_other_tokenizers(bos):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = ZEPHYR, bos
    text = preferences.render(tokenizer, turns(user="a", assistant="b") + turns(user="c"))
    expected = "<|system|>\n$\n<|user|>\na$\n<|assistant|>\nb$\n<|user|>\nc$\n<|assistant|>\n"
    assert text == (bos or "") + expected.replace("$", "<|im_end|>")


@pytest.mark.parametrize("data", ["alpaca", "hh"])
def test_a_pythia_proxy_trains_in_fp32(data):
    """With `use_cpu`, the recipe's precision stands, as it does on a GPU. TRL's default is bf16."""
    job = settings.parse("reward", ["--config", f"pythia_{data}_reward", "--use_cpu"], "trl:RewardConfig")
    assert (job.args.bf16, job.args.fp16, job.model.dtype) == (False, False, "float32")


@pytest.mark.parametrize("on_the_hub", [False, True])
def test_gptj_evaluates_on_a_slice(tmp_path, monkeypatch, on_the_hub):
    splits, flags = {"train": PAIRS, "validation": tiny.pairs(2100)}, ["--config", "gptj_tldr_c2dpo"]
    if on_the_hub:
        loaded = datasets.DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()})
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: loaded)
    else:
        flags += ["--dataset_name", str(hub_folder(tmp_path, **splits))]
    train, held_out, _ = settings.parse("train", flags, "trl_c2dpo:C2DPOConfig").datasets()
    assert (len(train), len(held_out)) == (20, 2000)


def test_qlora_starts_from_an_adapter(tmp_path):
    base, out = tiny.save(tmp_path / "base", "mistral"), tmp_path / "out"
    start = LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapter = get_peft_model(AutoModelForCausalLM.from_pretrained(base), start)
    adapter.save_pretrained(tmp_path / "sft")
    tiny.tokenizer().save_pretrained(tmp_path / "sft")
    data = ultrafeedback(tmp_path / "data")
    run(
        "train",
        "zephyr_c2dpo_qlora",
        model_name_or_path=tmp_path / "sft",
        dataset_name=data,
        output_dir=out,
        logging_steps=1,
    )
    assert logs(out, "loss")[0] == pytest.approx(0.693, abs=1e-3)
    result = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out)
    ids = torch.arange(20)[None]
    untouched = AutoModelForCausalLM.from_pretrained(base)(ids).logits
    moved = (result(ids).logits - adapter(ids).logits).abs().max()
    assert result.peft_config["default"].r == 128 and 0 < moved < (untouched - adapter(ids).logits).abs().max() / 10


def test_gptj_on_tldr(tmp_path):
    model = tiny.save(tmp_path / "model", "gptj", chat=False)
    posts = [{**row, "prompt": f"POST: {row['prompt']}\n\nTL;DR:"} for row in PAIRS]
    summaries = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in posts]
    data = hub_folder(tmp_path / "tldr", train=summaries[:18], validation=summaries[18:])
    run("sft", "gptj_tldr_sft", model_name_or_path=model, dataset_name=data, output_dir=tmp_path / "sft")
    assert_trained(tmp_path / "sft", model)
    data = hub_folder(tmp_path / "preferences", train=posts[:18], validation=posts[18:])
    run(
        "train", "gptj_tldr_c2dpo", model_name_or_path=tmp_path / "sft", dataset_name=data, output_dir=tmp_path / "out"
    )
    assert_trained(tmp_path / "out", tmp_path / "sft")


@pytest.mark.parametrize("data", ["alpaca", "hh"])
def test_the_pythia_chain(tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    model, gold = tiny.save(tmp_path / "model", "gpt_neox", chat=False), reward_model(tmp_path / "gold", "bert")
    source = tmp_path / "data"
    if data == "alpaca":
        hub_folder(
            source,
            train=[{"instruction": row["prompt"], "input": "", "output": row["chosen"], "text": ""} for row in PAIRS],
        )
    else:
        rows = [
            {side: f"\n\nHuman: {row['prompt']}\n\nAssistant:{row[side]}" for side in ("chosen", "rejected")}
            for row in PAIRS
        ]
        Dataset.from_list(rows).to_json(source / "helpful-base/train.jsonl.gz", compression="gzip")
    run("sft", f"pythia_{data}_sft", model_name_or_path=model, dataset_name=source)
    run("pairs", f"pythia_{data}_pairs", dataset_name=source, reward_model=gold, max_new_tokens=4)
    run("reward", f"pythia_{data}_reward", model_name_or_path=model, learning_rate=0.003, num_train_epochs=4)
    run("train", f"pythia_{data}_fdpo", num_train_epochs=3, extra=SHORT)
    out = tmp_path / f"runs/pythia_{data}_fdpo"
    assert_trained(out, tmp_path / f"runs/pythia_{data}_sft")
    assert sum(logs(out, "fdpo/dropped")) + logs(out, "fdpo/kept")[-1] == 20


@pytest.mark.parametrize("recipe", ["quickstart", "quickstart_fdpo"])
def test_quickstart(tmp_path, monkeypatch, capsys, model_dir, recipe):
    monkeypatch.chdir(tmp_path)
    sentiment = reward_model(
        tmp_path / "reward", "bert", num_labels=2, id2label={0: "NEGATIVE", 1: "POSITIVE"}, seed=1
    )
    extra = ["--fdpo_reward_model", sentiment, *SHORT] if "fdpo" in recipe else []
    run("train", recipe, model_name_or_path=model_dir, num_train_epochs=1, extra=extra)
    assert_trained(tmp_path / "runs" / recipe, model_dir)
    assert "Trained pairs: mean log-ratio" in capsys.readouterr().out


FSDP_CLI = Path(__file__).with_name("fsdp_cli.py")


def test_the_70b_recipe_on_two_fsdp2_ranks_resumes_exactly_after_a_kill(tmp_path):
    model = tiny.save(tmp_path / "model")
    flags = f"--model_name_or_path {model} --dataset_name {ultrafeedback(tmp_path / 'data')} --use_cpu --bf16"
    flags += " --ddp_backend gloo --gradient_accumulation_steps 1 --save_steps 2 --learning_rate 1e-3"
    command = [FSDP_CLI, "train", "--config", "llama3_70b_c2dpo_lora", *flags.split(), "--output_dir"]
    assert "Using the packed forward" in launch.run(*command, tmp_path / "whole")
    launch.run(*command, tmp_path / "cut", succeeds=False, env=os.environ | {"KILL_AT": "3"})
    assert "checkpoint-2" in launch.run(*command, tmp_path / "cut")
    whole, cut = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("whole", "cut"))
    torch.testing.assert_close(cut, whole, rtol=0, atol=0)
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), tmp_path / "whole")
    assert all(x.any() for name, x in loaded.named_parameters() if "lora_B" in name)
    assert "On held-out pairs" in verdict(tmp_path / "whole")


def test_the_reasoning_recipes_from_problems_to_a_filtered_run_on_two_fsdp2_ranks(tmp_path, server):
    model, pairs, out = tmp_path / "model", tmp_path / "pairs.jsonl", tmp_path / "out"
    tokenizer = chats.tokenizer("qwen3_5_think")
    families.model("qwen3_5", vocab_size=len(tokenizer), max_position_embeddings=512).save_pretrained(model)
    tokenizer.save_pretrained(model)
    problems = [{"prompt": turns(user=f"What is 5 - 1? ({n})"), "solution": "$4$"} for n in range(5)]

    def solve(body):  # a random model never would
        reply = {"reasoning_content": "Take one away.", "content": f"\\boxed{{{3 + body['seed'] % 2}}}"}
        return {"message": {"role": "assistant", **reply}}

    server.answer, data = solve, hub_folder(tmp_path / "data", train=problems)
    run("pairs", "qwen35_math_pairs", dataset_name=data, output=pairs, model_url=server.url)
    rows = list(map(json.loads, pairs.read_text().splitlines()))
    assert {(x["chosen"][0]["content"], x["rejected"][0]["content"], x["solution"]) for x in rows} == {
        ("\\boxed{4}", "\\boxed{3}", "$4$")
    }
    flags = f"--model_name_or_path {model} --dataset_name {pairs} --output_dir {out} --ddp_backend gloo".split()
    flags += ["--num_train_epochs", "2", *SHORT[:2]]
    printed = launch.run(FSDP_CLI, "train", "--config", "qwen35_math_c2dpo", *flags)
    assert "agrees with the labels on 100.0%" in printed and "c2_lambda=2e-05" in printed
    assert (logs(out, "fdpo/kept"), logs(out, "fdpo/sample_reward")) == ([len(rows)], [0])
    before, after = (load_policy(folder)[0].get_output_embeddings().weight for folder in (model, out))
    assert 0 < (after - before).abs().max() < 0.1
