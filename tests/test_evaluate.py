"""`trl-c2dpo evaluate` and tracking on tiny models, against plain transformers and a loopback judge."""

import contextlib
import json
import shutil
from pathlib import Path
from statistics import fmean

import judge_server
import launch
import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback

from trl_c2dpo import C2DPOConfig, C2DPOTrainer
from trl_c2dpo.cli import main
from trl_c2dpo.evaluation import cached_models, mt_bench
from trl_c2dpo.evaluation.tracking import Tracker
from trl_c2dpo.generation.sampling import log_probs
from trl_c2dpo.generation.shared_policy import SharedPolicy

PAIRS = tiny.pairs(6)


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path, role=None):
    return [row for row in map(json.loads, path.read_text().splitlines()) if role in (None, row["role"])]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    tiny.save(folder / "model", seed=1, initializer_range=0.15)
    tiny.save(folder / "baseline", seed=2, initializer_range=0.15)
    tiny.save(folder / "gold", chat=False, auto=AutoModelForSequenceClassification, num_labels=1)
    write_lines(folder / "pairs.jsonl", PAIRS)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def flags(home, out):
    def build(server=None, **given):
        settings = {"model": home / "model", "baseline": home / "baseline", "dataset_name": home / "pairs.jsonl"}
        settings |= {"output_dir": out, "max_new_tokens": 6}
        settings |= {"judge_url": server.url, "judge_model": "stand-in"} if server else {}
        settings = {name: value for name, value in (settings | given).items() if value is not None}
        return [f"--{name}" if value is True else f"--{name}={value}" for name, value in settings.items()]

    return build


@pytest.fixture
def evaluate(flags, out):
    def run(server=None, **given):
        assert main(["evaluate", *flags(server, **given)]) == 0
        return json.loads((out / "results.json").read_text())

    return run


def exact_kl(model, reference, prompts):
    """Of the first token, summed over the whole vocabulary."""
    with torch.no_grad():
        logs = [
            [m(torch.tensor([ids])).logits[0, -1].double().log_softmax(-1) for m in (model, reference)]
            for ids in prompts
        ]
    return fmean((p.exp() * (p - q)).sum().item() for p, q in logs)


