"""Which weights the reference is made of, and carrying them through a checkpoint."""

from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import InputError
from ..internals.shards import named_weights, overwrite, whole_value
from ..system import ranks
from ..system.files import replacing

ADAPTER = "ref"  # TRL's name for its frozen copy of an adapter that did not start as a no-op


def own_tensors(model: nn.Module, is_policy: bool) -> dict[str, Tensor]:
    """What a resumed run must be given back: a separate model's parameters, or else the frozen adapter's."""
    return {name: p for name, p in named_weights(model).items() if not is_policy or ADAPTER in name.split(".")}


def save(tensors: dict[str, Tensor], path: Path, writes: bool) -> None:
    """Save whole tensors, so that the file does not depend on the number of ranks. Every rank must call it."""
    copies = {}
    for name, tensor in tensors.items():
        with whole_value(tensor) as value:
            if writes:
                copies[name] = value.to("cpu", copy=value.device.type != "cpu" or ranks.world_size() > 1)
    if writes:
        with replacing(path) as scratch:
            save_file({name: tensor.contiguous() for name, tensor in copies.items()}, scratch)


def load(tensors: dict[str, Tensor], path: Path) -> None:
    with safe_open(path, framework="pt") as file:
        if set(file.keys()) != set(tensors):
            raise InputError(f"The reference in {path.parent} is another kind of model. Pass the run's own model.")
        for name, tensor in tensors.items():
            overwrite(tensor, file.get_tensor(name))
