"""Sharding a model with FSDP2 before the Trainer does, and running it without FSDP's collectives.

FSDP2 leaves some weights gathered after a forward pass, and has no public way to suspend its hooks.
"""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterator
from typing import cast

import torch
import transformers.trainer
from accelerate import Accelerator
from accelerate.utils import fsdp2_apply_ac, fsdp2_prepare_model, parse_flag_from_env, patch_environment
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainingArguments

from . import overridden


def fsdp_units(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def is_requested(args: TrainingArguments) -> bool:
    """By the arguments, or by the config of `accelerate launch`."""
    return bool(args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")


@contextlib.contextmanager
def loading_on_first_rank() -> Iterator[None]:
    """Have `cpu_ram_efficient_loading`, if it is on, leave the weights to the one rank that hands them out.

    transformers waits for a variable that the Trainer sets only later. It also reads them on each node's first rank,
    which under `srun --gpus-per-task` is every rank.
    """
    with patch_environment(ACCELERATE_USE_FSDP="true", LOCAL_RANK=os.environ.get("RANK", "0")):
        yield


def shard(model: nn.Module, accelerator: Accelerator, optimizer: torch.optim.Optimizer | None) -> None:
    """What `accelerator.prepare` does to a model and its optimizer, in place. It then leaves the model as it is."""
    if fsdp_units(model):
        return
    names = {id(weight): name for name, weight in model.named_parameters()}
    groups = [
        (group, [names[id(x)] for x in group["params"]]) for group in (optimizer.param_groups if optimizer else ())
    ]
    plugin = accelerator.state.fsdp_plugin
    plugin.set_auto_wrap_policy(model)
    if plugin.activation_checkpointing:
        fsdp2_apply_ac(accelerator, model)
        plugin.activation_checkpointing = False  # older releases of accelerate would wrap each layer again
    # Hidden from accelerate, the output layer stays in the root's unit. See `has_unreduced_head`.
    with overridden(model, get_output_embeddings=lambda: None) if _own_head(model) else contextlib.nullcontext():
        fsdp2_prepare_model(accelerator, model)
    shards = {unwrapped_name(name): weight for name, weight in model.named_parameters()}
    for group, own in groups:
        group["params"] = [shards[name] for name in own]


def has_unreduced_head(model: nn.Module) -> bool:
    """TRL reads the output layer's weight and never calls it. As a unit alone, it gets one rank's gradient."""
    head = _own_head(model)
    units = [unit for unit in fsdp_units(head) if len(unit._get_fsdp_state()._modules) == 1] if head else []
    return any(weight.requires_grad for unit in units for weight in cast(nn.Module, unit).parameters())


def _own_head(model: nn.Module) -> nn.Module | None:
    """The output layer, unless it shares the embeddings' weight."""
    head, embeddings = (getattr(model, f"get_{side}_embeddings")() for side in ("output", "input"))
    return None if head is None or getattr(head, "weight", None) is getattr(embeddings, "weight", None) else head


def complete_state(optimizer: torch.optim.Optimizer) -> None:
    """Give weights that have had no gradient, as a vision tower's on text, a new state. Loading fails without one."""
    used, state = next(((weight, state) for weight, state in optimizer.state.items() if state), (torch.empty(0), {}))
    # Moments and a count of steps start at zero. The states of other optimizers may not, and are left alone.
    if state and all(torch.is_tensor(x) and x.shape in (used.shape, ()) for x in state.values()):
        for weight in (x for group in optimizer.param_groups for x in group["params"] if not optimizer.state.get(x)):
            optimizer.state[weight] = {name: torch.zeros_like(weight if x.dim() else x) for name, x in state.items()}


@contextlib.contextmanager
def loading_optimizer(optimizer: torch.optim.Optimizer, scheduler: LRScheduler) -> Iterator[None]:
    """torch cannot load the state of an optimizer that has none, as plain SGD. All that it needs back is its rate."""
    groups = optimizer.param_groups
    if not all(group.get("momentum") == 0 and "nesterov" in group for group in groups):
        yield
        return
    with overridden(transformers.trainer, load_fsdp_optimizer=lambda *_, **__: None):
        yield
    for group, rate in zip(groups, scheduler.get_last_lr(), strict=True):
        group["lr"] = rate


def reshard(model: nn.Module) -> None:
    """Have `model.parameters()` be the shards again, and not the copies that the last forward pass gathered."""
    for unit in fsdp_units(model):
        unit.reshard()


def own_class(module: nn.Module) -> type:
    """FSDP2 gives each module that it shards a subclass of torch's."""
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule) and kind is not object)


def checkpoint_wrappers(model: nn.Module) -> list[nn.Module]:
    """What `fsdp_config["activation_checkpointing"]` puts round each layer."""
    return [module for module in model.modules() if isinstance(module, CheckpointWrapper)]


def unwrapped_name(name: str) -> str:
    return name.replace("._checkpoint_wrapped_module", "")


def whole(tensor: DTensor) -> Tensor:
    """Every rank must call this. The shards may have been offloaded."""
    return cast(DTensor, tensor.detach().to(tensor.device_mesh.device_type)).full_tensor()


def compute_dtype(model: nn.Module) -> torch.dtype | None:
    """What mixed precision casts the gathered weights to."""
    return next((unit._get_fsdp_state()._mp_policy.param_dtype for unit in fsdp_units(model)), None)


@contextlib.contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Give each rank the whole model, as a plain one that it can call by itself. FSDP's own state is not touched."""
    reshard(model)
    dtype = compute_dtype(model)
    gathered: dict[int, nn.Parameter] = {}

    def gather(parameter: nn.Parameter | None) -> nn.Parameter | None:
        if not isinstance(parameter, DTensor):
            return parameter
        if id(parameter) not in gathered:  # tied weights stay tied
            shards = parameter.detach().to(dtype) if dtype and parameter.is_floating_point() else parameter
            gathered[id(parameter)] = nn.Parameter(whole(cast(DTensor, shards)), requires_grad=False)
        return gathered[id(parameter)]

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            state = vars(module)
            changed: dict[str, object] = {"_parameters": {name: gather(x) for name, x in module._parameters.items()}}
            for table in ("_forward_pre_hooks", "_forward_hooks"):
                changed[table] = OrderedDict((key, hook) for key, hook in state[table].items() if not _is_fsdps(hook))
            stack.callback(state.update, {name: state[name] for name in changed})
            state.update(changed)
        try:
            yield
        finally:
            gathered.clear()


def _is_fsdps(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")
