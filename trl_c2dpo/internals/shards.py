"""Reading, writing and copying weights, whether they are whole or sharded by ZeRO-3 or FSDP2.

Where they are sharded, every rank must make the same calls.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import TypeVar, cast

import torch
from peft import PeftModel, get_peft_model
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from . import fsdp
from .zero3 import gather_zero3_params, is_zero3

M = TypeVar("M", bound=PreTrainedModel | PeftModel)


def is_sharded(model: nn.Module) -> bool:
    """Whether each call of the model needs all the ranks."""
    return any(map(is_zero3, model.parameters())) or bool(fsdp.fsdp_units(model))


def has_plain_weights(model: nn.Module) -> bool:
    """False if offloading, or tensor or expert parallelism, keeps any of them from being read."""
    meshes = {tensor.device_mesh for tensor in model.parameters() if isinstance(tensor, DTensor)}
    is_split = any({"tp", "ep"} & set(mesh.mesh_dim_names or ()) for mesh in meshes)
    is_fsdps = not meshes or bool(fsdp.fsdp_units(model))
    return is_fsdps and not is_split and not any(parameter.is_meta for parameter in model.parameters())


def named_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that hold the model's values, under the names that they have without FSDP."""
    fsdp.reshard(model)
    return {fsdp.unwrapped_name(name): parameter for name, parameter in model.named_parameters()}


def local_shard(tensor: Tensor) -> Tensor:
    """What this rank holds of a parameter."""
    return getattr(tensor, "ds_tensor", tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.data)  # type: ignore[attr-defined]


@contextlib.contextmanager
def whole_value(tensor: Tensor) -> Iterator[Tensor]:
    """It is valid inside the block only."""
    with gather_zero3_params([tensor]):
        yield fsdp.whole(tensor) if isinstance(tensor, DTensor) else tensor.data


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Every rank passes the whole `value`."""
    if isinstance(tensor, DTensor):
        value = distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)
        local_shard(tensor).copy_(value.to_local())
        return
    with gather_zero3_params([tensor], write=True):
        tensor.data.copy_(value)


def gathered_bytes(model: nn.Module) -> int:
    """The size of the whole model, in the precision that it runs in."""
    dtype = fsdp.compute_dtype(model)
    return sum(
        getattr(x, "ds_numel", x.numel()) * (dtype if dtype and x.is_floating_point() else x.dtype).itemsize
        for x in model.parameters()
    )


def duplicate(model: M) -> M:
    """A copy of `model` as it is in memory, without what an earlier trainer has wrapped round its forward."""
    twin = _duplicate_sharded(model) if is_sharded(model) else copy.deepcopy(model)
    for module in (twin, twin.get_base_model()) if isinstance(twin, PeftModel) else (twin,):
        if not hasattr(module, "_hf_hook"):
            for name in ("forward", "_original_forward"):
                vars(module).pop(name, None)
    return twin


def _duplicate_sharded(model: M) -> M:
    base = cast(PreTrainedModel, model.get_base_model() if isinstance(model, PeftModel) else model)
    kind = cast(type[PreTrainedModel], fsdp.own_class(base))
    with torch.random.fork_rng():
        twin = kind._from_config(copy.deepcopy(base.config), dtype=base.dtype)
        for name, config in model.peft_config.items() if isinstance(model, PeftModel) else ():
            if isinstance(twin, PeftModel):
                twin.add_adapter(name, config)
            else:
                twin = get_peft_model(twin, config, name)
    targets, sources = ([*named_weights(one).values(), *one.buffers()] for one in (twin, model))
    for target, source in zip(targets, sources, strict=True):
        with whole_value(source) as value:
            overwrite(target, value)
    return twin
