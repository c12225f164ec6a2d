"""Whether the reference needs weights of its own, and making them."""

from typing import cast

from accelerate import Accelerator, DistributedType
from peft import PeftConfig, PeftModel
from torch import nn
from transformers import PreTrainedModel
from trl.models import prepare_deepspeed, prepare_fsdp
from trl.trainer.utils import add_fused_lm_head

from ..internals.shards import duplicate
from ..system.models import Model, adapters_are_new, trained_base_weights


def is_own_reference(model: str | Model, peft_config: PeftConfig | None = None) -> bool:
    """Whether switching off the adapter gives the starting model back, for as long as the run lasts."""
    if isinstance(model, PeftModel):
        # TRL keeps a frozen copy of an adapter that is not a no-op, but only of the one named "default".
        is_kept = model.active_adapters == ["default"] or adapters_are_new(model)
        return is_kept and not trained_base_weights(model)
    return peft_config is not None and getattr(peft_config, "bias", "none") == "none"


def copy_of(model: Model) -> PreTrainedModel:
    """A model that computes what `model` does now, and shares no weights with it."""
    copy: nn.Module = duplicate(model)
    if isinstance(copy, PeftModel):
        # Merging an adapter would round a quantized or half-precision base.
        copy = copy.unload() if adapters_are_new(copy) and hasattr(copy, "unload") else copy.get_base_model()
    return cast(PreTrainedModel, copy.requires_grad_(False))


def prepared_copy(model: Model, accelerator: Accelerator) -> nn.Module:
    """`copy_of`, wrapped as TRL wraps a `ref_model`, for a trainer that has already been built."""
    add_fused_lm_head(copy := copy_of(model))
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        return prepare_deepspeed(copy, accelerator)
    if accelerator.distributed_type == DistributedType.FSDP:
        return cast(nn.Module, prepare_fsdp(copy, accelerator))
    return accelerator.prepare_model(copy, evaluation_mode=True)
