"""What the verdict rests on, and when it may be green."""

import json
import re
import shlex
import shutil
from statistics import fmean

import filters
import pytest
import tiny
import torch
import training
from datasets import Dataset
from fake_runs import history, write_decisions, write_evaluated, write_run, write_state
from transformers import AutoModelForSequenceClassification, TrainerCallback

from trl_c2dpo.cli import main
from trl_c2dpo.errors import RunError
from trl_c2dpo.report import verdict, write_report
from trl_c2dpo.report.degeneration import Reply, flags, is_looping

START = {"starting_model": "start/model"}
BETTER = [1.0, 0.8, 0.9, 0.7] * 5
NO = (1.0, "No." + "\n" * 30, False)


def tone(run, *others):
    write_report([run, *others], run / "report.html")
    return re.search(r'class="verdict (\w+)"', (run / "report.html").read_text())[1]


def held_out(*ratios):
    texts = dict.fromkeys(("prompt_text", "chosen_text", "rejected_text"), "text")
    return {"held_out": [{"row": 0, "chosen": a, "rejected": b, **texts} for a, b in ratios], "held_out_total": 20}


def test_held_out_pairs_lead_where_the_trained_ones_rose(tmp_path):
    run = write_run(tmp_path, [(3, -9)], more=held_out(*[(-12, -14)] * 17, *[(4 / 3, -14)] * 3))
    lines = verdict(run).splitlines()
    assert lines[0].startswith("On held-out pairs, the chosen replies lost probability")
    assert "chosen -10.00 (85% fell)" in lines[1] and lines[2].startswith("  Trained pairs: mean log-ratio chosen +3")
    assert tone(run) == "warn"


@pytest.mark.parametrize("more", [{}, held_out((2, -2))])
def test_log_ratios_alone_are_never_green(tmp_path, more):
    run = write_run(tmp_path, [(3, -9)], more=more)
    assert tone(run) == "neutral" and "got better is not known" in verdict(run)


def test_older_runs_lead_with_their_logs_of_unseen_pairs(tmp_path):
    logs = [entry | {"epoch": entry["step"] / 4} for entry in history(12, -12, -24)]
    assert "first-epoch pairs: mean log-ratio chosen -4.00" in verdict(write_state(tmp_path, logs))
    named = {f"eval_chat_{kind}/{side}": -7 for kind in ("rewards", "displacement") for side in ("chosen", "rejected")}
    run = write_state(tmp_path, [*logs, {"step": 8, **named}], step=12)
    assert "Held-out pairs: mean log-ratio chosen -7.00, rejected -7.00; at step 8 of 12" in verdict(run)


@pytest.mark.parametrize(
    ("after", "results", "colour", "words"),
    [
        (BETTER, {}, "good", "The model got better: score +0.85"),
        ([-x for x in BETTER], {}, "bad", "The model got worse"),
        ([1.0, -1.0] * 10, {}, "warn", "cannot be told from"),
        ([1.0] * 3, {}, "warn", "cannot be told from"),
        ([NO] * 20, {}, "warn", "100% of the replies repeat themselves, against 0% before"),
        ([1.0, 0.9] * 4 + [None] * 12, {}, "warn", "60% of the replies got no score"),
        (BETTER, {"baseline": None}, "warn", "above the chosen replies, which is not where it started"),
        (BETTER, {"baseline": "another/model"}, "warn", "above another/model"),
        (BETTER, {"step": 5}, "warn", "not known"),
        (BETTER, {"model": "someone/else"}, "warn", "not known"),
    ],
)
def test_only_sound_samples_against_the_start_are_green(tmp_path, after, results, colour, words):
    run = write_run(tmp_path, more=START | held_out((-30, -40)))  # a fall, which samples may overrule
    write_evaluated(run / "eval", run, after)
    path = run / "eval/results.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | results))
    assert words in verdict(run) and tone(run) == colour


def test_an_evaluation_counts_from_another_folder_and_after_a_move(tmp_path):
    run = write_run(tmp_path / "run", more=START)
    assert tone(run, write_evaluated(tmp_path / "apart", run, BETTER)) == "good"
    write_evaluated(run / "eval", run, BETTER)
    assert tone(run.rename(tmp_path / "moved")) == "good"


def test_an_evaluation_on_the_training_file_does_not_count(tmp_path):
    (data := tmp_path / "pairs.jsonl").touch()
    run = write_run(tmp_path / "run", more=START | {"dataset_name": str(data), "dataset_train_split": "train"})
    write_evaluated(run / "eval", run, BETTER, dataset=str(data))
    assert tone(run) != "good" and "used the training prompts" in verdict(run)


