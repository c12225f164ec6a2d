"""What a report is about: the runs and evaluations in the folders that it is given."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..errors import InputError
from ..system.files import read_json
from .evaluations import Evaluation, find_evaluations, read_evaluation
from .findings import Findings
from .ranking import Ranking, rankings
from .runs import Run, is_run, optional, read_run

SWEEP_FILE, SWEEP_VERSION = "sweep.json", 1


@dataclass
class Sources:
    runs: list[Run] = field(default_factory=list)
    evaluations: list[Evaluation] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    sweep: Path | None = None

    @cached_property
    def findings(self) -> list[Findings]:
        return [Findings(run, self.evaluations) for run in self.runs]

    @cached_property
    def rankings(self) -> list[Ranking]:
        fewest = 1 if self.sweep else 2
        if len(self.evaluations) < fewest:
            return []
        folders = {
            one.results["model"]: next((x.folder for x in self.runs if one.is_of(x)), Path(one.results["model"]))
            for one in self.evaluations
        }
        names = dict(zip(folders, short_names(list(folders.values())), strict=True))
        return [one for one in rankings(self.evaluations, self.runs, names) if len(one.runs) >= fewest]


def read_sources(given: Sequence[Path]) -> Sources:
    """Each of `given` is the folder of a run, a sweep or an evaluation, or a `results.json`."""
    runs: dict[Path, Run] = {}
    evaluations: dict[Path, Evaluation] = {}
    problems: list[str] = []
    if len(given) == 1 and (outcomes := _sweep_outcomes(given[0])):
        return read_sweep(given[0], outcomes)
    for source in (x for one in given for x in [one / name for name in _sweep_outcomes(one)] or [one]):
        if not source.exists():
            raise InputError(f"{source} does not exist.")
        found = find_evaluations(source, problems) if source.is_dir() else [read_evaluation(source)]
        evaluations |= {one.path.resolve(): one for one in found}
        if source.is_dir() and (is_run(source) or not found):
            runs[source.resolve()] = read_run(source)
    return Sources(list(runs.values()), list(evaluations.values()), problems)


def read_sweep(folder: Path, errors: Mapping[str, str | None]) -> Sources:
    """The runs that `errors` names, with the sweep's own evaluation of each that has no error."""
    sources = Sources(sweep=folder)
    for name, error in errors.items():
        if error:
            sources.problems.append(f"{name} failed: {error}")
        else:
            with optional(path := folder / name / "eval/results.json", sources.problems):
                sources.evaluations.append(read_evaluation(path))
                sources.runs.append(read_run(folder / name))
    return sources


def short_names(folders: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*parts[-depth:])) for parts in paths]


def _sweep_outcomes(folder: Path) -> dict[str, str | None]:
    """The error of each run, if `folder` is a sweep's."""
    runs = read_json(folder / SWEEP_FILE, SWEEP_VERSION)["runs"] if (folder / SWEEP_FILE).is_file() else []
    return {run["name"]: run["error"] for run in runs if (folder / run["name"]).is_dir()}
