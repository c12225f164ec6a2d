"""The checked settings of `train`, `sft` or `reward`, before any model loads. The keys are those of `trl dpo`."""

import contextlib
import copy
import functools
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar, cast

from transformers import HfArgumentParser, IntervalStrategy
from transformers.hf_argparser import DataClassType, string_to_bool
from trl import DatasetMixtureConfig, DPOConfig, ModelConfig, RewardConfig, ScriptArguments, SFTConfig

from .. import data
from ..data.mixture import load_mixture
from ..data.sources import Data
from ..errors import InputError
from ..internals.launching import bf16_allowed
from . import hardware
from .old_keys import OLD_KEYS
from .parser import Parser, build, optional_int

logger = logging.getLogger(__name__)

TrainerConfig = DPOConfig | SFTConfig | RewardConfig
Args = TypeVar("Args", bound=TrainerConfig, covariant=True)


@dataclass
class DataArguments(ScriptArguments):
    dataset_data_dir: str | None = field(default=None, metadata={"help": "Sub-folder of the data set to load."})
    dataset_columns: dict[str, str] | str | None = field(
        default=None, metadata={"help": "Our column names mapped to yours: `prompt=question`."}
    )


@dataclass(frozen=True)
class TrainingCommand(Generic[Args]):
    args: Args
    model: ModelConfig
    script: DataArguments
    values: dict[str, object]  # every key, as a YAML file would give it

    @property
    def model_name(self) -> str:
        return str(self.model.model_name_or_path)

    @property
    def output_dir(self) -> Path:
        return Path(str(self.args.output_dir))

    def datasets(self) -> tuple[Data, Data | None, Callable[[], Data | None]]:
        """The raw training rows, the held-out rows if evaluation wants them, and a way to load those anyway."""
        script, wanted = self.script, self.args.eval_strategy != "no"
        with self.args.main_process_first():
            train, load_held_out = load_splits(self.values)
            held_out = load_held_out() if wanted else None
        if wanted and held_out is None:
            for key in ("load_best_model_at_end", "eval_gold_reward_model", "metric_for_best_model"):
                if self.values.get(key):
                    raise InputError(
                        f"`{key}` needs held-out data, but there is no `{script.dataset_test_split}` split."
                    )
            logger.warning("The data has no `%s` split, so there is no evaluation.", script.dataset_test_split)
            self.args.eval_strategy, self.args.eval_on_start = IntervalStrategy.NO, False
        return train, held_out, load_held_out


def load_splits(values: Mapping[str, object]) -> tuple[Data, Callable[[], Data | None]]:
    """The raw training rows, and a function that loads the held-out ones."""
    if values["datasets"]:
        splits = load_mixture(build(DatasetMixtureConfig, copy.deepcopy(values)), cast(int, values["seed"]))
        return splits["train"], lambda: splits.get("test")
    script = build(DataArguments, values)
    load = functools.partial(
        data.load,
        str(script.dataset_name),
        config=script.dataset_config,
        data_dir=script.dataset_data_dir,
        streaming=script.dataset_streaming,
    )
    return load(script.dataset_train_split), lambda: load(script.dataset_test_split, held_out=True)


class TrainingParser(Parser, HfArgumentParser):
    help_flag = "--help-all"
    old_keys = OLD_KEYS

    def __init__(self, command: str, kind: type) -> None:
        types = [DataClassType(one) for one in (DataArguments, kind, ModelConfig, DatasetMixtureConfig)]
        HfArgumentParser.__init__(
            self, types, prog=f"trl-c2dpo {command}", allow_abbrev=False, conflict_handler="resolve"
        )
        for action in self.actions.values():
            if action.type is int:
                action.type = optional_int
            if action.type is string_to_bool and action.nargs is None:  # such as `--bf16`, whose default is None
                action.nargs, action.const = "?", True


def read_values(parser: TrainingParser, flags: list[str], config: Mapping[str, object]) -> dict[str, object]:
    """The value of every key, with those that every run needs."""
    if "--help-all" in flags:
        parser.parse_args(["--help"])
    values = parser.read(flags, config)
    for key in ("model_name_or_path", "output_dir", "datasets" if values["datasets"] else "dataset_name"):
        if not values[key]:
            raise InputError(f"`{key}` is not set. Pass `--{key}`, or a recipe with `--config`.")
    switches = {"true": True, "false": None, "no": None}  # its flag takes text, for the sake of older recipes
    values["fsdp"] = switches.get(str(values["fsdp"]).lower(), values["fsdp"])
    if values["hub_token"]:  # the Trainer would pickle it into every checkpoint
        os.environ["HF_TOKEN"], values["hub_token"] = str(values["hub_token"]), None
    return values


def launch(command: str, argv: list[str], values: Mapping[str, object]) -> None:
    """With several GPUs, this starts `argv` anew under a launcher."""
    init_kwargs = values["model_init_kwargs"]  # a dictionary, or JSON from a flag
    is_placed = isinstance(init_kwargs, dict | str) and "device_map" in init_kwargs
    hardware.spread_over_gpus(command, argv, wanted=not (values["use_cpu"] or is_placed))


def command_of(kind: type[Args], values: dict[str, object], force_deepspeed: bool) -> TrainingCommand[Args]:
    try:
        with bf16_allowed() if values["use_cpu"] else contextlib.nullcontext():
            args = build(kind, hardware.adapted(values, force_deepspeed))
        return TrainingCommand(args, build(ModelConfig, values), build(DataArguments, values), values)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None


def read_command(
    command: str, argv: list[str], flags: list[str], config: Mapping[str, object], kind: type[Args]
) -> TrainingCommand[Args]:
    """`flags` and `config` are what `argv` holds."""
    values = read_values(TrainingParser(command, kind), flags, config)
    launch(command, argv, values)
    return command_of(kind, values, force_deepspeed="--deepspeed" in flags)
