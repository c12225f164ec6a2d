"""Which forward passes are exact for a model, judged by its type, its config and its modules."""

from typing import NamedTuple, cast

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from ..internals.fsdp import own_class
from ..system.models import Model
from .dropout import dropout_rates

# A test packs each of these with its windows, caps and sinks at work. In others, tokens may meet outside attention, or
# take their position from their place in the row.
PACKED_MODEL_TYPES = frozenset(
    """
    afmoe apertus arcee aria_text axk1 beam biogpt bitnet codegen cohere cohere2 cohere2_moe cwm deepseek_v2
    deepseek_v3 diffllama dots1 ergo ernie4_5 ernie4_5_moe exaone4 exaone_moe flex_olmo flint gemma gemma2 gemma3_text
    gemma3n_text gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss gptj
    granite granite_swa granitemoe granitemoe_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3
    hyperclovax jais2 kolibri1 laguna lfm2 llama longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe
    minimax_m2 ministral ministral3 mistral mixtral nanochat olmo olmo2 olmo3 olmoe opt persimmon phi phi3 phimoe qwen2
    qwen2_moe qwen3 qwen3_moe qwen3_vl_moe_text qwen3_vl_text seed_oss smollm3 solar_open starcoder2 vaultgemma youtu
    """.split()  # noqa: SIM905
)
# Multimodal models that hand text on to their language model as it is.
PACKED_WRAPPERS = frozenset(
    "aya_vision gemma3 gemma4 idefics3 internvl llava llava_next mistral3 qwen3_vl qwen3_vl_moe smolvlm".split()  # noqa: SIM905
)
MISSES_ATTENTION = "some of the model's layers do not use the attention function that it is given"
LAYER_TYPES = frozenset({"full_attention", "sliding_attention"})
UNPACKED_SETTINGS = ("reorder_and_upcast_attn", "attention_chunk_size", "add_cross_attention", "alibi")
# Modules from anywhere else could do anything.
LIBRARIES = frozenset({"transformers", "torch", "peft", "bitsandbytes", "torchao", "deepspeed", "liger_kernel"})
MIX_TOKENS = (nn.Conv1d, nn.Conv2d, nn.RNNBase, nn.MultiheadAttention, nn.BatchNorm1d)


class Obstacles(NamedTuple):
    """Why each way of saving work cannot be used. An obstacle to regrouping is one to the others too."""

    packing: str | None = None
    buckets: str | None = None
    regrouping: str | None = None


def obstacles_in(model: Model, training: bool) -> Obstacles:
    """Noise matters only to a model in `training`."""
    return Obstacles(_why_not_packed(model), _why_no_buckets(model), _why_not_regrouped(model, training))


def without_adapter(model: Model) -> PreTrainedModel:
    return cast(PreTrainedModel, model.get_base_model() if isinstance(model, PeftModel) else model)


def language_model(model: Model) -> nn.Module:
    """The part that text goes through, without a multimodal model's other towers."""
    base = without_adapter(model)
    return base if base.config.get_text_config() is base.config else base.get_decoder()


def _why_not_regrouped(model: Model, training: bool) -> str | None:
    """Why a sequence's result depends on the batch that it is in, if it does."""
    config = model.config.get_text_config()
    # Gemma-4's `vision` leaves text causal.
    if getattr(config, "use_bidirectional_attention", None) in (True, "all") or not getattr(config, "is_causal", True):
        return "the model's attention is not causal"
    if config.model_type == "cpmant":
        return "the model's positions depend on its padding"
    if depends_on_batch(model):
        return "the model's rotary embedding changes with the length of the batch"
    noise = any(getattr(config, name, None) for name in ("router_jitter_noise", "input_jitter_noise"))
    if training and (noise or any(dropout_rates(language_model(model)).values())):
        return "the model draws dropout or router noise for the batch"
    return None


def _why_no_buckets(model: Model) -> str | None:
    base = without_adapter(model)
    if base.base_model is base or not own_class(base).__module__.startswith("transformers."):
        return "the model's backbone is unknown"
    if not _is_plain_lora(model):
        return "the adapter may depend on the rows of the batch"
    return None


def _why_not_packed(model: Model) -> str | None:
    base, config = without_adapter(model), model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES:
        return f"the model has `{min(others)}` layers"
    is_known = config.model_type in PACKED_MODEL_TYPES and model.config.model_type in {
        config.model_type,
        *PACKED_WRAPPERS,
    }
    if not is_known or not own_class(base).__module__.startswith("transformers."):
        return f"packing has not been shown to be exact for {own_class(base).__name__}"
    if setting := next((name for name in UNPACKED_SETTINGS if getattr(config, name, None)), None):
        return f"the model has `{setting}`"
    if not _is_plain_lora(model):
        return "packing has been shown to be exact for plain LoRA adapters only"
    for module in language_model(model).modules():
        if isinstance(module, MIX_TOKENS) or own_class(module).__module__.partition(".")[0] not in LIBRARIES:
            return f"the model has a `{own_class(module).__name__}`, which may mix tokens outside attention"
        if hasattr(module, "is_causal") and getattr(module, "config", config) is not config:
            return MISSES_ATTENTION
    return None


def _is_plain_lora(model: Model) -> bool:
    """Also true of a model with no adapter."""
    adapters = getattr(model, "peft_config", {}).values()  # transformers' `add_adapter` sets it too
    return all(adapter.peft_type == "LORA" and not adapter.alora_invocation_tokens for adapter in adapters)


def depends_on_batch(model: Model) -> bool:
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    return "dynamic" in rope or "longrope" in rope or "long_mscale" in rope