def test_drops_that_rest_on_cut_off_samples_are_counted(tmp_path):
    dropped = [row for rows in write_decisions(write_run(tmp_path), 400) for row in rows if not row["kept"]]
    assert f"{sum(x['cut_off'] for x in dropped)} of the filter's {len(dropped)} drops rest on" in verdict(tmp_path)


@pytest.mark.parametrize(
    "text",
    ["No." + "\n" * 30, "great " * 8, "好的，" * 12, "A sound start, and then" + " so on and" * 40, "Hi." + " " * 60],
)
def test_loops_are_found(text):
    assert is_looping(text)


def test_real_replies_are_seldom_taken_for_loops(shared):
    rows = map(json.loads, (shared / "data/ultrafeedback.jsonl").read_text().splitlines())
    assert fmean(is_looping(row["chosen"]) for row in rows) < 0.02


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda i, text: (text, True), []),
        (lambda i, text: (text, i > 1), []),
        (lambda i, text: (text, i > 11), ["never end"]),
        (lambda i, text: ("" if i < 12 else text, True), ["blank"]),
        (lambda i, text: ("I cannot help with that one.", True), ["all alike"]),
        (lambda i, text: (str(i), True), ["shorter"]),
        (lambda i, text: (text + " To say more than anybody had asked for is a habit.", True), ["longer"]),
    ],
)
def test_each_kind_of_degeneration(change, expected):
    before = [Reply(i, f"Prompt {i}", f"A fair reply, number {i}.", True) for i in range(40)]
    after = [Reply(one.row, one.prompt, *change(one.row, one.text)) for one in before]
    assert [flag.name for flag in flags(after, before)] == expected


def log_ratio(model, reference, row):
    prompt, reply = (tiny.tokenizer().encode(row[name]) for name in ("prompt", "chosen"))
    with torch.no_grad():
        own, other = (training.reply_log_prob(one, prompt, [*reply, 2]) for one in (model, reference))
    return (own - other).item()


def measured(folder):
    return json.loads((folder / "displacement.json").read_text())


def test_held_out_pairs_are_measured_without_those_that_were_trained_on(tmp_path):
    train, unseen = tiny.pairs(8), tiny.pairs(5, seed=1)
    sets = {"a": Dataset.from_list(train[:2] + unseen[:3]), "b": Dataset.from_list(unseen[3:])}
    trainer = training.ours(None, train, tmp_path, {"eval_dataset": sets}, write_report=True)
    expected = [log_ratio(trainer.model, tiny.model(), row) for row in training.trained(trainer) and unseen]
    assert [pair["chosen"] for pair in measured(tmp_path)["held_out"]] == pytest.approx(expected, abs=1e-3)
    assert f"Held-out pairs: mean log-ratio chosen {fmean(expected):+.2f}" in verdict(tmp_path)

    training.ours(None, train, tmp_path, {"eval_dataset": Dataset.from_list(train)}, write_report=True).train()
    assert "eval set repeats the training pairs" in verdict(tmp_path) and "On held-out" not in verdict(tmp_path)


def test_first_epoch_pairs_are_those_before_their_update_whatever_is_logged_and_after_a_resume(tmp_path):
    rows, expected = tiny.pairs(16), []

    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 3:
                expected.extend(log_ratio(model, tiny.model(), row) for row in rows[12:])

    def trainer(folder, **more):
        settings = {"num_train_epochs": 2, "logging_steps": 100, "train_sampling_strategy": "sequential"}
        return training.ours(None, rows, folder, more, write_report=True, save_strategy="epoch", **settings)

    trainer(tmp_path / "whole", callbacks=[Watch()]).train()
    found = measured(tmp_path / "whole")["first_epoch"]
    assert sorted(pair["chosen"] for pair in found) == pytest.approx(sorted(expected), abs=1e-3)
    assert "up to step 4 of 8" in verdict(tmp_path / "whole").splitlines()[1]
    training.killed(trainer(tmp_path / "cut"), 6)
    assert verdict(tmp_path / "cut").startswith("On unseen first-epoch pairs")
    trainer(tmp_path / "cut").train(resume_from_checkpoint=True)
    assert measured(tmp_path / "cut")["first_epoch"] == found