def test_gold_reward_and_its_win_rate_equal_plain_transformers(evaluate, home, out):
    results = evaluate(gold_reward_model=home / "gold", num_samples=3)
    gold, tokenizer = AutoModelForSequenceClassification.from_pretrained(home / "gold"), tiny.tokenizer()

    def scores(role):
        texts = [row["prompt"] + row["reply"] + "<|im_end|>" for row in read_lines(out / "samples.jsonl", role)]
        return [gold(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]

    ours, theirs = scores("model"), scores("baseline")
    assert len(ours) == len(set(ours)) == 18
    assert results["gold_reward"] == pytest.approx(fmean(ours) - fmean(theirs), abs=1e-6)
    assert results["win_rate"] == pytest.approx(fmean(a > b for a, b in zip(ours, theirs, strict=True)))
    assert results["win_rate_interval"][0] < results["win_rate"] < results["win_rate_interval"][1]
    assert results["format_version"] == 1
    assert f"{results['win_rate']:.3f}" in (out / "report.html").read_text()


@pytest.mark.parametrize("sampling", [{}, {"top_k": 1}])
def test_sampled_kl_is_the_true_kl_however_the_judged_replies_are_sampled(evaluate, home, sampling):
    results = evaluate(max_new_tokens=1, num_samples=150, **sampling)
    models = [AutoModelForCausalLM.from_pretrained(home / name) for name in ("model", "baseline")]
    expected = exact_kl(*models, [tiny.tokenizer().encode(pair["prompt"]) for pair in PAIRS])
    assert expected > 0.4
    assert results["kl"] == pytest.approx(expected, abs=0.12)


def test_a_model_against_itself_has_no_kl_and_independent_samples(evaluate, home, out):
    assert evaluate(baseline=home / "model")["kl"] == 0
    ours, theirs = (read_lines(out / "samples.jsonl", role) for role in ("model", "baseline"))
    assert all(a["reply"] != b["reply"] for a, b in zip(ours, theirs, strict=True))


def test_a_baseline_with_another_vocabulary_gives_a_win_rate_but_no_kl(evaluate, home, tmp_path):
    other = shutil.copytree(home / "baseline", tmp_path / "other")
    content = json.loads((other / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    results = evaluate(baseline=other, gold_reward_model=home / "gold")
    assert results["kl"] is None
    assert 0 <= results["win_rate"] <= 1


def test_the_judge_compares_with_the_chosen_replies_in_both_orders(evaluate, server, home, out):
    results = evaluate(server, baseline=None, reference=home / "baseline")
    ours = read_lines(out / "samples.jsonl", "model")
    expected = [float(row["reply"].strip() > pair["chosen"].strip()) for row, pair in zip(ours, PAIRS, strict=True)]
    assert [row["score"] for row in read_lines(out / "verdicts.jsonl")] == expected
    assert results["win_rate"] == pytest.approx(fmean(expected))
    assert results["baseline_replies"]["length"] == fmean(len(pair["chosen"]) for pair in PAIRS)
    assert results["kl"] > 0
    assert len(server.requests) == 12


def test_an_interrupted_evaluation_pays_for_nothing_twice(evaluate, flags, server, out, monkeypatch, capsys):
    def fails_after_five(body):
        return (503, "overloaded") if len(server.requests) > 5 else judge_server.prefers_later_in_alphabet(body)

    server.answer = fails_after_five
    assert main(["evaluate", *flags(server, judge_concurrency=1)]) == 1
    assert "run the same command" in capsys.readouterr().err
    assert not (out / "results.json").exists()

    paid, server.requests, server.answer = server.requests[:5], [], judge_server.prefers_later_in_alphabet
    monkeypatch.delattr(cached_models, "sample")
    results = evaluate(server)
    assert len(server.requests) == 7
    assert not any(request in paid for request in server.requests)
    assert evaluate(server) == results
    assert len(server.requests) == 7
    assert not list(out.glob("earlier*"))


def test_a_retrained_folder_is_sampled_anew_and_the_earlier_results_are_kept(evaluate, out, tmp_path):
    first = evaluate(model=tiny.save(tmp_path / "model", seed=3))
    second = evaluate(model=tiny.save(tmp_path / "model", seed=4, initializer_range=0.3))
    assert second["kl"] > first["kl"]
    assert json.loads((out / "earlier-1.results.json").read_text()) == first
    assert read_lines(out / "samples.jsonl", "model") != read_lines(out / "earlier-1.samples.jsonl", "model")
    for entry in (out / "cache/models").iterdir():
        entry.write_text('{"format_version": 1, "val')
    assert evaluate(model=tmp_path / "model") == second


def test_another_gold_model_or_label_is_scored_anew(evaluate, tmp_path):
    def gain(seed, label):
        gold = tiny.save(tmp_path / "gold", seed=seed, auto=AutoModelForSequenceClassification, num_labels=2)
        return evaluate(gold_reward_model=gold, gold_reward_label=label, baseline=None)["gold_reward"]

    first = gain(0, "LABEL_1")
    assert gain(0, "LABEL_0") == pytest.approx(-first)
    assert gain(1, "LABEL_1") != pytest.approx(first)


def test_the_key_reaches_the_endpoint_and_nothing_else(flags, server, out, monkeypatch, capsys, caplog):
    key = "sk-made-up-for-this-test"
    monkeypatch.setenv("OPENAI_API_KEY", key)
    server.answer = lambda _: (401, f"Incorrect key: {key}")
    assert main(["evaluate", *flags(server)]) == 1
    server.answer = lambda _: f"Your key is {key}.\nPreferred: A"
    assert main(["evaluate", *flags(server)]) == 0
    assert server.keys == {f"Bearer {key}"}
    printed = "".join(capsys.readouterr()) + caplog.text
    assert "Check OPENAI_API_KEY" in printed
    assert key not in printed + "".join(path.read_text() for path in out.rglob("*") if path.is_file())


def test_unparsed_verdicts_are_shown_and_never_guessed(evaluate, server, out, capsys):
    server.answer = lambda _: "Both are fine."
    results = evaluate(server)
    assert (results["win_rate"], results["unparsed"]) == (None, 6)
    assert "6 unparsed" in capsys.readouterr().out
    assert "6 verdicts unparsed" in (out / "report.html").read_text()


def test_checkpoints_and_adapters(evaluate, flags, home, tmp_path, capsys):
    run = tmp_path / "run"
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(home / "baseline"), LoraConfig(target_modules=["v_proj"])
    )

    def save(folder, step):
        model.save_pretrained(folder)
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": []}))

    save(run / "checkpoint-2", 2)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter)
    save(run / "checkpoint-10", 10)
    (run / "checkpoint-12").mkdir()  # Killed while saving.
    assert main(["evaluate", *flags(model=run)]) == 1
    assert "no final model" in capsys.readouterr().err

    killed = evaluate(model=run, checkpoints=True, gold_reward_model=home / "gold")
    save(run, 10)
    finished = evaluate(model=run, checkpoints=True, gold_reward_model=home / "gold")
    assert [(point["step"], point["kl"]) for point in finished["checkpoints"]] == [(2, 0)]
    assert finished["step"] == killed["step"] == 10
    assert finished["kl"] == killed["kl"] > 0.1
    merged = tmp_path / "merged"
    model.merge_and_unload().save_pretrained(merged)
    tiny.tokenizer().save_pretrained(merged)
    assert evaluate(model=merged)["kl"] == pytest.approx(finished["kl"], abs=1e-4)


def test_the_test_split_is_used_and_a_repeated_prompt_counts_once(evaluate, out, tmp_path):
    write_lines(tmp_path / "data/train.jsonl", [{"prompt": "seen in training"}])
    write_lines(tmp_path / "data/test.jsonl", [{"prompt": prompt} for prompt in "abab"])
    assert evaluate(dataset_name=tmp_path / "data")["prompts"] == 2
    assert sorted(row["prompt"] for row in read_lines(out / "samples.jsonl", "model")) == ["a", "b"]


def test_two_ranks_equal_one_process(evaluate, flags, server, home, tmp_path):
    given = {"gold_reward_model": home / "gold", "max_prompts": 5}
    script = Path(__file__).parents[1] / "scripts/evaluate.py"
    launch.run(script, *flags(server, output_dir=tmp_path / "two", **given))
    assert len(server.requests) == 10
    two, one = json.loads((tmp_path / "two/results.json").read_text()), evaluate(server, **given)
    for name in ("win_rate", "gold_reward", "kl", "length"):
        assert two[name] == pytest.approx(one[name], abs=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"judge_model": "gpt"}, "no endpoint is assumed"),
        ({"mt_bench": "somewhere"}, "needs a judge"),
        ({"dataset_name": None}, "nothing to evaluate on"),
        ({"num_samples": 0}, "--num_samples must be at least 1"),
        ({"judge_template": "sumary"}, "Did you mean `summary`"),
        ({"checkpoints": True}, "no complete checkpoint"),
        ({"reference": "./no-such-model"}, "no such folder"),
    ],
)
def test_bad_settings_stop_before_sampling(flags, out, capsys, given, message):
    assert main(["evaluate", *flags(**given)]) == 1
    assert message in capsys.readouterr().err
    assert not (out / "cache").exists()


