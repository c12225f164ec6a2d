"""Refusing, before it starts, a run whose checkpoints will not fit on the disk."""

import math
import os
import shutil
from pathlib import Path

from peft import PeftModel
from transformers import TrainingArguments

from ..errors import InputError
from ..internals import fsdp
from ..system.models import Model
from . import checkpoints

# How many tensors of a weight's size an optimizer keeps, by a word in its name. Adam and the others keep two.
OPTIMIZER_STATES = {
    "sgd": 0,
    "adafactor": 0,
    "lomo": 0,
    "galore": 0,
    "apollo": 0,
    "rmsprop": 1,
    "adagrad": 1,
    "lion": 1,
}


def require_room(args: TrainingArguments, model: Model, rows: int | None, saves_reference: bool) -> None:
    """`model` may be on the meta device. `rows` is the size of the training set, if that is known."""
    output_dir = Path(str(args.output_dir)).resolve()
    weights, optimizer = checkpoint_bytes(args, model)
    reference = weights if saves_reference and not args.save_only_model else 0
    # Checkpoints share one copy of a fixed reference.
    each, shared = (reference, 0) if getattr(args, "sync_ref_model", False) else (0, reference)
    is_sharded_state = "SHARDED" in f"{args.fsdp_config} {os.environ.get('FSDP_STATE_DICT_TYPE')}"
    if fsdp.is_requested(args) and not args.save_only_model and not is_sharded_state:
        each += weights  # once in FSDP's own file, and once as a model
    each += weights + (0 if args.save_only_model else optimizer)
    saves = count_saves(args, rows)
    limit = args.save_total_limit if args.save_total_limit and args.save_total_limit > 0 else saves
    if saves > limit:  # an old one is deleted only once the new one is whole
        count = min(max(limit, 2 if args.load_best_model_at_end else 1) + 1, saves)
        needed = count * each + shared
    else:
        count, needed = saves, saves * each + bool(saves) * shared + weights
    free = shutil.disk_usage(next(folder for folder in (output_dir, *output_dir.parents) if folder.exists())).free
    if needed > free + (stored := _stored_bytes(output_dir)):
        raise InputError(
            f"This run needs about {_size(needed)} on the disk of {args.output_dir}, which has {_size(free + stored)} "
            f"for it. The model takes {_size(weights)}, and up to {count} checkpoints of {_size(each)} exist at once. "
            "Free some space, choose another `output_dir`, or save less with `save_total_limit` or `save_strategy`."
        )


def optimizer_states(args: TrainingArguments) -> int:
    return next((count for word, count in OPTIMIZER_STATES.items() if word in str(args.optim).lower()), 2)


def optimizer_memory(model: Model, args: TrainingArguments) -> float:
    """What the optimizer's states will take on each device. They are allocated at the first step."""
    plugin = args.deepspeed_plugin
    if plugin and plugin.get_value("zero_optimization.offload_optimizer.device", "none") != "none":
        return 0
    if fsdp.is_requested(args) and any(parameter.device.type != args.device.type for parameter in model.parameters()):
        return 0  # offloaded
    count = sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters() if p.requires_grad)
    shards = args.world_size if fsdp.is_requested(args) or (plugin and plugin.zero_stage) else 1
    return count * optimizer_states(args) * (1 if "bit" in str(args.optim).lower() else 4) / shards


def checkpoint_bytes(args: TrainingArguments, model: Model) -> tuple[int, int]:
    """Those of the saved weights, and those of the optimizer's state."""
    optimizer_name, states = str(args.optim).lower(), optimizer_states(args)
    uses_deepspeed, weights, optimizer = args.deepspeed_plugin is not None, 0, 0
    for parameter in model.parameters():
        count = getattr(parameter, "ds_numel", parameter.numel())
        size = 2 if uses_deepspeed and (args.bf16 or args.fp16) else parameter.element_size()
        if fsdp.is_requested(args) and parameter.requires_grad and (args.bf16 or args.fp16):
            size = 4  # its master weights
        if parameter.requires_grad or not isinstance(model, PeftModel):
            weights += count * size
        if parameter.requires_grad:
            state_size = 1 if "bit" in optimizer_name else 4 if uses_deepspeed else size
            optimizer += count * (states * state_size + 4 * uses_deepspeed)  # DeepSpeed saves its master weights
    return weights, optimizer


def count_saves(args: TrainingArguments, rows: int | None) -> int:
    """How many checkpoints the run writes. Where that cannot be known, the least that it can."""
    if args.save_strategy == "no":
        return 0
    step_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    per_epoch = math.ceil(rows / step_size) if rows else None
    steps = args.max_steps if args.max_steps > 0 else math.ceil((per_epoch or 1) * args.num_train_epochs)
    if args.save_strategy == "steps":
        return math.ceil(
            steps / (args.save_steps if args.save_steps >= 1 else math.ceil(steps * args.save_steps) or 1)
        )
    return math.ceil(steps / per_epoch) if args.save_strategy == "epoch" and per_epoch else 1


def _stored_bytes(output_dir: Path) -> int:
    """What a resumed run's checkpoints already take. A file that they share counts once."""
    files = (path.stat() for folder in checkpoints.find_all(output_dir) for path in folder.rglob("*"))
    return sum({file.st_ino: file.st_size for file in files}.values())


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:.1f} MB"