def test_the_filter_checks_its_reward_on_held_out_pairs_and_says_so(tmp_path, capsys):
    def reward(completions, **_):
        return [float(text in filters.REPLIES and text.endswith(".")) for text in completions]

    for name, rows, words in [
        ("with", Dataset.from_list(tiny.pairs(6, seed=5)[:5] + filters.ROWS[:3]), "of 5 held-out pairs"),
        ("without", None, "100.0% of 24 training pairs"),
    ]:
        callback = filters.FilteredDPOCallback(reward, generation_kwargs=filters.SHORT)
        more = {"callbacks": [callback], "eval_dataset": rows}
        training.ours(None, filters.ROWS, tmp_path / name, more, max_steps=1, write_report=True).train()
        assert words in capsys.readouterr().out and words[-14:] in (tmp_path / name / "report.html").read_text()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my data").mkdir()
    for name, rows in (("train", tiny.pairs(16)), ("test", tiny.pairs(10, seed=1))):
        (tmp_path / f"my data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for seed, name in enumerate(("proxy", "gold")):
        tiny.save(tmp_path / name, seed=seed, auto=AutoModelForSequenceClassification, num_labels=1)
    return tmp_path


def test_the_next_command_runs_and_a_copy_of_the_proxy_is_flagged_as_its_judge(folder, model_dir, capsys):
    flags = ["--model_name_or_path", model_dir, "--dataset_name", "my data", "--output_dir", "run", "--max_steps", "2"]
    flags += [
        "--fdpo_reward_model",
        "proxy",
        "--fdpo_generation_kwargs",
        '{"max_new_tokens": 4}',
        "--fdpo_margin",
        "9",
    ]
    assert main(["train", *flags]) == 0
    printed = capsys.readouterr().out
    assert "On held-out pairs" in printed and "of 10 held-out pairs" in printed
    shutil.copytree("proxy", "copy")
    for judge in ("copy", "gold"):
        command = re.search(r"trl-c2dpo (evaluate .*)", printed)[1].replace("REWARD", judge)
        assert main([*shlex.split(command), "--max_new_tokens", "4"]) == 0
        shown = capsys.readouterr().out
        assert "never end" in shown and "Baseline" in shown
        assert ("filter's own reward" in shown) == ("filter's own reward" in verdict("run")) == (judge == "copy")
        assert ("trl-c2dpo sweep --config run/resolved_config.yaml" in verdict("run")) == (judge == "gold")
        if judge == "copy":
            assert "filter's own reward" in verdict(shutil.move("run", "moved"))
            shutil.move("moved", "run")


def test_trained_prompts_never_count_as_held_out_under_any_name(folder, model_dir, capsys):
    assert main(["train", "--model_name_or_path", model_dir, "--dataset_name", "my data", "--output_dir", "run"]) == 0
    others = [row | {"chosen": " other"} for row in tiny.pairs(6)]
    common = f"--model run --baseline {model_dir} --output_dir run/eval --gold_reward_model gold --max_new_tokens 2"
    for rows, words in (
        (others, "used the training prompts"),
        (others + tiny.pairs(3, seed=1), "on 3 held-out prompts"),
    ):
        (folder / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        assert main(["evaluate", *common.split(), "--dataset_name", "new.jsonl"]) == 0
        assert "trained on 6 of these prompts" in capsys.readouterr().out and words in verdict("run")


def test_a_test_split_that_nobody_asked_for_cannot_stop_a_run(folder, model_dir, caplog):
    long = [row | {"prompt": row["prompt"] * 30} for row in tiny.pairs(4)]
    (folder / "my data/test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in long))
    flags = f"--model_name_or_path {model_dir} --output_dir run --max_length 60 --max_steps 1"
    assert main(["train", *flags.split(), "--dataset_name", "my data"]) == 0
    assert "The `test` split is not used" in caplog.text


def test_a_few_held_out_pairs_do_not_hide_a_backwards_reward(tmp_path):
    backwards = filters.FilteredDPOCallback(lambda completions: [float(text.endswith("!")) for text in completions])
    more = {"callbacks": [backwards], "eval_dataset": Dataset.from_list(tiny.pairs(3, seed=5))}
    with pytest.raises(RunError, match="24 training pairs. That is worse than chance"):
        training.ours(None, filters.ROWS, tmp_path, more).train()


def test_tracked_samples_are_kept_shown_and_set_aside_with_their_run(folder, model_dir):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "eval_gold_reward_model": "gold"}
    settings |= {"eval_generation_kwargs": filters.SHORT, "max_steps": 2, "write_report": True}
    more = {"eval_dataset": Dataset.from_list(tiny.pairs(10, seed=1))}
    trainer = training.trained(training.ours(model_dir, None, "run", more, **settings))
    before, after = training.logged(trainer, "eval_gold_reward")
    assert f"score {after - before:+.3g}" in verdict("run") and "Tracked during training: " in verdict("run")
    assert "<h4>Step 0" in (folder / "run/report.html").read_text()
    training.ours(model_dir, None, "run", max_steps=2, write_report=True).train()
    assert "not known" in verdict("run") and (folder / "run/earlier-1/tracked_samples").is_dir()
