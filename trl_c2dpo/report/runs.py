"""Reading what a training run left in its folder, whether it finished or not."""

import contextlib
import json
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict, cast

import yaml

from ..runs.checkpoints import find_all, read_record, step_of
from ..system.files import read_json

logger = logging.getLogger(__name__)

Series = list[tuple[int, float]]


class TrainerState(TypedDict, total=False):
    """What the report reads of `trainer_state.json`. A metric that was not finite is None."""

    global_step: int
    best_global_step: int | None
    log_history: list[dict[str, float | None]]


class LogRatios(TypedDict):
    chosen: float
    rejected: float


class FirstSight(LogRatios):
    """A pair of the first epoch, before the update that it took part in."""

    step: int


class MeasuredPair(LogRatios):
    """A pair in `displacement.json`, with the final model's log-ratios."""

    row: int
    prompt_text: str
    chosen_text: str
    rejected_text: str


@dataclass
class Run:
    folder: Path
    state: TrainerState = field(default_factory=lambda: TrainerState())
    settings: dict[str, object] = field(default_factory=dict)
    pairs: list[MeasuredPair] = field(default_factory=list)
    pairs_total: int = 0
    held_out: list[MeasuredPair] | None = None  # None if there was no eval set to measure
    held_out_total: int = 0
    first_epoch: list[FirstSight] = field(default_factory=list)
    from_checkpoint: bool = False
    problems: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.state.get("global_step", 0)

    @property
    def model_step(self) -> int:
        """The step that the final model is from."""
        loads_best = self.settings.get("load_best_model_at_end") and not self.from_checkpoint
        return (self.state.get("best_global_step") if loads_best else None) or self.step

    @property
    def starting_model(self) -> str | None:
        return cast(str | None, self.settings.get("starting_model") or self.settings.get("model_name_or_path"))

    def trains_on(self, split: str) -> bool:
        """Whether that split of its data set is, or is a slice of, the whole split that it trained on."""
        return self.settings.get("dataset_train_split") in (split, split.partition("[")[0])

    def started_from(self, model: str) -> bool:
        """A folder's name that was stored as it was typed may be relative to any directory."""
        start = Path(self.starting_model or "").parts
        return bool(start) and Path(model).parts[-len(start) :] == start

    @property
    def dataset_columns(self) -> str | None:
        """As a flag takes them."""
        columns = self.settings.get("dataset_columns")
        return json.dumps(columns) if isinstance(columns, dict) else cast(str | None, columns)

    def series(self, key: str) -> Series:
        """The (step, value) of each time that `key` was logged."""
        entries = self.state.get("log_history", [])
        logged = [(cast(int, entry["step"]), entry[key]) for entry in entries if key in entry]
        return [(step, math.nan if value is None else value) for step, value in logged]

    def log_ratios(self, side: str, prefix: str = "") -> Series:
        """Mean log-ratios of the "chosen" or "rejected" completions. Stock TRL does not log them."""
        return self.series(f"{prefix}displacement/{side}")

    def rewards(self, side: str, prefix: str = "") -> Series:
        """DPO's implicit rewards, which stock TRL logs too: the log-ratios times a beta that the logs do not give."""
        return self.series(f"{prefix}rewards/{side}")


@contextlib.contextmanager
def optional(path: Path, problems: list[str]) -> Iterator[None]:
    """Give up on `path` if it is missing or unreadable: one bad file costs its part of the report, not the whole."""
    try:
        yield
    except FileNotFoundError:
        pass
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        problems.append(f"Left out {path.name}, which cannot be read: {error}")
        logger.warning(problems[-1])


def checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """The (step, folder) of each checkpoint of a run, oldest first."""
    return [(step_of(path), path) for path in find_all(folder)]


def is_run(folder: Path) -> bool:
    marks = ("trainer_state.json", "displacement.json", "resolved_config.yaml", "fdpo")
    return any((folder / name).exists() for name in marks) or bool(checkpoints(folder))


def read_run(folder: Path) -> Run:
    run = Run(folder)
    _read_state(run)
    with optional(folder / "resolved_config.yaml", run.problems):
        run.settings |= yaml.safe_load((folder / "resolved_config.yaml").read_bytes())
    with optional(folder / "displacement.json", run.problems):
        final = read_json(folder / "displacement.json", 1)
        if final["step"] >= run.step:  # An older one describes a model that has since been trained further.
            run.pairs, run.pairs_total = final.pop("pairs"), final.pop("pairs_total")
            run.held_out, run.held_out_total = final.pop("held_out", None), final.pop("held_out_total", 0)
            if run.settings.get("dataset_streaming") and run.trains_on(str(run.settings.get("dataset_test_split"))):
                run.held_out = []
            run.first_epoch = final.pop("first_epoch", [])
            run.settings |= final
            run.from_checkpoint = False
    return run


def _read_state(run: Run) -> None:
    """Take the newest readable trainer state."""
    for step, folder in [(math.inf, run.folder), *reversed(checkpoints(run.folder))]:
        if step > run.step:
            with optional(folder / "trainer_state.json", run.problems):
                state = json.loads((folder / "trainer_state.json").read_bytes())
                run.from_checkpoint = state["global_step"] < state.get("max_steps", 0) and folder != run.folder
                run.state = state
                if run.from_checkpoint and (record := read_record(folder)):
                    run.first_epoch = cast(list[FirstSight], record.get("first_epoch", []))
