"""The report and the verdict, for whole runs and for whatever a run may leave behind."""

import base64
import json
import math
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest
import tiny
from datasets import Dataset
from fake_runs import history, write_decisions, write_run, write_state
from trl import DPOConfig, DPOTrainer

from trl_c2dpo.cli import main
from trl_c2dpo.report import verdict, write_report
from trl_c2dpo.system.files import write_json

MARKUP = '</pre></details><script>document.title = "ran"</script><b id="made">$x^$ {{ 7*7 }} 日本語'


@pytest.fixture
def page(tmp_path):
    def write(*runs):
        write_report(list(runs), tmp_path / "page.html")
        return (tmp_path / "page.html").read_text(encoding="utf-8")

    return write


def charts(html):
    found = re.findall(r'base64,([^"]+)" alt="Chart: ([^"]+)"', html)
    return {title: base64.b64decode(content).decode() for content, title in found}


def write_evaluation(folder, model="some/model", win_rate=0.625):
    def point(step):
        rate = {"win_rate": win_rate, "win_rate_interval": [win_rate - 0.1, win_rate + 0.1]}
        return {"model": model, "step": step, "gold_reward": step / 10, "kl": step / 2, **rate}

    grades = {"score": 4.0, "categories": {"math": 4.0, "$x^$": None}, "unparsed": 2}
    write_json(folder / "results.json", point(10) | {"checkpoints": [point(5)], "mt_bench": grades}, 1)
    return folder


def test_the_verdict_gives_the_final_models_figures(tmp_path):
    lines = verdict(write_run(tmp_path)).splitlines()
    assert lines[0] == "On trained pairs, the chosen replies lost probability: they became 2.7 times less likely."
    assert "chosen -1.00 (67% fell), rejected -6.00; 3 of 40, with the final model" in lines[1]
    assert "No unseen pairs were measured" in lines[2]


@pytest.mark.parametrize(
    ("chosen", "rejected", "words"),
    [
        (math.log(1.25), -1, "gained probability: they became 25% more likely"),
        (0.001, -1, "kept their probability"),
        (-10_000, -20_000, "10^4343 times less likely"),
        (-3, -9, "text that nobody rated"),
        (1, 2, "the preference was not learnt"),
        (math.nan, 0, "diverged"),
        (math.inf, -math.inf, "diverged"),
    ],
)
def test_each_outcome_in_words(tmp_path, page, chosen, rejected, words):
    run = write_run(tmp_path / "run", [(chosen, rejected)])
    assert words in verdict(run)
    assert words in page(run)


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ({"ratios": [(-5, -9)], "base": 0.3, "penalty": 0.01}, "base loss was 0.3 and the penalty 0.01.</p>"),
        ({"ratios": [(0, -0.1)], "base": 0.69, "penalty": 2.0}, "The penalty dominates"),
        ({"c2_lambda": 0, "penalty": 0}, "had no penalty"),
    ],
)
def test_what_the_penalty_cost(tmp_path, page, run, words):
    assert words in page(write_run(tmp_path / "run", **run))


def test_a_run_without_logs_and_a_streamed_run_of_one_step(tmp_path, page):
    assert "the model is unchanged" in verdict(write_state(tmp_path / "unstarted", []))
    empty = write_state(tmp_path / "empty", [], step=3)
    assert "unknown" in verdict(empty)
    assert not charts(page(empty))
    streamed = write_run(tmp_path / "streamed", ratios=[], steps=1)
    assert "log-ratio chosen -2.00" in verdict(streamed)
    assert "Log-ratios over training" in charts(page(streamed))


def test_a_killed_run_is_read_from_its_last_whole_checkpoint(tmp_path, page):
    run = write_run(tmp_path / "run", steps=3)  # What an earlier, shorter run left.
    write_state(run / "checkpoint-9", history(9, -1, -2), max_steps=20)
    write_state(run / "checkpoint-10", history(10, -4, -5), max_steps=20)
    (run / "checkpoint-11").mkdir()
    (run / "checkpoint-11/trainer_state.json").write_text('{"global_step": 11, "log_hi')
    assert "log-ratio chosen -4.00" in verdict(run)
    assert "has not finished (cut short, or still going): this is its checkpoint at step 10" in page(run)


