"""Which weights the reference is made of: naming them by content, and carrying them through a checkpoint."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from accelerate.utils import is_peft_model
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from . import ranks
from .errors import InputError
from .files import replacing
from .forward import is_dropout
from .internals.weights import whole

ADAPTER = "ref"  # TRL's name for its frozen copy of an adapter that did not start as a no-op
NO_EFFECT = {"transformers_version", "architectures", "dtype", "use_cache", "output_router_logits"}


def own_tensors(model: Any, is_policy: bool) -> dict[str, Tensor]:
    """What a resumed run must be given back: a separate model's parameters, or else the frozen adapter's."""
    return {name: p for name, p in model.named_parameters() if not is_policy or ADAPTER in name.split(".")}


def fingerprint(model: Any) -> str:
    """A hash of the reference's parameters. Checkpoints store it, so it must stay as it is. Every rank calls it."""
    trained = set(model.peft_config) - {ADAPTER} if is_peft_model(model) else set()
    # bitsandbytes casts a layer's bias on its first call, which must not change the hash.
    used_as = {id(layer.bias): layer.compute_dtype for layer in model.modules() if hasattr(layer, "quant_storage")}
    digests = []
    for name, tensor in model.named_parameters():
        if not trained & set(name.split(".")):
            # The same base model has the same names under any adapter.
            name = name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".original_module", "")
            scales = getattr(getattr(tensor, "quant_state", None), "absmax", None)
            with whole([tensor]):
                value = tensor.data.to(used_as.get(id(tensor)) or tensor.dtype)
                digests.append((name, digest(value), None if scales is None else digest(scales)))
    return xxhash.xxh3_128_hexdigest(json.dumps(sorted(digests)).encode())


def digest(tensor: Tensor) -> str:
    raw = tensor.data.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)} {xxhash.xxh3_128_hexdigest(raw)}"  # type: ignore[arg-type]


def cache_identity(model: Any, parameters: str, precision: str) -> str:
    """A hash of all that determines the reference's output, given the `fingerprint` of its `parameters`."""
    config = {
        name: value
        for name, value in model.config.to_dict().items()
        if not (name in NO_EFFECT or name.startswith("_") or name.endswith("_token_id") or is_dropout(name, value))
    }
    if is_peft_model(model) and (frozen := model.peft_config.get(ADAPTER)):
        config[ADAPTER] = [getattr(frozen, name, None) for name in ("lora_alpha", "use_rslora", "alpha_pattern")]
    buffers = sorted(set(map(digest, model.buffers())))
    parts = [parameters, config, buffers, precision, transformers.__version__]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def save(tensors: dict[str, Tensor], path: Path, writes: bool) -> None:
    """Save whole tensors, so that the file does not depend on the number of ranks. Every rank must call it."""
    copies = {}
    for name, tensor in tensors.items():
        with whole([tensor]):
            if writes:
                copies[name] = tensor.data.to("cpu", copy=tensor.device.type != "cpu" or ranks.world_size() > 1)
    if writes:
        with replacing(path) as scratch:
            save_file({name: tensor.contiguous() for name, tensor in copies.items()}, scratch)


def load(tensors: dict[str, Tensor], path: Path) -> None:
    with safe_open(path, framework="pt") as file:
        if set(file.keys()) != set(tensors):
            raise InputError(f"The reference in {path.parent} is another kind of model. Pass the run's own model.")
        for name, tensor in tensors.items():
            with whole([tensor], write=True):
                tensor.data.copy_(file.get_tensor(name))
