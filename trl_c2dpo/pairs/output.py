"""The file of pairs, and its summary for the terminal."""

import contextlib
import json
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..data.columns import Row
from ..data.messages import as_text
from ..errors import InputError, RunError
from ..report.degeneration import Reply, flags
from ..rewards.scores import Cut, CutCounts
from ..system import files
from .making import CUT_COLUMNS


@contextlib.contextmanager
def claim(output: Path, overwrite: bool) -> Iterator[None]:
    """Lock `output` against other runs."""
    with files.locked(output.with_name(f".{output.name}.lock"), f"Another run is writing {output}."):
        if output.exists() and not overwrite:
            raise InputError(f"{output} exists. Choose another --output, or pass --overwrite.")
        yield


def write_pairs(output: Path, pairs: list[Row]) -> None:
    with files.replacing(output) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(pair, ensure_ascii=False, default=str) + "\n" for pair in pairs)
    print(f"Wrote {len(pairs):,} pairs to {output}.")


def summarize(pairs: list[Row], prompts: int) -> None:
    if not pairs:
        raise RunError("No prompt gave a pair: its samples were blank or equal, or all got one score, or None.")
    for quality, count in sorted(Counter(pair["quality"] for pair in pairs).items()):
        chosen, rejected, cut_off = (
            statistics.fmean([x[name] for x in pairs if x["quality"] == quality and x[name] is not None] or [math.nan])
            for name in ("score_chosen", "score_rejected", "chosen_cut_off")
        )
        print(
            f"  {quality}: {count:,} pairs, mean reward {chosen:.3g} chosen and {rejected:.3g} rejected, "
            f"{cut_off:.0%} of chosen replies cut off"
        )
    sampled = [pair for pair in pairs if pair["quality"] != "given"]
    for flag in flags([Reply(0, "", as_text(pair["chosen"]), not pair["chosen_cut_off"]) for pair in sampled]):
        print(f"  Warning, of the chosen replies: {flag.text}")
    cuts = [Cut(*(pair[name] for name in CUT_COLUMNS)) for pair in pairs if pair["judged"] is not None]
    if counts := CutCounts.of(cuts):
        print(f"  {counts} Those pairs have `judged` false.")
    if len(pairs) < prompts:
        print(f"  {prompts - len(pairs):,} prompts gave no pair, since their samples were blank, tied or unscored.")