def test_prompts_alone_need_a_baseline(flags, tmp_path, capsys):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "a"}])
    assert main(["evaluate", *flags(baseline=None, dataset_name=prompts)]) == 1
    assert "Give --baseline" in capsys.readouterr().err


@pytest.fixture
def fastchat(tmp_path):
    """Two questions of our own, in FastChat's layout."""
    folder = tmp_path / "fastchat-data"
    questions = [
        {"question_id": 1, "category": "writing", "turns": ["Write {answer}.", "Again."]},
        {"question_id": 2, "category": "math", "turns": ["1+1?", "2+2?"]},
    ]
    templates = {
        "single-v1": "8|{question}|{answer}",
        "single-v1-multi-turn": "6|{question_1}|{answer_1}|{question_2}|{answer_2}",
        "single-math-v1": "3|{question}|{ref_answer_1}|{answer}",
        "single-math-v1-multi-turn": "none|{ref_answer_1}|{ref_answer_2}|{answer_2}",
    }
    write_lines(folder / "mt_bench/question.jsonl", questions)
    write_lines(
        folder / "mt_bench/reference_answer/gpt-4.jsonl", [{"question_id": 2, "choices": [{"turns": ["two", "four"]}]}]
    )
    rubrics = [{"name": name, "system_prompt": name, "prompt_template": text} for name, text in templates.items()]
    write_lines(folder / "judge_prompts.jsonl", rubrics)
    return folder


