"""Swapping a model's attention, and TRL's output layer, for the length of one forward pass.

transformers' `set_attn_implementation` walks and validates the whole model, and TRL has no hook for its head.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from trl.trainer import utils as trl_utils

from . import overridden

TRL_HEAD = trl_utils._ChunkedLogProbFunction


def decoder_layers(model: nn.Module) -> list[GradientCheckpointingLayer]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """All that runs before or after the `forward` of `module`."""
    everywhere = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return [
        hook for table in (module._forward_pre_hooks, module._forward_hooks, *everywhere) for hook in table.values()
    ]


def attention_name(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


@contextlib.contextmanager
def using_attention(name: str, config: PreTrainedConfig, layers: Sequence[nn.Module]) -> Iterator[None]:
    """Run with the attention function `name`. Afterwards the model is as it was, so it generates and saves as ever."""
    for layer in layers:
        for key in ("_gradient_checkpointing_func", "checkpoint_fn"):  # of transformers' layers, and FSDP's wrappers
            checkpoint = vars(layer).get(key)
            if checkpoint is not None and not isinstance(checkpoint, SameAttentionOnRerun):
                vars(layer)[key] = SameAttentionOnRerun(checkpoint, config)
    with overridden(config, _attn_implementation=name):
        yield


@dataclass
class SameAttentionOnRerun:
    """A checkpointed layer runs again in the backward pass, after `using_attention` has ended."""

    checkpoint: Callable[..., object]
    config: PreTrainedConfig

    def __call__(self, layer: Callable[..., object], *inputs: object, **options: object) -> object:
        name = attention_name(self.config)

        def run(*inputs: object, **options: object) -> object:
            with overridden(self.config, _attn_implementation=name):
                return layer(*inputs, **options)

        return self.checkpoint(run, *inputs, **options)


@dataclass
class CpuHead:
    """Takes the place of TRL's head function, and leaves to it the options that DPO has no use for."""

    head: type[torch.autograd.Function]

    def apply(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *options: object
    ) -> tuple[Tensor | None, ...]:
        temperature, _, softcap, scale, wanted, *newer = options
        if temperature != 1 or any(x is not None for x in newer) or (scale != 1 and bias is not None):
            return TRL_HEAD.apply(hidden, weight, bias, targets, *options)
        hidden = hidden if scale == 1 else hidden * cast(float, scale)
        gather = trl_utils.maybe_gather_lm_head_ctx
        outputs = self.head.apply(hidden, weight, bias, targets, wanted, torch.is_grad_enabled(), gather, softcap)
        return (*outputs, None) if newer else outputs  # TRL 1.21 also returns scores, for another trainer


def using_cpu_head(
    device: torch.device, head: type[torch.autograd.Function]
) -> contextlib.AbstractContextManager[None]:
    """On a CPU, have TRL score only the labelled positions, as it does on a GPU, and do so with `head`."""
    if device.type != "cpu":
        return contextlib.nullcontext()
    return overridden(trl_utils, _ChunkedLogProbFunction=CpuHead(head), _use_triton=lambda device: True)
