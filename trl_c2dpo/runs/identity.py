"""What makes two runs the same run: the content of their model and data, and the settings that change the result."""

import itertools
import json
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset, IterableDataset
from peft import PeftConfig, PeftModel, load_peft_weights
from torch import nn
from transformers import TrainingArguments

from ..errors import InputError
from ..internals.shards import has_plain_weights, named_weights, whole_value
from ..system import ranks
from ..system.fingerprint import config_settings, hash_of, weights_fingerprint
from ..system.models import Model, adapters_are_new
from . import checkpoints
from .resolved_config import read_format_1_config

Identity = dict[str, object]  # each key is worded for the error that names it

# A resumed run may change its length, logging, saving, and how it splits a step's rows. A test holds the other list.
FIXED_SETTINGS = """
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args optim_target_modules weight_decay
    adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed data_seed train_sampling_strategy dataloader_drop_last bf16
    fp16 neftune_noise_alpha label_smoothing_factor average_tokens_across_devices router_aux_loss_coef disable_dropout
    max_length truncation_mode loss_type

    beta c2_lambda c2_constraint c2_norm loss_weights label_smoothing dpop_lambda discopop_tau ld_alpha use_weighting
    f_divergence_type f_alpha_divergence_coef sync_ref_model ref_model_mixup_alpha ref_model_sync_steps

    packing packing_strategy shuffle_dataset completion_only_loss assistant_only_loss center_rewards_coefficient
""".split()  # noqa: SIM905
ADAPTER_SETTINGS_WITHOUT_EFFECT = frozenset(
    "auto_mapping base_model_name_or_path inference_mode init_lora_weights peft_version revision".split()  # noqa: SIM905
)
METHOD, STEP_SIZE, DATA = "the method", "pairs per optimizer step", "the training data"
STARTS, MODEL_NAME, MODEL_CONFIG = "the starting model", "model_name_or_path", "the model's config"
ADAPTER, FILTER = "the adapter", "the filter"
RECORDS = (MODEL_CONFIG, ADAPTER, FILTER)  # their keys are a library's or ours, where a user's dictionary counts whole
STREAM_ROWS = 64

# Training changes a model in place. This remembers which run each one belongs to, so that it can resume that run.
_starts_of: weakref.WeakKeyDictionary[nn.Module, list[str]] = weakref.WeakKeyDictionary()


def settings_identity(args: TrainingArguments) -> Identity:
    """The part that is known before a model loads."""
    settings = {name: getattr(args, name) for name in FIXED_SETTINGS if hasattr(args, name)}
    step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    return _as_json({METHOD: _method(settings), **settings, STEP_SIZE: step})


def model_identity(model: Model, reference: str | None = None) -> Identity:
    """`reference` is the fingerprint of a separate reference model. Every rank must call this."""
    adapters_off: set[str] = set()
    if isinstance(model, PeftModel):
        # A new adapter is random, but does not change the model yet. Inactive ones, such as TRL's copy, never do.
        adapters_off = set(model.peft_config).difference(() if adapters_are_new(model) else model.active_adapters)
    weights = weights_fingerprint(model, adapters_off) if has_plain_weights(model) else model.config.name_or_path
    trained = sorted(name for name, parameter in named_weights(model).items() if parameter.requires_grad)
    adapters = getattr(model, "peft_config", {}).values()  # transformers' `add_adapter` sets it too
    adapter = model.active_peft_config if isinstance(model, PeftModel) else next(iter(adapters), None)
    return _as_json(
        {
            STARTS: [ranks.gather(hash_of([weights, reference]))[0]],  # under FSDP1, only rank 0 may have loaded them
            MODEL_NAME: model.config.name_or_path,
            MODEL_CONFIG: config_settings(model.config),
            ADAPTER: adapter and _adapter_settings(adapter),
            "the set of trained weights": hash_of(trained),
        }
    )


def data_identity(dataset: Dataset | IterableDataset, columns: Sequence[str]) -> Identity:
    """A hash of the numbers in `columns`, in order. Of images only the text is known, and of a stream nothing."""
    if not isinstance(dataset, Dataset):
        return {DATA: None}
    digest = xxhash.xxh3_64()
    for table in _tables(dataset, [name for name in columns if name in dataset.column_names]):
        for column in table.columns:
            values = column.combine_chunks()
            while isinstance(values, pa.ListArray | pa.LargeListArray):
                digest.update(values.value_lengths().to_numpy(zero_copy_only=False).astype(np.float64))
                values = values.flatten()
            if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
                digest.update(values.to_numpy(zero_copy_only=False).astype(np.float64))
    identity: Identity = {DATA: f"{dataset.num_rows} rows, hash {digest.hexdigest()}"}
    if {"image", "images"} & set(dataset.column_names):
        texts = sorted({"prompt", "chosen", "rejected", "completion", "messages"} & set(dataset.column_names))
        identity["the text of the data"] = hash_of([hash_of(table.to_pylist()) for table in _tables(dataset, texts)])
    return identity


def stream_identity(stream: IterableDataset, columns: Sequence[str]) -> Identity:
    """A hash of its first rows. It suits only a stream that starts with the same rows at each launch."""
    rows = [[row.get(name) for name in columns] for row in itertools.islice(stream, STREAM_ROWS)]
    return {"the start of the training data": hash_of(rows)}


