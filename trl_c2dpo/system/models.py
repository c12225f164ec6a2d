"""What can be asked of any loaded model, and running one for inference."""

import contextlib
import os
from collections.abc import Iterator
from typing import cast

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import is_initialized
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from ..internals.fsdp import unwrapped_name
from ..internals.shards import whole_value

Model = PreTrainedModel | PeftModel
ProcessingClass = PreTrainedTokenizerBase | ProcessorMixin


def text_tokenizer(processing_class: ProcessingClass) -> PreTrainedTokenizerBase:
    return processing_class.tokenizer if isinstance(processing_class, ProcessorMixin) else processing_class


def device() -> torch.device:
    """This rank's accelerator, or the CPU."""
    if is_initialized():
        return cast(torch.device, PartialState().device)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)))


def is_movable(model: Model) -> bool:
    """Quantized models, and those spread over several devices, stay where they were loaded."""
    return not getattr(model, "is_quantized", False) and len(set(getattr(model, "hf_device_map", {}).values())) < 2


def position_limit(config: PreTrainedConfig) -> int:
    """The most tokens that the model reads at once."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    return limit if limit > 0 else 2**31


def tokens_per_forward(model: Model) -> int:
    """Enough to keep the device busy. More would only cost memory, and on a CPU fall out of its caches."""
    return 1024 if model.device.type == "cpu" else 16384


@contextlib.contextmanager
def inference(model: Model) -> Iterator[None]:
    """Run `model` without dropout or gradients, then put each of its modules back in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    kind = model.device.type
    model.eval()
    try:
        with (
            torch.no_grad(),
            # Not cuDNN, which builds a plan for each new shape: here, at every step.
            sdpa_kernel(
                [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]
            ),
            # Changes no precision. While it is open, a mixed-precision forward casts each weight once, not per call.
            torch.autocast(kind, torch.get_autocast_dtype(kind), enabled=torch.is_autocast_enabled(kind)),
        ):
            yield
    finally:
        for module, training in modes:
            module.training = training


def training_precision(accelerator: Accelerator) -> contextlib.AbstractContextManager[object]:
    """The autocast that the policy trains under. FSDP2 casts the weights instead."""
    return contextlib.nullcontext() if accelerator.is_fsdp2 else accelerator.autocast()


def is_dropout(name: str, value: object) -> bool:
    return isinstance(value, float) and ("dropout" in name or name.endswith(("pdrop", "layerdrop")))


def trained_base_weights(model: PeftModel) -> list[str]:
    """The names of the parameters that train although they are no part of an adapter."""
    trained = (unwrapped_name(name) for name, parameter in model.named_parameters() if parameter.requires_grad)
    return [name for name in trained if model.peft_config.keys().isdisjoint(name.split("."))]


def adapters_are_new(model: PeftModel) -> bool:
    """Whether the active adapters are untrained, and so random without changing the output. Every rank must call this.

    LoRA and its kin start with one factor of zeros in each layer. A soft prompt is never part of the reference.
    """
    if model.active_peft_config.is_prompt_learning:
        return True
    active = set(model.active_adapters)
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            factors = [factor for name, factor in layer.named_parameters() if active.intersection(name.split("."))]
            if factors and all(map(_is_nonzero, factors)):
                return False
    return True


def _is_nonzero(weight: torch.Tensor) -> bool:
    with whole_value(weight) as value:
        return bool(value.any())
