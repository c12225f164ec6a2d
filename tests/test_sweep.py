"""`trl-c2dpo sweep`, against separate calls of `train` and `evaluate`, and the comparison that `report` shares."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

import launch
import psutil
import pytest
import tiny
import torch
from fake_runs import write_evaluated, write_run
from safetensors.torch import load_file

from trl_c2dpo.cli import main, recipes
from trl_c2dpo.cli.parser import split_config
from trl_c2dpo.cli.sweep.plan import name_of, read_plan

ROOT = Path(__file__).parents[1]
CHECKER = "def letters(completions):\n    return [float(sum(c in 'abcdefghij ' for c in x)) for x in completions]\n"
SCORED = ["--gold_reward_model", "sweep_checks:letters"]


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def flags(tmp_path, monkeypatch, model_dir):
    """Those of `train`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sweep_checks.py").write_text(CHECKER)
    write(tmp_path / "data/train.jsonl", tiny.pairs(16))
    write(tmp_path / "data/test.jsonl", tiny.pairs(12, seed=1) + tiny.pairs(2))
    settings = f"--model_name_or_path {model_dir} --dataset_name data --output_dir out --learning_rate 1e-2"
    return f"{settings} --num_train_epochs 2 --per_device_train_batch_size 4 --c2_lambda 0.03".split()


def sweep(*flags):
    return main(["sweep", "--max_new_tokens", "8", *flags])


def results(folder="out"):
    return json.loads(Path(folder, "sweep.json").read_text())


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def scores(folder):
    found = defaultdict(list)
    for one in map(json.loads, Path(folder, "samples.jsonl").read_text().splitlines()):
        if one["role"] == "model":
            found[one["row"]].append(one["gold_score"])
    return {row: fmean(values) for row, values in found.items()}


def test_the_default_sweep_equals_its_parts(flags, model_dir, capsys, monkeypatch):
    assert sweep(*flags, *SCORED, "--num_samples", "2") == 0
    printed, found = capsys.readouterr().out, results()
    runs = found["runs"]
    assert [run["settings"] for run in runs] == [{"c2_lambda": value} for value in (0, 0.03, 0.3)]
    assert found["format_version"] == 1 and len(printed.splitlines()) < 32
    assert (
        len(list(Path(os.environ["TRL_C2DPO_CACHE"]).rglob("*.npz"))) == 2
    )  # the first run's training and test pairs

    assert main(["train", *flags, "--output_dir", "alone"]) == 0
    torch.testing.assert_close(weights("alone"), weights(runs[1]["folder"]), rtol=0, atol=0)
    evaluation = f"--model alone --baseline {model_dir} --dataset_name data --output_dir alone/eval --seed 42"
    assert main(["evaluate", *evaluation.split(), *SCORED, "--num_samples", "2", "--max_new_tokens", "8"]) == 0
    own, plain = (
        {row: scores(folder)[row] for row in range(12)} for folder in ("alone/eval", f"{runs[0]['folder']}/eval")
    )
    assert scores(f"{runs[1]['folder']}/eval") == own  # without the two prompts that were trained on
    differences = [own[row] - plain[row] for row in own]
    half_width = 2.201 * stdev(differences) / 12**0.5
    assert runs[1]["difference_interval"] == pytest.approx(
        [fmean(differences) + x * half_width for x in (-1, 1)], abs=0.01
    )
    assert runs[1]["score"] == pytest.approx(fmean(own.values())) and runs[1]["difference_from"] == "c2_lambda=0"
    assert found["best"] == max(range(3), key=lambda i: runs[i]["score"])

    table = printed[printed.index("On 12 held-out") : printed.index("\n\nReport")]
    assert "starting model" in table and "Against plain DPO" in Path("out/report.html").read_text()
    for sources in (["out"], [run["folder"] for run in runs]):
        capsys.readouterr()
        assert main(["report", *sources]) == 0 and table in capsys.readouterr().out

    monkeypatch.setattr("trl_c2dpo.cli.sweep.running.train_in_child", None)  # all three have finished
    assert sweep(*flags, *SCORED, "--num_samples", "2") == 0 and results() == found
    assert sweep(*flags, "--beta", "0.5") == 1 and "`beta` was 0.1 and is now 0.5" in capsys.readouterr().err
    write(Path("data/train.jsonl"), tiny.pairs(15))
    assert sweep(*flags) == 1 and "before the training data changed" in capsys.readouterr().err


