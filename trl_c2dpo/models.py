"""Loading models for inference, and borrowing one that is being trained."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.state import is_initialized
from peft import PeftConfig, PeftModel, load_peft_weights
from safetensors import SafetensorError
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, find_adapter_config_file

from .errors import InputError
from .internals.unpartitioned import unpartitioned


def device() -> torch.device:
    """This rank's accelerator, or the CPU."""
    if is_initialized():
        return PartialState().device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)))


def load_policy(source: str | os.PathLike[str]) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """A language model or an adapter of one, from the Hub or a folder, on this rank's device."""
    model, tokenizer = _load(source, AutoModelForCausalLM, "a language model")
    return (model.to(device()) if is_movable(model) else model), tokenizer


def load_classifier(source: str | os.PathLike[str]) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """A sequence classifier or an adapter of one, from the Hub or a folder, on the CPU."""
    return _load(source, AutoModelForSequenceClassification, "a reward model")


def load_tokenizer(source: str, revision: str | None = None, **options: Any) -> PreTrainedTokenizerBase:
    """The tokenizer saved with a model. An adapter that was saved without one uses its base model's."""
    if not any(
        _has_file(source, name, revision)
        for name in ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
    ):
        if find_adapter_config_file(source):
            return load_tokenizer(PeftConfig.from_pretrained(source).base_model_name_or_path, **options)
        # `AutoTokenizer` would build an empty one from the model's type.
        raise InputError(f"{source} has no tokenizer. Save one there with `tokenizer.save_pretrained`.")
    return AutoTokenizer.from_pretrained(source, revision=revision, **options)


def _has_file(source: str, name: str, revision: str | None) -> bool:
    try:
        return cached_file(source, name, revision=revision) is not None
    except OSError:
        return False


def _load(source: str | os.PathLike[str], auto: Any, role: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    name = os.path.expanduser(source)
    if not Path(name).is_dir() and (name.startswith((".", "/")) or name.count("/") > 1 or not name):
        raise InputError(f"Cannot load `{name}` as {role}: there is no such folder.")
    try:
        with unpartitioned(), torch.random.fork_rng(devices=[]):
            model, tokenizer, missing = _read(name, auto)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load `{name}` as {role}: {error}") from error
    if missing:
        raise InputError(f"`{name}` is not {role}: it has no weights for {', '.join(sorted(missing)[:3])}.")
    return model.eval(), tokenizer


def _read(name: str, auto: Any) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, set[str]]:
    """The model, its tokenizer, and the names of the weights that were not in its files."""
    options: dict[str, Any] = {"dtype": torch.float32 if device().type == "cpu" else "auto"}
    if not find_adapter_config_file(name):
        model, report = auto.from_pretrained(name, output_loading_info=True, **options)
        return model, load_tokenizer(name), set(report["missing_keys"])

    weights = {key.removeprefix("base_model.model."): value for key, value in load_peft_weights(name, "cpu").items()}
    for head in {"score.weight", "classifier.weight", "classifier.out_proj.weight"} & weights.keys():
        options["num_labels"] = len(weights[head])
    base_name = PeftConfig.from_pretrained(name).base_model_name_or_path
    base, report = auto.from_pretrained(base_name, output_loading_info=True, **options)
    tokenizer = load_tokenizer(name)
    if len(tokenizer) > base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(len(tokenizer))
    if tokenizer.pad_token_id is not None:
        # As in training. An adapter saves no config, and the pad id decides which token a classifier's head reads.
        base.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    model = PeftModel.from_pretrained(base, name, torch_device="cpu")
    return model, tokenizer, set(report["missing_keys"]) - weights.keys()


def is_movable(model: PreTrainedModel) -> bool:
    """Quantized models, and those spread over several devices, stay where they were loaded."""
    return not getattr(model, "is_quantized", False) and len(set(getattr(model, "hf_device_map", {}).values())) < 2


def position_limit(config: PreTrainedConfig) -> int:
    """The most tokens that the model reads at once."""
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    return limit if limit > 0 else 2**31


def tokens_per_forward(model: PreTrainedModel) -> int:
    """Enough to keep the device busy. More would only cost memory, and on a CPU fall out of its caches."""
    return 1024 if model.device.type == "cpu" else 16384


@contextlib.contextmanager
def inference(model: PreTrainedModel) -> Iterator[None]:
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
