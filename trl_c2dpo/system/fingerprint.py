"""Naming a model by its content. Run identities and every cache take their keys from here.

Under ZeRO-3 and FSDP2, every rank must make the same calls.
"""

import functools
import inspect
import json
import sys
from collections.abc import Collection, Iterator, Mapping
from importlib.metadata import version

import torch
import xxhash
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from ..internals.forward import attention_name, forward_hooks
from ..internals.fsdp import own_class
from ..internals.shards import named_weights, whole_value
from .models import Model, is_dropout

# Code from these is named by its version. What any other code does to a model's output cannot be known.
LIBRARIES = frozenset(
    "accelerate bitsandbytes causal_conv1d deepspeed fla flash_attn huggingface_hub kernels liger_kernel mamba_ssm "  # noqa: SIM905
    "peft torch transformers trl trl_c2dpo typing_extensions".split()
)
CONFIG_WITHOUT_EFFECT = frozenset(
    "architectures bos_token_id dtype eos_token_id output_router_logits pad_token_id transformers_version "  # noqa: SIM905
    "use_cache".split()
)
# Attributes of a module that loading, wrapping or a forward pass sets, and that leave its output as it is.
ATTRIBUTES_WITHOUT_EFFECT = frozenset(
    "compute_type_is_set generate generation_config gradient_checkpointing hf_device_map model_tags name_or_path "  # noqa: SIM905
    "peft_config support_avx512bf16_for_cpu training".split()
)


class UnknownCode(Exception):
    pass


def weights_fingerprint(model: nn.Module, adapters_off: Collection[str] = ()) -> str:
    """A hash of the parameters, without those of `adapters_off`. Checkpoints store it, so it must stay as it is."""
    # bitsandbytes casts a layer's bias on its first call, which must not change the hash.
    quantized = (layer for layer in model.modules() if hasattr(layer, "quant_storage"))
    used_as = {id(layer.bias): vars(layer)["compute_dtype"] for layer in quantized}
    digests = []
    for name, tensor in named_weights(model).items():
        if set(adapters_off).isdisjoint(name.split(".")):
            # The same base model has the same names under any adapter.
            name = name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".original_module", "")
            scales = getattr(getattr(tensor, "quant_state", None), "absmax", None)
            with whole_value(tensor) as whole:
                value = whole.to(used_as.get(id(tensor)) or tensor.dtype)
                digests.append((name, tensor_digest(value), None if scales is None else tensor_digest(scales)))
    return hash_of(sorted(digests))


def output_fingerprint(model: Model, weights: str, adapters_off: Collection[str] = ()) -> str | None:
    """A hash of all that determines the output of `model` in eval mode, given its `weights_fingerprint`.

    None if the model runs code from outside the known libraries, such as a hook, a patch or remote code.
    """
    adapters_on = set(getattr(model, "peft_config", ())) - set(adapters_off)
    base = model.get_base_model() if isinstance(model, PeftModel) and not adapters_on else model
    first_use: dict[int, str] = {}  # shows which weights are tied, and which layers are repeated
    try:
        modules = dict(_modules(base, "", see_adapters=bool(adapters_on)))
        code = sorted(map(_describe_class, set(map(own_class, modules.values()))))
        layout = {
            name: [_describe_module(module), [first_use.setdefault(id(p), name) for p in module.parameters(False)]]
            for name, module in modules.items()
        }
        # Several modules usually hold the same config.
        configs = {
            id(x): x for module in modules.values() if isinstance(x := vars(module).get("config"), PreTrainedConfig)
        }
        settings = [[config_settings(config), _describe_attention(config)] for config in configs.values()]
    except UnknownCode:
        return None
    return hash_of([weights, code, layout, settings, [version(name) for name in ("transformers", "peft", "trl")]])


def config_settings(config: PreTrainedConfig) -> dict[str, object]:
    """The entries of a model's config that can change its output in eval mode."""

    def kept(entries: Mapping[str, object]) -> dict[str, object]:
        return {
            name: kept(value) if name in config.sub_configs and isinstance(value, dict) else value
            for name, value in entries.items()
            if not (name in CONFIG_WITHOUT_EFFECT or name.startswith("_") or is_dropout(name, value))
        }

    return kept(config.to_dict())


def hash_of(value: object) -> str:
    """A hash of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def tensor_digest(tensor: Tensor) -> str:
    raw = tensor.data.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {tuple(tensor.shape)} {xxhash.xxh3_128_hexdigest(raw.data)}"


def _modules(module: nn.Module, name: str, see_adapters: bool) -> Iterator[tuple[str, nn.Module]]:
    """Each module at each place where it runs. An adapter that is switched off stands for the layer that it wraps."""
    _require_known(*forward_hooks(module))
    if not see_adapters and isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        wrapped = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module.original_module
        yield from _modules(wrapped, name, see_adapters)
        return
    yield name, module
    children = enumerate(module) if isinstance(module, nn.ModuleList) else module.named_children()
    for child_name, child in children:
        yield from _modules(child, f"{name}.{child_name}", see_adapters)


def _describe_class(kind: type) -> list[str]:
    """Its name and its code: its `forward`, and the functions beside it in a model's file."""
    functions = [kind, inspect.getattr_static(kind, "forward")]
    if kind.__module__.startswith("transformers.models."):
        functions += filter(inspect.isfunction, vars(sys.modules[kind.__module__]).values())
    _require_known(*functions)
    return [kind.__qualname__, *map(_home, functions)]


def _describe_module(module: nn.Module) -> list[object]:
    _require_known(*filter(callable, vars(module).values()))
    attributes = {
        name: _describe(value)
        for name, value in vars(module).items()
        if not (name in ATTRIBUTES_WITHOUT_EFFECT or name.startswith(("_", "ds_")) or name in ("config", "forward"))
        and not (is_dropout(name, value) or isinstance(module, nn.Dropout))
    }
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        attributes["adapters"] = [module.disable_adapters, module.active_adapters]
    buffers = {name: tensor_digest(buffer) for name, buffer in module.named_buffers(recurse=False)}
    return [own_class(module).__qualname__, attributes, buffers]


def _describe(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_describe, value))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, Tensor):
        return tensor_digest(value)
    if isinstance(value, bool | int | float | str | torch.dtype | None):
        return value
    _require_known(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _describe_attention(config: PreTrainedConfig) -> str | None:
    """The implementations differ in more than rounding: SDPA ignores a soft cap, for one."""
    name = attention_name(config)
    _require_known(AttentionInterface().get(name))
    return name


def _require_known(*things: object) -> None:
    for thing in things:
        package = _home(thing).partition(".")[0]
        if package not in LIBRARIES and package not in sys.stdlib_module_names:
            raise UnknownCode


def _home(thing: object) -> str:
    """The module in which a function, a class or an object's class was written, whatever `functools.wraps` says."""
    while isinstance(thing, functools.partial) or inspect.ismethod(thing):
        thing = thing.func if isinstance(thing, functools.partial) else thing.__func__
    if inspect.isfunction(thing):
        return thing.__globals__.get("__name__", "")
    return (thing if isinstance(thing, type) else type(thing)).__module__
