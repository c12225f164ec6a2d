"""One self-contained HTML page, and a few plain lines, that say what runs did. Reads files only."""

from pathlib import Path

from .evaluations import find_evaluations
from .findings import Findings
from .runs import read_run
from .sources import read_sources
from .terminal import describe_run

__all__ = ["verdict", "write_report"]


def write_report(runs: list[Path], path: Path) -> None:
    """Write one HTML page that shows runs and evaluations, laid over each other.

    A damaged file in a run's folder is logged and named on the page, and the rest is shown.

    Args:
        runs (`list[Path]`):
            Each the folder of a run, a sweep or an evaluation, or a `results.json`.
        path (`Path`):
            The file to write. It is replaced if it exists, and its folder is created if need be.
    """
    from .page import write_page  # Imports matplotlib, which `verdict` does not need.

    write_page(read_sources([Path(run) for run in runs]), Path(path))


def verdict(run: Path) -> str:
    """Say how training moved the probabilities and, if there are samples, whether the model got better.

    It reads the evaluations in the run's folder, and writes nothing.

    Args:
        run (`Path`):
            The `output_dir` of a run, finished or not.

    Returns:
        `str`: A few lines for the terminal.
    """
    return describe_run(Findings(read_run(Path(run)), find_evaluations(Path(run), [])))


def is_replaceable(path: Path) -> bool:
    """Whether `path` is free, or holds a report of ours."""
    return not path.exists() or (path.is_file() and b"trl-c2dpo report</span>" in path.read_bytes())
