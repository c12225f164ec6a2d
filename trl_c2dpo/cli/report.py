"""`trl-c2dpo report`: one HTML page for one or more runs and evaluations."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from ..errors import InputError
from ..report import is_replaceable
from ..report.evaluations import find_evaluations
from ..report.runs import is_run
from ..report.sources import read_sources
from ..report.terminal import describe_ranking, describe_run
from .parser import parse_config


@dataclass
class ReportConfig:
    """Write one self-contained HTML page that shows what runs did, laid over each other."""

    runs: Annotated[list[Path], "each the folder of a run, a sweep or an evaluation, or a results.json"]
    _: KW_ONLY
    output: Annotated[
        Path | None, "the page (default: report.html in a lone folder, else ./comparison.html)", "-o"
    ] = None


def main(argv: list[str]) -> None:
    config = parse_config("report", argv, ReportConfig)
    for source in config.runs:
        if source.is_dir() and not is_run(source) and not find_evaluations(source, []):
            raise InputError(
                f"{source} holds no run or evaluation: it has no trainer_state.json, checkpoint or results.json. "
                "Give the `output_dir` of `train` or `evaluate`."
            )
    alone = len(config.runs) == 1 and config.runs[0].is_dir()
    path = config.output or (config.runs[0] / "report.html" if alone else Path("comparison.html"))
    if path.is_dir():
        path /= "report.html"
    if not is_replaceable(path):
        raise InputError(f"The report would replace {path}, which is not an earlier report. Choose another --output.")
    from ..report.page import write_page  # imports matplotlib, which `--help` must not

    write_page(sources := read_sources(config.runs), path)
    for findings in sources.findings:
        print(f"{findings.run.folder}: {describe_run(findings, with_next_step=not sources.rankings)}")
    for ranking in sources.rankings:
        print(f"\n{describe_ranking(ranking)}\n")
    if not sources.rankings and len({one.results["model"] for one in sources.evaluations}) > 1:
        print("The models are not ranked: that needs evaluations with the same prompts, baseline, judge and sampling.")
    print(f"Report: {path}")