def test_a_stock_trl_run_is_reported_in_rewards(tmp_path, model_dir, page):
    options = {"use_cpu": True, "bf16": False, "logging_steps": 1, "report_to": "none", "disable_tqdm": True}
    args = DPOConfig(str(tmp_path), beta=0.25, max_steps=2, learning_rate=1e-2, **options)
    trainer = DPOTrainer(model_dir, args=args, train_dataset=Dataset.from_list(tiny.pairs(8)))
    trainer.train()
    reward = trainer.state.log_history[1]["rewards/chosen"]
    assert abs(reward) > 0.05
    assert f"chosen replies {'lost' if reward < 0 else 'gained'} probability." in verdict(tmp_path)
    assert f"mean reward chosen {reward:+.3g}" in verdict(tmp_path)
    html = page(tmp_path)
    assert "mean log-ratio" not in html + verdict(tmp_path) + "".join(charts(html).values())
    assert "Rewards over training" in charts(html)


@pytest.mark.parametrize(
    ("chosen", "rejected", "words"),
    [
        (-0.1, -0.5, "lost"),
        (0.1, -0.5, "gained"),
        (0, -0.5, "hardly"),
        (0.1, 0.2, "not learnt"),
        (None, 0, "diverged"),
    ],
)
def test_each_outcome_of_a_stock_run(tmp_path, chosen, rejected, words):
    write_state(tmp_path, [{"step": 1, "rewards/chosen": chosen, "rewards/rejected": rejected}])
    assert words in verdict(tmp_path)


def test_a_stock_run_is_compared_with_ours_in_rewards(tmp_path, page):
    rewards = {"rewards/chosen": -0.1, "rewards/rejected": -0.5}
    stock = write_state(tmp_path / "stock", [{"step": 1, **rewards}])
    ours = write_state(tmp_path / "ours", [log | rewards for log in history(1, -1, -5)])
    drawn = charts(page(stock, ours))
    assert "#0072b2" in drawn["Rewards over training"] and "#d55e00" in drawn["Rewards over training"]
    assert "#0072b2" not in drawn["Log-ratios over training"]
    assert "Rewards over training" not in charts(page(ours))


def test_without_settings_a_penalty_of_zero_is_no_penalty(tmp_path, page):
    assert "had no penalty" in page(write_state(tmp_path / "run", history(10, -2, -8, penalty=0)))


def test_markup_in_the_data_is_escaped(tmp_path, page):
    run = write_run(tmp_path / "<i>run", text=MARKUP)
    write_decisions(run, text=MARKUP)
    write_evaluation(run / "eval", model=MARKUP)
    html = page(run)
    assert "&lt;script&gt;" in html and not any(tag in html for tag in ("<script", "<b id", "<i>"))


@pytest.mark.parametrize("name", ["displacement.json", "resolved_config.yaml", "fdpo/decisions/epoch-0001.parquet"])
def test_a_damaged_file_is_named_and_the_rest_is_shown(tmp_path, page, name):
    run = write_run(tmp_path / "run")
    write_decisions(run)
    (run / name).write_text("{ cut off")
    html = page(run)
    assert f"Left out {(run / name).name}" in html
    assert {"Log-ratios over training", "The funnel"} <= charts(html).keys()


def test_the_filters_counts_and_clearest_drops(tmp_path, page):
    run = write_run(tmp_path / "run")
    passes = write_decisions(run, pairs=5000)
    html = page(run)
    for epoch, rows in enumerate(passes):
        kept = sum(row["kept"] for row in rows)
        assert f"<td>{epoch}</td><td>{len(rows):,}</td><td>{len(rows) - kept:,}</td><td>{kept:,}</td>" in html
    for rows in (passes[0], passes[-1]):
        assert max(rows, key=lambda row: row["sample_reward"] - row["chosen_reward"])["sample"] in html
    assert "on 75% of 5,000 training pairs" in html