def rates_by_first_field(body):
    return f"Rating: [[{body['messages'][-1]['content'].split('|')[0]}]]"


def test_mt_bench(evaluate, server, fastchat, out):
    server.answer = rates_by_first_field
    grades = evaluate(server, dataset_name=None, mt_bench=fastchat)["mt_bench"]
    assert grades["categories"] == grades["baseline"]["categories"] == {"writing": 7, "math": 3}
    assert (grades["score"], grades["turns"], grades["unparsed"]) == (5, {"1": 5.5, "2": 6}, 1)
    a = [row["answer"] for row in read_lines(out / "mt_bench.jsonl", "model")]
    asked = {request["messages"][1]["content"] for request in server.requests}
    assert {f"6|Write {{answer}}.|{a[0]}|Again.|{a[1]}", f"3|1+1?|two|{a[2]}", f"none|two|four|{a[3]}"} <= asked
    assert "MT-Bench by category" in (out / "report.html").read_text()


def test_mt_bench_is_fetched_once_and_only_on_request(evaluate, flags, server, fastchat, monkeypatch, capsys):
    monkeypatch.setattr(mt_bench, "FASTCHAT", f"{server.url}/data")
    server.answer = rates_by_first_field
    assert main(["evaluate", *flags(server, mt_bench=fastchat / "elsewhere")]) == 1
    assert not [path for path in server.fetched if "/data/" in path]
    server.files = {"/v1/data/mt_bench/question.jsonl": b"<html>Please sign in</html>"}
    assert main(["evaluate", *flags(server, mt_bench="fetch")]) == 1
    assert "Cannot fetch" in capsys.readouterr().err

    server.files = {f"/v1/data/{path.relative_to(fastchat)}": path.read_bytes() for path in fastchat.rglob("*.jsonl")}
    server.fetched.clear()
    for _ in range(2):
        assert evaluate(server, dataset_name=None, baseline=None, mt_bench="fetch")["mt_bench"]["score"] == 5
    assert sorted(path for path in server.fetched if "/data/" in path) == sorted(server.files)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0}])
def test_tracking_measures_the_reward_and_the_true_kl(home, sampling):
    model, reference = (AutoModelForCausalLM.from_pretrained(home / name) for name in ("model", "baseline"))
    tokenizer, scored = tiny.tokenizer(), []
    rows = [
        {"prompt": pair["prompt"], "prompt_ids": tokenizer.encode(pair["prompt"]), "source_row": i, "bonus": i % 7}
        for i, pair in enumerate(tiny.pairs(150))
    ]

    def reward(prompts, completions, bonus):
        scored.append([len(text) + extra for text, extra in zip(completions, bonus, strict=True)])
        return scored[-1]

    def measure():
        return tracker.measure(
            lambda: contextlib.nullcontext(SharedPolicy(model)),
            tokenizer,
            Dataset.from_list(rows),
            lambda prompts, replies: log_probs(reference, prompts, replies),
        )[0]

    tracker, state = Tracker(reward, {"max_new_tokens": 1, **sampling}), torch.get_rng_state()
    metrics = measure()
    assert len(scored[0]) == 128
    assert metrics["gold_reward"] == fmean(scored[0])
    assert metrics["kl"] == pytest.approx(exact_kl(model, reference, [row["prompt_ids"] for row in rows]), abs=0.3)
    assert metrics["sample_length"] + metrics["sample_ended"] == 1
    assert measure() == metrics
    assert torch.equal(torch.get_rng_state(), state)


