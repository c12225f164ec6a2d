"""What a sweep ends with: `sweep.json`, `report.html`, and the table for the terminal."""

from collections.abc import Mapping
from dataclasses import asdict

from ...errors import RunError
from ...report.page import write_page
from ...report.ranking import Entry
from ...report.sources import SWEEP_FILE, SWEEP_VERSION, read_sweep
from ...report.terminal import describe_ranking
from ...runs.resolved_config import plain
from ...system.files import write_json
from .plan import Plan, name_of


def write_results(plan: Plan, failures: Mapping[str, str]) -> str:
    """`failures` has the error of each run that did not finish. Returns what to print."""
    folder, names = plan.output_dir, list(map(name_of, plan.points))
    failed = [f"{name} failed: {error}" for name, error in failures.items()]
    if len(failed) == len(names):
        raise RunError("\n".join(["No run finished.", *failed]))
    sources = read_sweep(folder, {name: failures.get(name) for name in names})
    (ranking,) = sources.rankings
    entries = {entry.name: entry for entry in ranking.runs}
    runs = [
        {"name": name, "settings": plain(point), "folder": str(plan.folder(point).resolve())}
        | (_measures(entries[name]) if name in entries else {"score": None})
        | {"error": failures.get(name)}
        for name, point in zip(names, plan.points, strict=True)
    ]
    content = {
        "runs": runs,
        "best": names.index(ranking.best.name) if ranking.best else None,
        "clear": ranking.is_clear,
        "measure": ranking.measure if ranking.best else None,
        "prompts": ranking.prompts,
        "baseline": {"model": plan.evaluation.baseline, **_measures(ranking.baseline)},
    }
    write_json(folder / SWEEP_FILE, content, SWEEP_VERSION)
    write_page(sources, folder / "report.html")
    return "\n".join(["", describe_ranking(ranking), "", *failed, f"Report: {folder / 'report.html'}"])


def _measures(entry: Entry) -> dict[str, object]:
    return {
        **entry.score.as_json("score"),
        **entry.against(entry.control).as_json("difference"),
        "difference_from": entry.control and entry.control.name,
        "kl": entry.kl,
        "length": entry.length,
        "ended": entry.ended,
        "degeneration": [flag.name for flag in entry.flags],
        "displacement": entry.unseen and asdict(entry.unseen),
    }
