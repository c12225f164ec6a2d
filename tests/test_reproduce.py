"""The published study: its tables are those of its recorded runs, and those follow its protocol."""

import sys
from pathlib import Path

import pytest

from trl_c2dpo.system import files

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "benchmarks"))
from study import protocol, reviews, summary  # noqa: E402

RESULTS = files.read_json(ROOT / "benchmarks/reproduce_results.json", 2)


def test_the_published_tables_are_those_of_the_recorded_runs(tmp_path):
    page = (ROOT / "docs/reproduction.md").read_text(encoding="utf-8")
    assert [table in page for table in summary.tables(RESULTS)] == [True] * 3
    summary.plot(RESULTS, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("task", "method"), [(task, x) for task, methods in protocol.METHODS.items() for x in methods]
)
def test_each_method_had_six_tries_that_never_saw_the_test_split(task, method):
    tried = [x for x in RESULTS["runs"] if (x["task"], x["method"], x["seed"]) == (task, method, protocol.TUNING_SEED)]
    assert len(tried) == 6 and not any("test" in point for run in tried for point in run["points"])
    best = max(point["validation"] for run in tried for point in run["points"])
    winners = [run["settings"] for run in tried if best in [point["validation"] for point in run["points"]]]
    assert all(run["settings"] in winners for run in summary.seeds_of(RESULTS, task, method))


def test_no_prompt_is_used_twice():
    prompts = [row["prompt"] for part in reviews.SIZES for row in reviews.prompts(part)]
    assert len(set(prompts)) == len(prompts) == sum(reviews.SIZES.values())