def test_runs_and_evaluations_are_laid_over_each_other(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = write_run(tmp_path / "dpo/run"), write_run(tmp_path / "c2/run")
    write_evaluation(first / "evals/gold", win_rate=0.625)
    apart = write_evaluation(tmp_path / "apart", model=str(second), win_rate=0.75)
    (second / "results.json").write_text('{"tool": "another"}')
    assert main(["report", "dpo/run", "c2/run", str(apart / "results.json")]) == 0
    assert capsys.readouterr().out.count("lost probability") == 2
    html = (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert all(text in html for text in ("dpo/run", "c2/run", "0.625", "0.650 to 0.850", "2 ratings unparsed"))
    assert "Left out" not in html
    for title in ("Log-ratios over training", "Base loss and penalty", "Win rate", "Reward against KL"):
        assert "#0072b2" in charts(html)[title] and "#d55e00" in charts(html)[title]


def test_the_command_refuses_what_is_no_run_and_spares_other_files(tmp_path, capsys):
    run = write_run(tmp_path / "run")
    (tmp_path / "empty").mkdir()
    for arguments, words in [
        ([tmp_path / "missing"], "does not exist"),
        ([tmp_path / "empty"], "holds no run"),
        ([run / "displacement.json"], "not written by `trl-c2dpo evaluate`"),
        ([run, "--output", run / "trainer_state.json"], "not an earlier report"),
    ]:
        assert main(["report", *map(str, arguments)]) == 1
        assert words in capsys.readouterr().err
    assert json.loads((run / "trainer_state.json").read_text())["global_step"] == 10


def test_the_users_matplotlib_settings_neither_change_nor_matter(tmp_path, page):
    run = write_run(tmp_path / "run")
    plain = page(run)
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black", "savefig.bbox": "tight"}):
        before = matplotlib.rcParams.copy()
        assert page(run) == plain
        assert all(matplotlib.rcParams[key] == before[key] for key in before if key != "backend")


def test_neither_torch_nor_pyplot_is_imported(tmp_path):
    write_decisions(write_run(tmp_path))
    code = (
        "import sys, trl_c2dpo.cli as c; c.main(sys.argv[1:]); print({'torch', 'matplotlib.pyplot'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", code, "report", tmp_path], text=True)
    assert output.splitlines()[-2:] == [f"Report: {tmp_path / 'report.html'}", "set()"]


def test_the_size_does_not_grow_with_the_run(tmp_path, page):
    run = write_run(tmp_path / "run", [(-i, -2 * i) for i in range(512)], steps=30_000, text="long " * 4000)
    write_decisions(run, pairs=60_000, epochs=1)
    assert len(page(run).encode()) < 1_000_000


def test_the_page_opens_in_chromium_with_text_left_as_text(tmp_path, page):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no chromium on PATH")
    run = write_run(tmp_path / "_<i>$run^$", text=MARKUP)
    write_decisions(run, text=MARKUP)
    write_evaluation(run / "eval", model=MARKUP)
    html = page(run)
    assert not re.search(r"""(src|href)=["'](?!data:)|url\(""", html)
    assert all(ElementTree.fromstring(svg).tag.endswith("svg") for svg in charts(html).values())

    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    flags += ["--window-size=1280,1400", f"--screenshot={tmp_path / 'page.png'}", "--dump-dom"]
    command = [chromium, *flags, (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=120).stdout
    assert dom.count("<img") == 12
    assert '&lt;script&gt;document.title = "ran"&lt;/script&gt;&lt;b id="made"&gt;$x^$ {{ 7*7 }} 日本語' in dom
    assert not any(tag in dom for tag in ("<script", "<b id", "<i>"))

    from PIL import Image

    # Below the verdict, only a chart that was really drawn has the run's colour.
    pixels = Image.open(tmp_path / "page.png").convert("RGB").crop((0, 300, 1280, 1400)).getcolors(2**24)
    assert sum(count for count, colour in pixels if colour == (0x00, 0x72, 0xB2)) > 200