def test_a_lone_file_no_reward_and_a_run_that_diverges(flags, capsys):
    assert sweep(*flags, "--dataset_name", "data/train.jsonl", "--grid", "learning_rate=1e30,1e-2") == 1
    printed, found = capsys.readouterr().out, results()
    assert "last 3 rows of 16 are held out" in printed and "cannot be ranked" in printed and "Prompt " in printed
    assert (found["best"], found["clear"]) == (None, False) and "not finite" in found["runs"][0]["error"]
    measured = json.loads(Path(found["runs"][1]["folder"], "displacement.json").read_text())
    assert (measured["pairs_total"], measured["held_out_total"]) == (13, 3)
    assert found["runs"][1]["displacement"]["chosen"] == pytest.approx(
        fmean(x["chosen"] for x in measured["held_out"])
    )


def test_two_zero3_ranks_and_a_judge(flags, server):
    judge = ["--judge_url", server.url, "--judge_model", "stand-in", "--max_new_tokens", "8"]
    zero3 = ["--deepspeed", recipes.FOLDER / "zero3.json", "--grid", "c2_lambda=0,0.3"]
    output = launch.run(ROOT / "scripts/sweep.py", *flags, *judge, *zero3)
    assert output.count("Win rate") == 1
    for run in results()["runs"]:
        assert list(Path(run["folder"]).glob("checkpoint-4/global_step4/*rank_1*"))
        assert run["score"] == pytest.approx(
            json.loads(Path(run["folder"], "eval/results.json").read_text())["win_rate"]
        )


def test_a_sweep_that_is_stopped_or_killed_goes_on(flags):
    flags += ["--grid", "c2_lambda=0.3", "--num_train_epochs", "12", "--save_steps", "4"]
    for stop in (signal.SIGTERM, signal.SIGKILL):
        seen = set(Path().glob("out/*/checkpoint-*/c2dpo.json"))
        process = subprocess.Popen(
            [sys.executable, "-m", "trl_c2dpo.cli", "sweep", *flags, "--num_train_epochs", "9999"]
        )
        while set(Path().glob("out/*/checkpoint-*/c2dpo.json")) == seen:
            assert process.poll() is None
            time.sleep(0.02)
        children = psutil.Process(process.pid).children()
        process.send_signal(stop)
        assert process.wait() == (143 if stop == signal.SIGTERM else -stop)
        deadline = time.monotonic() + 60
        while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert "Resuming from" in Path("out/logs/c2_lambda=0.3.log").read_text()


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--grid", "c2_lamda=1,2"], "Did you mean `c2_lambda`"),
        (["--grid", "beta"], "KEY=A,B"),
        (["--grid", "beta=0.1,1e-1"], "each of them once"),
        (["--grid", "beta=0.1", "--grid", "beta=0.2"], "twice"),
        (["--grid", "beta=0.1,0"], "For beta=0: `beta` is 0"),
        (["--grid", "beta=0.1,high"], "high"),
        (["--grid", "temperature=0,1"], "cannot be in the grid"),
        (["--grid", "model_name_or_path=a,b"], "cannot be in the grid"),
        (["--dataset_split", "tset"], "no `tset` split"),
        (["--dataset_split", "train[:4]"], "no prompts that are not trained on"),
        (["--gold_reward_model", "sweep_checks:digits"], "Cannot import"),
        (["--gold_reward_model", "trl.rewards:think_format_reward"], "The reward failed"),
        (["--baseline", "./missing"], "no such folder"),
        (["--grid", "fdpo_reward_model=null,sweep_checks:typo"], "Cannot import"),
        (["--push_to_hub"], "several runs"),
    ],
)
def test_a_mistake_shows_before_any_training(flags, capsys, more, words):
    assert sweep(*flags, *more) == 1
    assert words in capsys.readouterr().err and not Path("out/logs").exists()