def recorded_identity(checkpoint: Path) -> Identity | None:
    """What a checkpoint says of its run. None if stock TRL wrote it."""
    if record := checkpoints.read_record(checkpoint):
        identity = record.get("run")
    elif (config := read_format_1_config(checkpoint.parent)) and _method(config) != "DPO":
        per_rank = int(str(config["per_device_train_batch_size"])) * int(str(config["gradient_accumulation_steps"]))
        identity = {METHOD: _method(config), STEP_SIZE: per_rank * len(list(checkpoint.glob("rng_state*.pth")))}
    else:
        return None
    if identity and ADAPTER not in identity:  # format 1
        configs = [*checkpoint.glob("adapter_config.json"), *checkpoint.glob("*/adapter_config.json")]
        adapter = _adapter_settings(PeftConfig.from_pretrained(str(configs[0].parent))) if configs else None
        identity = _as_json({METHOD: "DPO", **identity, ADAPTER: adapter})
    return identity


def differences(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """What tells two runs apart. Only keys that both have count, since a release or a library may add some."""
    found = []
    # A name counts only where the content was not recorded.
    names = {MODEL_NAME, "reward_name" if before.get("reward_fingerprint") else None}
    for name in (name for name in before if name in now and name not in names):
        old, new = before[name], now[name]
        if name == STARTS and isinstance(old, list) and isinstance(new, list):
            if set(old).isdisjoint(new):
                first, second = before[MODEL_NAME], now[MODEL_NAME]
                renamed = f" ({MODEL_NAME} was {first} and is now {second})" if first != second else ""
                found.append(f"the starting model has other weights, or another reference{renamed}")
        elif isinstance(old, dict) and isinstance(new, dict) and (name in RECORDS or name.endswith("_config")):
            if inner := differences(old, new):
                found.append(f"{name} was another ({', '.join(inner)})")
        elif old != new:
            found.append(f"{name} was {old!s:.200} and is now {new!s:.200}")
    return found


def require_same(checkpoint: Path, before: Mapping[str, object], now: Mapping[str, object]) -> None:
    if found := differences(before, _as_json(now)):
        raise InputError(
            f"{checkpoint} is from another run: {'; '.join(found)}. Put that back to resume it, or start a new run in "
            "another `output_dir`."
        )


def require_same_tokens(checkpoint: Path, now: Mapping[str, object], changes: Sequence[str]) -> None:
    """Refuse a checkpoint of format 1 whose data gives other tokens. `changes` says how that is now read."""
    before = ranks.on_main(lambda: recorded_identity(checkpoint))
    if not before or STARTS in before:
        return
    if before[DATA] != now[DATA] if before.get(DATA) and now[DATA] else changes:
        why = f"now, {'; '.join(changes)}" if changes else "either it has changed, or it holds such conversations"
        raise InputError(
            f"{checkpoint} cannot be resumed, because {DATA} no longer gives the tokens that it was trained on. "
            f"Release 0.1.0 wrote it, and misread some chat, tool and reasoning data: {why}. The checkpoint still "
            "loads as a model. Finish the run with that release and its data, or start one in another `output_dir`."
        )


def continued(identity: Identity, model: Model, checkpoint: Path | None) -> Identity:
    """The identity of the run that `model` begins, or resumes from `checkpoint`. Raises if that is another run's."""
    identity = _as_json(identity)
    starts = _starts(identity)
    if checkpoint and (before := ranks.on_main(lambda: recorded_identity(checkpoint))):
        is_own = comes_from(model, checkpoint)
        require_same(checkpoint, before, {**identity, STARTS: _starts(before) if is_own else starts})
        starts = sorted({*starts, *_starts(before)})
    _starts_of[model] = starts
    return {**identity, STARTS: starts}


def comes_from(model: Model, checkpoint: Path) -> bool:
    """Whether `model` is a later state of the checkpoint's own run, and not a start. Every rank must call this."""
    before = ranks.on_main(lambda: recorded_identity(checkpoint)) or {}
    if set(_starts_of.get(model, ())) & set(_starts(before)):
        return True
    places = [checkpoint, checkpoint.parent, *checkpoints.find_all(checkpoint.parent)]
    return any(is_loaded_from(model, place) for place in places)


def is_loaded_from(model: Model, folder: Path) -> bool:
    """Whether `folder` holds the model or, if it has one, its adapter. Every rank must call this."""
    if not isinstance(model, PeftModel):
        return bool(name := model.config.name_or_path) and Path(str(name)).resolve() == folder.resolve()
    if not (folder / "adapter_config.json").exists():
        return False
    saved = load_peft_weights(str(folder), "cpu")
    same = []
    for name, parameter in named_weights(model).items():
        if (key := name.replace(".default", "")) != name and key in saved:
            with whole_value(parameter) as value:
                same.append(value.cpu().equal(saved[key].to(parameter.dtype)))
    return bool(same) and all(same)


def _starts(identity: Mapping[str, object]) -> list[str]:
    """The fingerprints of the models that a run was begun or resumed with."""
    starts = identity.get(STARTS)
    return starts if isinstance(starts, list) else []


def _method(settings: Mapping[str, object]) -> str:
    return "DPO" if "beta" in settings else "SFT" if "packing" in settings else "reward modelling"


def _adapter_settings(config: PeftConfig) -> Identity:
    settings = {name: value for name, value in config.to_dict().items() if name not in ADAPTER_SETTINGS_WITHOUT_EFFECT}
    # Lists of module names have no order, and PEFT turns some into sets.
    return {name: sorted(x, key=str) if isinstance(x, set | list) else x for name, x in settings.items()}


def _as_json(identity: Mapping[str, object]) -> Identity:
    return json.loads(json.dumps(identity, default=str))


def _tables(dataset: Dataset, columns: list[str]) -> Iterator[pa.Table]:
    return dataset.select_columns(columns).with_format("arrow").iter(1024) if columns else iter(())
