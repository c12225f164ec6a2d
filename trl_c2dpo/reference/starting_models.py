"""From the trainer's arguments to the policy and the reference that a run starts with."""

import contextlib
from typing import TypedDict, cast

from peft import PeftConfig
from transformers import PreTrainedModel, set_seed
from transformers.utils.quantization_config import QuantizationConfigMixin
from trl import DPOConfig

from ..errors import InputError
from ..internals import fsdp
from ..system.chat_template import clone_template, is_template_file, read_template
from ..system.loading import explaining_failure, load_language_model, load_processing_class, training_options
from ..system.models import Model, ProcessingClass
from .copying import copy_of, is_own_reference


class StartingModels(TypedDict):
    """As `DPOTrainer` takes them."""

    model: Model
    ref_model: Model | None
    processing_class: ProcessingClass
    peft_config: PeftConfig | None


def starting_models(
    model: str | Model,
    ref_model: Model | None,
    processing_class: ProcessingClass | None,
    peft_config: PeftConfig | None,
    quantization_config: QuantizationConfigMixin | None,
    args: DPOConfig,
    template: str | None,
) -> StartingModels:
    """Load what is given by name. The reference is the model as it is handed over, not what its path holds.

    `template` is the `chat_template_path`.
    """
    if quantization_config and not isinstance(model, str):
        raise InputError("`quantization_config` applies as a model loads. Pass the model's name, or leave it out.")
    options = training_options(args, quantization_config)
    is_shared_out = fsdp.is_requested(args) and "quantization_config" not in options
    loading = fsdp.loading_on_first_rank if is_shared_out else contextlib.nullcontext
    if isinstance(model, str):
        with explaining_failure(model, "a language model") as name, loading():
            policy = load_language_model(name, options, trainable=True)
        if peft_config:  # so that the adapter is later loaded on the same base
            peft_config.revision = peft_config.revision or cast(str | None, options.get("revision"))
    else:
        name, policy = str(model.config.name_or_path), model
    if processing_class is None:
        processing_class = load_processing_class(name, options)

    is_as_saved = isinstance(model, str) and isinstance(policy, PreTrainedModel)
    if template and is_template_file(template):
        processing_class.chat_template = read_template(template)
    elif template:
        set_seed(args.seed)  # new embeddings are random, and must be the same on every rank and after a resume
        peft_config, is_as_saved = clone_template(template, policy, processing_class, peft_config), False
        if len({x.config.get_text_config().vocab_size for x in (policy, ref_model) if x is not None}) > 1:
            raise InputError(f"The template of `{template}` needs tokens that `ref_model` lacks. Leave that out.")

    if ref_model is None and not is_own_reference(policy, peft_config):
        with loading():
            ref_model = load_language_model(name, options) if is_as_saved else copy_of(policy)
    return {"model": policy, "ref_model": ref_model, "processing_class": processing_class, "peft_config": peft_config}