def test_a_grid_is_crossed_and_beats_a_flag(flags):
    plan = read_plan(flags, {}, ["loss_type=dpop,[sigmoid, sft]", "c2-lambda=0, 2e-4"])
    names = [f"loss_type={loss},c2_lambda={value}" for loss in ("dpop", "sigmoid+sft") for value in (0, 0.0002)]
    assert list(map(name_of, plan.points)) == names
    assert plan.values_of(plan.points[3])["c2_lambda"] == 2e-4
    assert "/" not in name_of({"a": "../b"}) != name_of({"a": ".._b"})


def test_the_readmes_recipe_is_a_sweep_that_train_takes_too():
    flags, config = split_config(["--config", "capitals"], is_sweep=True)
    plan = read_plan(flags, config, config.pop("grid"))
    assert plan.points == [{"c2_lambda": 0}, {"c2_lambda": 2e-4}] and plan.evaluation.max_new_tokens == 20


def compare(tmp_path, capsys, runs, **differences):
    for i, (name, (settings, after)) in enumerate(runs.items()):
        run = write_run(tmp_path / name, more={"starting_model": "start/model", **settings})
        write_evaluated(run / "eval", run, after, **(differences if i else {}))
    assert main(["report", *(str(tmp_path / name) for name in runs), "-o", str(tmp_path / "page.html")]) == 0
    return capsys.readouterr().out


NOISE = [0.3, -0.3, 0.1, -0.1] * 5
DPO = {"c2_lambda": 0}


@pytest.mark.parametrize(
    ("after", "words"),
    [
        ([1.5 + x for x in NOISE], "Best: c2. It leads dpo by +0.500"),
        ([1.01 + x for x in NOISE], "cannot be told apart: c2 scores highest, but not clearly above dpo"),
        ([0.5 + x for x in NOISE], "Best: dpo."),
        ([(2 + x, "No." + "\n" * 30, False) for x in NOISE], "Highest, but flagged: c2."),
        ([2.0, 2.1] * 4 + [None] * 12, "No run is named: c2 scores highest, but only on the replies that"),
    ],
)
def test_the_best_run_is_named_only_if_its_lead_is_clear(tmp_path, capsys, after, words):
    assert words in compare(tmp_path, capsys, {"dpo": (DPO, [1.0] * 20), "c2": ({}, after)})
    assert words in (tmp_path / "page.html").read_text()


def test_each_run_is_compared_with_the_plain_dpo_of_its_own_settings(tmp_path, capsys):
    runs = {"a": (DPO, [1.0] * 20), "b": (DPO | {"beta": 0.5}, [2.0] * 20), "c": ({"beta": 0.5}, [2.25] * 20)}
    runs["d"] = (DPO | {"loss_type": ["dpop"]}, [1.5] * 20)
    rows = {
        line[0]: line for line in compare(tmp_path, capsys, runs).splitlines() if line[1:3] == "  " and "none" in line
    }
    assert "+0.250 (" in rows["c"] and "+0.500 (" in rows["d"] and "(" not in rows["a"] + rows["b"]


@pytest.mark.parametrize(("weaker", "words"), [(1.9, "Best: c2-0. It leads dpo-"), (0.5, "at each of its seeds")])
def test_seeds_are_repeats_and_not_rivals(tmp_path, capsys, flags, weaker, words):
    runs = {f"dpo-{seed}": (DPO | {"seed": seed}, [1.0] * 20) for seed in (0, 1)}
    runs |= {"c2-0": ({"seed": 0}, [2 + x for x in NOISE]), "c2-1": ({"seed": 1}, [weaker] * 20)}
    assert words in compare(tmp_path, capsys, runs)
    assert len(read_plan(flags, {}, ["seed=0,1"]).points) == 6


def test_evaluations_by_different_judges_are_not_ranked(tmp_path, capsys):
    printed = compare(tmp_path, capsys, {"dpo": (DPO, [1.0] * 20), "c2": ({}, [2.0] * 20)}, judge="another")
    assert "are not ranked" in printed and "Best" not in printed
