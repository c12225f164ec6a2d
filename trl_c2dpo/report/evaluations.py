"""Finding and reading the results of `trl-c2dpo evaluate`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NotRequired, TypedDict, cast

from ..errors import InputError
from ..system.files import read_json
from .runs import Run, optional

RESULTS_VERSION = 1

Measure = Literal["step", "win_rate", "gold_reward", "kl"]


class Point(TypedDict):
    """What the charts read of one model's results. A measure that was not taken is null or absent."""

    step: int
    win_rate: float
    gold_reward: float
    kl: float
    win_rate_interval: list[float] | None
    gold_reward_interval: list[float] | None


class StoredGrades(TypedDict):
    categories: dict[str, float | None]
    baseline: NotRequired["StoredGrades"]


class StoredResults(Point):
    """`results.json`. The page's table shows more of its keys."""

    model: str
    baseline: str | None
    reference: str | None
    dataset: str | None
    dataset_split: str | None
    judge: str | None
    judge_url: str | None
    gold_reward_model: str | None
    gold_reward_label: str | None
    gold_reward_identity: str | None
    gold_reward_is_proxy: bool | None
    checkpoints: list[Point]
    mt_bench: StoredGrades | None


@dataclass
class Evaluation:
    path: Path
    results: StoredResults

    def is_of(self, run: Run) -> bool:
        """Whether this evaluated the run's model as it now is. The two may have been moved together."""
        model, folder = Path(self.results["model"]), run.folder.resolve()
        if model == folder / f"checkpoint-{run.model_step}":
            return True
        was_moved = model.is_absolute() and self.path.resolve().is_relative_to(folder) and not model.exists()
        return (model == folder or was_moved) and self.results.get("step") in (None, run.model_step)

    def is_on_training_data(self, run: Run) -> bool:
        """As far as the names show, for a run that left no hashes of its prompts."""
        data, trained = self.results.get("dataset"), run.settings.get("dataset_name")
        if not data or not trained or (run.folder / "trained_prompts.json").exists():
            return False
        path, trained_path = Path(data).resolve(), Path(str(trained)).resolve()
        if path != trained_path:
            return path.is_relative_to(trained_path) and "train" in str(path.relative_to(trained_path))
        split = self.results.get("dataset_split") or "test"
        return run.trains_on(split) or (path.is_file() and "[" not in split)  # a lone file is used whole

    def points(self, *keys: Measure) -> list[Point]:
        """The results of the checkpoints and the model that have all of `keys`, by step."""
        points = [*self.results["checkpoints"], self.results]
        points.sort(key=lambda point: point.get("step") or 0)  # the final model may be an earlier, best one
        return [point for point in points if all(point.get(key) is not None for key in keys)]


def read_evaluation(path: Path) -> Evaluation:
    results = read_json(path, RESULTS_VERSION)
    if not _is_ours(results):
        raise InputError(f"{path} was not written by `trl-c2dpo evaluate`.")
    return Evaluation(path, cast(StoredResults, results))


def find_evaluations(folder: Path, problems: list[str]) -> list[Evaluation]:
    """Those in `folder` or up to three levels under it. Other tools' files of the same name are passed over."""
    found = []
    for depth in range(4):
        for path in sorted(folder.glob("*/" * depth + "results.json")):
            with optional(path, problems):
                is_set_aside = path.relative_to(folder).parts[0].startswith("earlier-")  # another run's
                if not is_set_aside and _is_ours(json.loads(path.read_bytes())):
                    found.append(read_evaluation(path))
    return found


def _is_ours(content: object) -> bool:
    return isinstance(content, dict) and {"format_version", "model", "checkpoints"} <= content.keys()
