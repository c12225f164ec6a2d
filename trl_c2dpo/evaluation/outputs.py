"""Writing an evaluation's files, and saying what is in them."""

import json
import logging
from itertools import count
from pathlib import Path

from ..estimates import Estimate
from ..report import is_replaceable, write_report
from ..report.evaluations import RESULTS_VERSION
from ..report.terminal import describe_samples
from ..system.files import replacing, write_json
from .results import Results

logger = logging.getLogger(__name__)

RECORDS = ("samples.jsonl", "verdicts.jsonl", "mt_bench.jsonl")
Records = dict[str, list[dict[str, object]]]  # the lines of each of those files


def save(folder: Path, results: dict[str, object], records: Records) -> None:
    """`results.json` is written last, so it exists only if the evaluation is complete."""
    _set_aside(folder, results)
    for name in RECORDS:
        if records.get(name):
            with replacing(folder / name) as scratch, scratch.open("w", encoding="utf-8") as file:
                for record in records[name]:
                    file.write(json.dumps({"format_version": RESULTS_VERSION, **record}) + "\n")
    write_json(folder / "results.json", results, RESULTS_VERSION)
    write_report([folder], report_path(folder))


def report_path(folder: Path) -> Path:
    """`report.html`, unless that is someone else's page."""
    paths = (folder / (f"report-{n}.html" if n else "report.html") for n in count())
    return next(path for path in paths if is_replaceable(path))


def _set_aside(folder: Path, results: dict[str, object]) -> None:
    """Keep the files of another evaluation, or another tool, under new names."""
    try:
        if json.loads((folder / "results.json").read_bytes()) == {"format_version": RESULTS_VERSION, **results}:
            return
    except (FileNotFoundError, ValueError):
        pass
    if earlier := [folder / name for name in ("results.json", *RECORDS) if (folder / name).exists()]:
        prefix = next(f"earlier-{n}." for n in count(1) if not any(folder.glob(f"earlier-{n}.*")))
        for path in earlier:
            path.rename(folder / (prefix + path.name))
        logger.info(f"The results that were in {folder} are now {prefix}*")


def summary(results: Results) -> str:
    """A few lines for the terminal."""
    final, lines = results.final, [str(results.final.model)]
    if results.prompts:
        lines[0] += f" against {results.baseline or 'the chosen replies'}, on {results.prompts:,} prompts"
    if rate := final.win_rate:
        counts = f"{rate.wins} won, {rate.ties} tied, {rate.losses} lost, {rate.unparsed} unparsed"
        lines.append(f"Win rate     {rate.estimate:.3f}: {counts}")
    if final.gold_reward.mean is not None:
        lines.append(f"Gold reward  {final.gold_reward:+.3f} over the baseline's")
    if final.gold_reward_cut:
        lines.append(f"{'':13}{final.gold_reward_cut}")
    if final.kl.mean is not None:
        lines.append(f"KL           {final.kl:.3f} nats per reply")
    elif why := results.config.why_no_kl:
        lines.append(f"KL           left out: {why}")
    for label, stats in (("Replies", final.completions), ("Baseline's", results.baseline_completions)):
        if stats:
            length = "" if stats["length"] is None else f"{stats['length']:.1f} tokens, "
            lines.append(f"{label:13}{length}{stats['ended']:.0%} end, {stats['repetition']:.1%} repeated")
    if grades := results.mt_bench:
        lines.append(f"MT-Bench     {grades.score:.2f}: {grades.unparsed} unparsed")
        lines += [f"  {name:11}{Estimate(mean):.2f}" for name, mean in grades.categories.items()]
    for point in results.checkpoints:
        win_rate = point.win_rate.estimate.mean if point.win_rate else None
        means = {"win_rate": win_rate, "gold_reward": point.gold_reward.mean, "kl": point.kl.mean}
        known = [f"{name} {mean:.3f}" for name, mean in means.items() if mean is not None]
        known += [f"length {point.completions['length']:.1f}"] if point.completions else []
        lines.append(f"Step {point.step:<8}" + ", ".join(known))
    if count := results.trained_prompts:
        lines.append(
            f"{'Warning':13}The model was trained on {count:,} of these prompts. Its verdict leaves them out."
        )
    if results.is_own_proxy and results.judge_url:
        lines.append(f"{'Warning':13}The gold reward is the filter's own, so trust only the judge's win rate.")
    return "\n  ".join(lines + describe_samples(results.config.output_dir / "results.json"))
