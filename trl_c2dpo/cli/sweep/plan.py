"""What a sweep will do: the settings of each run, and those of the evaluation that they share."""

import argparse
import dataclasses
import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import yaml

from ...config import C2DPOConfig, check
from ...errors import InputError
from ...evaluation.config import EvaluationConfig
from ...runs.resolved_config import plain
from ...system.chat_template import is_template_file
from ...system.fingerprint import hash_of
from ..parser import build
from ..training_command import TrainingParser, read_values

Grid = dict[str, list[object]]

# The runs of a sweep are compared on one data set and against one model.
SHARED_KEYS = re.compile(r"output_dir|model_name_or_path|model_revision|datasets|dataset_.*|test_split_size")
SET_BY_THE_SWEEP = ("model", "model_url", "dataset_split")
# These would send every run to one place.
REFUSED_KEYS = ("push_to_hub", "resume_from_checkpoint")


@dataclass(frozen=True)
class Plan:
    values: dict[str, object]  # every key of `train`
    points: list[dict[str, object]]  # each run's values from the grid
    evaluation: EvaluationConfig  # of the starting model; each run's differs in `model` and `output_dir`
    force_deepspeed: bool

    @property
    def output_dir(self) -> Path:
        return Path(str(self.values["output_dir"]))

    def folder(self, point: Mapping[str, object]) -> Path:
        return self.output_dir / name_of(point)

    def values_of(self, point: Mapping[str, object]) -> dict[str, object]:
        run_name = self.values["run_name"] and f"{self.values['run_name']} {name_of(point)}"
        return {**self.values, "run_name": run_name, **point, "output_dir": str(self.folder(point))}

    def evaluation_of(self, point: Mapping[str, object]) -> EvaluationConfig:
        folder = self.folder(point)
        return dataclasses.replace(self.evaluation, model=str(folder), output_dir=folder / "eval")


def read_plan(flags: list[str], config: Mapping[str, object], grid: object, in_file: object = None) -> Plan:
    """Checks every run's settings, so that none fails hours in."""
    parser = TrainingParser("sweep", C2DPOConfig)
    trained = set(parser.actions)
    own = [x for x in dataclasses.fields(EvaluationConfig) if x.name not in (*trained, *SET_BY_THE_SWEEP)]
    for field in own:
        parser.add_field(field)
    parser.add_argument("--dataset_split", help="another name for --dataset_test_split")
    given = read_values(parser, flags, config)
    values = {key: given[key] for key in trained}
    values["dataset_test_split"] = given["dataset_split"] or values["dataset_test_split"]

    penalty = cast(float, values["c2_lambda"]) or C2DPOConfig.c2_lambda
    axes = read_grid(grid or {})
    # Seeds repeat a grid, and do not replace it.
    for default in (in_file or {}, {"c2_lambda": [0, penalty, float(f"{10 * penalty:.12g}")]}):
        if axes.keys() <= {"seed"}:
            axes = read_grid(default) | axes
    typed = {key: _typed(key, options, set(given) - trained) for key, options in axes.items()}
    points = [dict(zip(typed, choice, strict=True)) for choice in itertools.product(*typed.values())]
    for point in points:
        settings = {**values, **point}
        if key := next(filter(settings.get, REFUSED_KEYS), None):
            raise InputError(f"A sweep cannot take `{key}`, since it has several runs. Leave that out.")
        try:
            check(cast(C2DPOConfig, argparse.Namespace(**settings)))
        except InputError as error:
            raise InputError(f"For {name_of(point)}: {error}") from None
    chosen = {field.name: given[field.name] for field in own if given[field.name] is not None}
    if chosen["checkpoints"] and values["save_strategy"] == "no":
        raise InputError("--checkpoints needs runs that save some. Set `save_strategy`.")
    return Plan(values, points, _evaluation(values, chosen), "--deepspeed" in flags)


def read_grid(given: object) -> Grid:
    """From flags, `["beta=0.1,0.5"]`, or from a file's mapping of keys to lists."""
    if isinstance(given, dict):
        return {str(key): value if isinstance(value, list) else [value] for key, value in given.items()}
    grid: Grid = {}
    for axis in map(str, given if isinstance(given, list) else [given]):
        key, _, text = axis.partition("=")
        key = key.strip().replace("-", "_")
        try:  # as YAML, so that a value may be a list or a mapping
            options = yaml.safe_load(f"[{text}]")
        except yaml.YAMLError:
            options = None
        if not options:
            raise InputError(f"Cannot read `--grid {axis}`. Write it as KEY=A,B, such as c2_lambda=0,2e-4.")
        if key in grid:
            raise InputError(f"The grid has `{key}` twice. Give all its values at once.")
        grid[key] = options
    return grid


def name_of(point: Mapping[str, object]) -> str:
    """A run's name, which is also its folder's."""

    def shown(value: object) -> str:
        if isinstance(value, list):
            return "+".join(map(shown, value))
        return (
            json.dumps(value) if isinstance(value, dict) else f"{value:.12g}" if type(value) is float else str(value)
        )

    name = ",".join(f"{key}={shown(value)}" for key, value in plain(point).items())
    safe = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:120]
    return name if safe == name else f"{safe}-{hash_of(name)[:6]}"


def _typed(key: str, options: list[object], evaluation_keys: set[str]) -> list[object]:
    """Each value as the key's own flag would read it."""
    if key in evaluation_keys or SHARED_KEYS.fullmatch(key):
        raise InputError(f"`{key}` cannot be in the grid: the runs must share it to be compared.")
    parser = TrainingParser("sweep", C2DPOConfig)
    typed = [parser.read([], {key: option})[key] for option in options]
    if not typed or len({name_of({key: value}) for value in typed}) < len(typed):
        raise InputError(f"The grid must give `{key}` one or more values, each of them once.")
    return typed


def _evaluation(values: Mapping[str, object], chosen: Mapping[str, object]) -> EvaluationConfig:
    """The models are loaded and the data is read as in training."""
    settings, start = plain(values), str(values["model_name_or_path"])
    columns, loading = settings["dataset_columns"], cast(dict[str, object], settings["model_init_kwargs"] or {})
    template = str(values["chat_template_path"] or "")
    revision = loading.get("revision") or values["model_revision"]
    return build(
        EvaluationConfig,
        {
            **values,
            "model": start,
            "output_dir": Path(str(values["output_dir"])),
            "model_revision": None,
            "baseline": start,
            "baseline_revision": None if chosen.get("baseline") else revision,
            "baseline_chat_template": template if is_template_file(template) and not chosen.get("baseline") else None,
            "dtype": None if values["dtype"] == "float32" else values["dtype"],
            "attn_implementation": None,
            "dataset_name": values["dataset_name"] or "a mixture",
            "dataset_split": values["dataset_test_split"],
            "dataset_columns": json.dumps(columns) if isinstance(columns, dict) else columns,
            **chosen,
        },
    )