def test_tracked_metrics_reach_the_loggers_and_the_report(home, tmp_path):
    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged.extend([logs] if "eval_kl" in logs else [])

    logged, pairs = [], Dataset.from_list(tiny.pairs(32))
    tracking = {"eval_gold_reward_model": str(home / "gold"), "eval_generation_kwargs": {"max_new_tokens": 8}}
    schedule = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 4, "eval_on_start": True}
    args = C2DPOConfig(str(tmp_path), learning_rate=1e-2, use_cpu=True, bf16=False, **tracking, **schedule)
    C2DPOTrainer(str(home / "model"), args=args, train_dataset=pairs, eval_dataset=pairs, callbacks=[Logger()]).train()
    before, after = logged
    assert before["eval_kl"] == pytest.approx(0, abs=1e-4)
    assert after["eval_kl"] > 0.1
    assert after["eval_gold_reward"] != before["eval_gold_reward"]
    assert "Reward against KL during training" in (tmp_path / "report.html").read_text()


def test_no_credential_of_an_mt_bench_url_is_kept(flags, server, fastchat, out, capsys, caplog):
    caplog.set_level("INFO", "trl_c2dpo")
    server.answer = rates_by_first_field
    url = server.url.replace("//", "//me:hunter1@") + "/hunter2/?key=hunter3"
    argv = ["evaluate", *flags(server, dataset_name=None, baseline=None, mt_bench=url)]
    assert main(argv) == 1
    files = fastchat.rglob("*.jsonl")
    server.files = {f"/v1/hunter2/{path.relative_to(fastchat)}?key=hunter3": path.read_bytes() for path in files}
    assert main(argv) == 0
    assert "Basic bWU6aHVudGVyMQ==" in server.keys
    written = [f"{path} {path.read_text()}" for path in out.rglob("*") if path.is_file()]
    assert "hunter" not in "".join([*capsys.readouterr(), caplog.text, *written])


def test_the_best_model_keeps_its_own_step(evaluate, tmp_path):
    run = tmp_path / "run"
    for name, step, seed in [("checkpoint-2", 2, 2), ("checkpoint-4", 4, 4), ("checkpoint-6", 6, 6), ("", 6, 4)]:
        tiny.save(run / name, seed=seed)
        (run / name / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": []}))
    results = evaluate(model=run, checkpoints=True)
    assert (results["step"], [point["step"] for point in results["checkpoints"]]) == (4, [2, 6])
    assert results["checkpoints"][1]["kl"] == evaluate(model=run / "checkpoint-6")["kl"] != results["kl"]


def test_the_files_of_the_user_and_of_a_run_are_kept(evaluate, out, capsys):
    write_lines(out / "trainer_state.json", [{"global_step": 77, "log_history": []}])
    for name in ("report.html", "skipped_eval.jsonl"):
        (out / name).write_text("precious")
    for _ in range(2):
        evaluate()
    assert (out / "report.html").read_text() == (out / "skipped_eval.jsonl").read_text() == "precious"
    assert "77 steps" in (out / "report-1.html").read_text() and not (out / "report-2.html").exists()
    assert "report-1.html" in capsys.readouterr().out


def test_a_model_whose_output_cannot_be_known_is_not_cached(evaluate, out, monkeypatch):
    monkeypatch.setattr(cached_models, "output_fingerprint", lambda *_: None)
    assert evaluate()["kl"] > 0.1 and not (out / "cache").exists()


def test_what_the_gold_reward_could_not_read_is_counted(evaluate, out, tmp_path, capsys):
    gold = tiny.save(
        tmp_path / "gold", auto=AutoModelForSequenceClassification, num_labels=1, max_position_embeddings=21
    )
    rows = [{"prompt": "p" * length, "chosen": "c"} for length in (4, 25, 90)]
    results = evaluate(
        gold_reward_model=gold, dataset_name=write_lines(tmp_path / "rows.jsonl", rows), max_new_tokens=1
    )
    assert results["gold_reward_cut"] == {"total": 3, "prompts_cut": 2, "replies_cut": 0, "over_half_cut": 1}
    assert "prompt in 2 of 3" in capsys.readouterr().out and "prompt in 2 of 3" in (out / "report.html").read_text()
