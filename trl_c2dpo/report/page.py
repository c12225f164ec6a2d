"""Putting the page together."""

import math
from importlib import resources
from itertools import cycle
from pathlib import Path

import jinja2

from ..system.files import replacing
from .canvas import PALETTE, styled
from .evaluation_charts import Evaluations, evaluation_charts, tracking_charts
from .findings import Findings
from .movement import factor
from .samples import evaluated_samples
from .sources import Sources, short_names
from .training_charts import displacement_charts, filter_charts, loss_charts

WORST_PAIRS = 5
MOST_CHARACTERS = 1500
SETTINGS = ("model_name_or_path", "loss_type", "beta", "c2_lambda", "c2_constraint", "c2_norm", "learning_rate")


def write_page(sources: Sources, path: Path) -> None:
    found_runs, found_evaluations = sources.runs, sources.evaluations
    colours = cycle(PALETTE)
    runs = [(run, next(colours)) for run in found_runs]
    # A run's first evaluation takes the run's colour.
    unused = {run.folder.resolve(): colour for run, colour in runs}
    evaluations: Evaluations = []
    for one in found_evaluations:
        owners = [folder for folder in (Path(one.results["model"]), *one.path.resolve().parents) if folder in unused]
        evaluations.append((one, unused.pop(owners[0]) if owners else next(colours)))
    names = short_names([run.folder for run in found_runs])
    evaluation_names = short_names([one.path.parent for one in found_evaluations])
    with styled():
        content = {
            "title": sources.sweep.resolve().name if sources.sweep else ", ".join(names or evaluation_names),
            "runs": [
                _describe(findings, colour, name)
                for findings, (_, colour), name in zip(sources.findings, runs, names, strict=True)
            ],
            "rankings": sources.rankings,
            "evaluated_samples": [
                (name, samples)
                for name, one in zip(evaluation_names, found_evaluations, strict=True)
                if not any(map(one.is_of, found_runs)) and (samples := evaluated_samples(one, sources.problems))
            ],
            "displacement_charts": list(displacement_charts(runs)),
            "loss_charts": list(loss_charts(runs)),
            "evaluations": list(zip(evaluation_names, evaluations, strict=True)),
            "evaluation_charts": [*evaluation_charts(evaluations), *tracking_charts(runs)],
            "problems": sources.problems,
        }
    with replacing(path) as scratch:
        scratch.write_text(_template().render(content), encoding="utf-8", errors="replace")


def _describe(findings: Findings, colour: str, name: str) -> dict[str, object]:
    run, decisions = findings.run, findings.decisions
    fallen = sorted(
        (pair for pair in run.held_out or run.pairs if pair["chosen"] < 0), key=lambda pair: pair["chosen"]
    )
    return {
        "name": name,
        "colour": colour,
        "step": run.step,
        "settings": {key: run.settings[key] for key in SETTINGS if run.settings.get(key) is not None},
        "findings": findings,
        "worst_are_held_out": bool(run.held_out),
        "worst": fallen[:WORST_PAIRS],
        "decisions": decisions,
        "filter_charts": list(filter_charts(decisions.passes, colour)) if decisions.passes else [],
        "problems": run.problems,
    }


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(number=_number, factor=factor, shorten=_shorten)
    return environment.from_string(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))


def _number(value: object, form: str = ".2f") -> str:
    return format(value, form) if isinstance(value, int | float) and math.isfinite(value) else "–"


def _shorten(text: str | None) -> str:
    """The start and the end, which is where a prompt has its question and a reply degenerates."""
    text, half = (text or "").strip(), MOST_CHARACTERS // 2
    if len(text) <= MOST_CHARACTERS:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
