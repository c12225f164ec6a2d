"""Reading the filter's record of a run. Text is read for a few examples only, as there can be gigabytes of it."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from ..system.files import read_json, require_version
from .degeneration import Flag, Reply, cut_off_drops
from .runs import Run, optional
from .samples import Samples

EXAMPLES_PER_PASS = 3
MOST_SAMPLES = 1000
CUT_COLUMNS = ("prompt_tokens_cut", "chosen_tokens_cut", "sample_tokens_cut")


@dataclass
class FilterPass:
    path: Path
    epoch: int
    sample_reward: np.ndarray
    chosen_reward: np.ndarray
    cut_off: np.ndarray
    kept: np.ndarray
    _: KW_ONLY
    # Counts of pairs that did not fit the reward. Format 1 did not record them.
    prompts_cut: int | None = None
    replies_cut: int | None = None
    not_judged: int | None = None

    @property
    def cut_off_drops(self) -> int:
        return int((self.cut_off & ~self.kept).sum())

    @property
    def scored(self) -> np.ndarray:
        """False where a reward function gave None."""
        return ~np.isnan(self.lead)

    @property
    def lead(self) -> np.ndarray:
        """By how much each sample beat the chosen reply."""
        return self.sample_reward - self.chosen_reward


@dataclass
class Decisions:
    passes: list[FilterPass] = field(default_factory=list)
    examples: list[dict[str, object]] = field(default_factory=list)
    reward_check: dict[str, object] | None = None
    samples: Samples | None = None  # of the first pass and the last


def read_decisions(run: Run) -> Decisions:
    decisions, folder = Decisions(), run.folder / "fdpo"
    for path in sorted(folder.glob("decisions/epoch-*.parquet")):
        with optional(path, run.problems):
            names = ["sample_reward", "chosen_reward", "cut_off", "kept"]
            file = pq.ParquetFile(path)
            cuts = [name for name in (*CUT_COLUMNS, "judged") if name in file.schema_arrow.names]
            columns = file.read(["format_version", "epoch", *names, *cuts]).to_pydict()
            if columns["kept"]:
                require_version(path, columns["format_version"][0], 2)
                one = FilterPass(path, columns["epoch"][0], *(np.array(columns[name]) for name in names))
                if cuts and columns["prompt_tokens_cut"][0] is not None:
                    prompt, chosen, sample = (np.array(columns[name]) > 0 for name in CUT_COLUMNS)
                    one.prompts_cut, one.replies_cut = int(prompt.sum()), int((chosen | sample).sum())
                    one.not_judged = columns["judged"].count(False)
                decisions.passes.append(one)
    # Examples come from the first and the last pass that dropped any pair.
    dropping = [one for one in decisions.passes if not one.kept.all()]
    for one in dropping[:1] + dropping[1:][-1:]:
        with optional(one.path, run.problems):
            decisions.examples += _clearest_drops(one)
    if decisions.passes:
        with optional(decisions.passes[-1].path, run.problems):
            decisions.samples = _samples(decisions.passes)
    with optional(folder / "reward_check.json", run.problems):
        decisions.reward_check = read_json(folder / "reward_check.json", 1)
    return decisions


def _samples(passes: list[FilterPass]) -> Samples:
    """Some of the last pass's, beside the first pass's for the same rows."""

    def replies(one: FilterPass) -> Iterator[Reply]:
        for batch in pq.ParquetFile(one.path).iter_batches(1024, columns=["row", "prompt", "sample", "cut_off"]):
            yield from (Reply(x["row"], x["prompt"], x["sample"], not x["cut_off"]) for x in batch.to_pylist())

    first, last = passes[0], passes[-1]
    after = list(islice(replies(last), MOST_SAMPLES))
    rows = {reply.row for reply in after}
    before = list(islice((x for x in replies(first) if x.row in rows), len(rows))) if first is not last else []
    text = cut_off_drops(sum(one.cut_off_drops for one in passes), sum(int((~one.kept).sum()) for one in passes))
    other = [Flag("cut-off drops", text)] if text else []
    return Samples("The filter's samples", f"Epoch {first.epoch}", f"Epoch {last.epoch}", before, after, other)


def _clearest_drops(one: FilterPass) -> list[dict[str, object]]:
    dropped = np.flatnonzero(~one.kept)
    wanted = dropped[np.argsort(-one.lead[dropped], kind="stable")[:EXAMPLES_PER_PASS]].tolist()
    found: dict[int, dict[str, object]] = {}
    start = 0
    for batch in pq.ParquetFile(one.path).iter_batches(4096):
        found |= {i: batch.slice(i - start, 1).to_pylist()[0] for i in wanted if 0 <= i - start < len(batch)}
        start += len(batch)
    return [found[i] for i in wanted]
