"""Verdicts, comparisons and samples as lines for a terminal."""

from pathlib import Path

from .degeneration import Reply
from .evaluations import read_evaluation
from .findings import Findings
from .ranking import Entry, Ranking
from .samples import evaluated_samples

QUOTED_CHARACTERS = 80


def describe_run(findings: Findings, with_next_step: bool = True) -> str:
    lines = [findings.headline, *(f"  {line}" for line in (*findings.movements, *findings.notes))]
    if findings.run.step:
        lines.append(findings.quality.sentence)
    lines += [f"  Warning. {warning}" for warning in findings.warnings]
    if with_next_step and (step := findings.next_step):
        lines += [f"  {step[0]}:", f"    {step[1]}"]
    return "\n".join(lines)


def describe_samples(results: Path) -> list[str]:
    """An evaluation's warnings, and two of its prompts with both replies."""
    if not (samples := evaluated_samples(read_evaluation(results), [])):
        return []
    lines = [f"{'Warning':13}{flag.text}" for flag in samples.flags]
    for before, after in samples.examples[:2]:
        lines += _example([(samples.before_name, before), (samples.after_name, after)])
    return lines


def describe_ranking(ranking: Ranking) -> str:
    entries = [ranking.baseline, *ranking.runs]
    columns = {"Run": [entry.name for entry in entries]}
    if ranking.best:
        columns[ranking.measure.capitalize()] = [_number(entry.score.mean, ".3f") for entry in entries]
        columns[f"Against {ranking.control_name} (95%)"] = [_difference(entry) for entry in entries]
    columns["KL"] = [_number(entry.kl, ".2f") for entry in entries]
    for side in ("chosen", "rejected"):
        columns[side.capitalize()] = [_number(getattr(entry.unseen, side, None), "+.1f") for entry in entries]
    columns["Degeneration"] = [", ".join(flag.name for flag in entry.flags) or "none" for entry in entries]
    padded = [[cell.ljust(max(map(len, (x, *cells)))) for cell in (x, *cells)] for x, cells in columns.items()]
    lines = [f"On {ranking.prompts:,} held-out prompts. Chosen and Rejected are mean log-ratios of unseen pairs.", ""]
    lines += ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    lines += ["", *ranking.conclusion]
    for replies in ranking.examples[:1]:
        lines += ["", *_example([(entry.name, reply) for entry, reply in zip(entries, replies, strict=True)])]
    return "\n".join(lines)


def _difference(entry: Entry) -> str:
    found = entry.against(entry.control)
    bounds = f" ({found.interval[0]:+.3f} to {found.interval[1]:+.3f})" if found.interval else ""
    return _number(found.mean, "+.3f") + bounds


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _example(replies: list[tuple[str, Reply]]) -> list[str]:
    """Each text is one line in quotes, with control characters escaped, so that it cannot steer the terminal."""
    prompt, width = replies[0][1].prompt.strip(), max(11, *(len(name) for name, _ in replies)) + 2
    lines = [f"{'Prompt':{width}}{'...' * (len(prompt) > QUOTED_CHARACTERS)}{prompt[-QUOTED_CHARACTERS:]!r}"]
    for name, reply in replies:
        is_whole = len(reply.text) <= QUOTED_CHARACTERS and reply.ended
        lines.append(f"{name:{width}}{reply.text[:QUOTED_CHARACTERS]!r}{'' if is_whole else '...'}")
    return lines
