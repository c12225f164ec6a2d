"""Loading a model, an adapter or a tokenizer. Training and every other command go through here, so they agree."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypedDict, cast

import torch
import transformers
from peft import PeftConfig, PeftModel, load_peft_weights
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import cached_file, find_adapter_config_file
from transformers.utils.quantization_config import QuantizationConfigMixin
from trl import DPOConfig, ModelConfig, RewardConfig, SFTConfig, get_quantization_config
from trl.trainer.utils import create_model_from_path

from ..errors import InputError
from ..internals import fsdp
from ..internals.zero3 import unpartitioned
from .adapter_base import BASE_FILE, note_overrides, read_base
from .loading_flags import LoadingFlags
from .models import Model, ProcessingClass, device, is_movable

Options = Mapping[str, object]  # keyword arguments of `from_pretrained`
TrlConfig = DPOConfig | SFTConfig | RewardConfig


class HubOptions(TypedDict, total=False):
    revision: str
    token: str
    cache_dir: str
    subfolder: str
    local_files_only: bool


TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
HEAD_WEIGHTS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


def inference_options(flags: LoadingFlags, revision: str | None) -> dict[str, object]:
    """What `flags` change in how a language model is loaded."""
    dtype = flags.dtype or _inference_dtype()
    settings = ModelConfig(
        dtype="bfloat16" if dtype == "auto" else dtype,  # here, what 4-bit layers compute in
        load_in_4bit=flags.load_in_4bit,
        load_in_8bit=flags.load_in_8bit,
        bnb_4bit_quant_type=flags.bnb_4bit_quant_type,
        use_bnb_nested_quant=flags.use_bnb_nested_quant,
    )
    options = {"revision": revision, "attn_implementation": flags.attn_implementation, "dtype": dtype}
    given: dict[str, object] = {name: value for name, value in options.items() if value}
    if quantization := get_quantization_config(settings):
        given |= {"quantization_config": quantization, "device_map": {"": device()}}
    return given | reward_options(flags)


def reward_options(flags: LoadingFlags) -> dict[str, object]:
    """Those that hold for a reward model too. It keeps its own precision, which its scores depend on."""
    return {"trust_remote_code": flags.trust_remote_code} | (
        {"device_map": flags.device_map} if flags.device_map else {}
    )


def load_policy(source: str | os.PathLike[str], given: Options | None = None) -> tuple[Model, ProcessingClass]:
    """A language model or an adapter of one, for inference on this rank's device."""
    with _for_inference(source, "a language model", given) as (name, options):
        model = load_language_model(name, options)
        processing_class = load_processing_class(name, options)
    return (model.to(device()) if is_movable(model) else model).eval(), processing_class


def load_classifier(
    source: str | os.PathLike[str], given: Options | None = None
) -> tuple[Model, PreTrainedTokenizerBase]:
    """A sequence classifier or an adapter of one, for inference. Without a `device_map`, it is on the CPU."""
    with _for_inference(source, "a reward model", given) as (name, options):
        model: Model
        if is_adapter(name, options):
            model = _load_adapter(name, options, [AutoModelForSequenceClassification], trainable=False)
        else:
            model, missing = load_weights(name, AutoModelForSequenceClassification, options)
            _require_all_weights(name, "a reward model", missing)
        return model.eval(), load_tokenizer(name, options)


def training_options(
    args: TrlConfig, quantization: QuantizationConfigMixin | None, **defaults: object
) -> dict[str, object]:
    """How a trainer loads its models: in fp32, unless `defaults` or `args.model_init_kwargs` say otherwise."""
    options = {"dtype": "float32", "trust_remote_code": args.trust_remote_code, **defaults}
    options.update(cast(Options, args.model_init_kwargs or {}))
    if quantization:
        if "quantization_config" in options:
            raise InputError("Quantization is set twice: also as `quantization_config` in `model_init_kwargs`.")
        options["quantization_config"] = quantization
    if args.distributed_state.distributed_type in ("MULTI_GPU", "DEEPSPEED") or fsdp.is_requested(args):
        options["device_map"] = None  # each rank has one device
    return options


def load_language_model(name: str, options: Options, trainable: bool = False) -> Model:
    """A causal model in the class that TRL trains it in, or an adapter on its base. Every weight must load."""
    if not is_adapter(name, options):
        model, missing = load_weights(name, language_model_class(load_config(name, options)), options)
        _require_all_weights(name, "a language model", missing)
        return model
    config = load_config(*adapter_base(name, options))
    # An adapter of a multimodal model may have been trained on the whole of it, or on its text model alone.
    classes = [language_model_class(config)]
    if config.get_text_config() is not config and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        classes.append(AutoModelForCausalLM)
    return _load_adapter(name, options, classes, trainable)


def language_model_class(config: PreTrainedConfig) -> type:
    """The class that the model was saved from, if that generates text."""
    saved = getattr(transformers, (config.architectures or [""])[0], None)
    if saved is not None and saved.can_generate():
        return saved
    multimodal = "AutoModelForImageTextToText" in (getattr(config, "auto_map", None) or {})
    return transformers.AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def load_weights(name: str, architecture: type, options: Options) -> tuple[PreTrainedModel, set[str]]:
    """The model, and the names of the weights that were not in its files and so are random."""
    loaded = create_model_from_path(name, architecture, **options, output_loading_info=True)  # type: ignore[arg-type]
    model, report = cast(tuple[PreTrainedModel, dict[str, list[str]]], loaded)
    note_overrides(model, options)
    return model, set(report["missing_keys"])


def load_config(name: str, options: Options) -> PreTrainedConfig:
    return AutoConfig.from_pretrained(name, **_hub_options(options, "trust_remote_code"))


def is_adapter(name: str, options: Options) -> bool:
    return find_adapter_config_file(name, **_hub_options(options)) is not None


def load_adapter_config(name: str, options: Options) -> PeftConfig:
    return PeftConfig.from_pretrained(name, **_hub_options(options))


def adapter_base(name: str, options: Options) -> tuple[str, Options]:
    """The name of an adapter's base model, and the options that load it as it was in training."""
    config = load_adapter_config(name, options)
    if not config.base_model_name_or_path:
        raise InputError(f"The adapter `{name}` does not name its base model. Set `base_model_name_or_path` in it.")
    base, overrides = config.base_model_name_or_path, {}
    if _has_any(name, (BASE_FILE,), options):
        overrides = read_base(Path(str(cached_file(name, BASE_FILE, **_hub_options(options)))), base)
    return base, {**overrides, **options, "revision": config.revision}


def load_processing_class(name: str, options: Options) -> ProcessingClass:
    """What renders the model's chats. As in TRL, that is its processor if it takes images."""
    if _has_any(name, PROCESSOR_FILES, options):
        processor = AutoProcessor.from_pretrained(name, **_hub_options(options, "trust_remote_code"))
        if isinstance(processor, ProcessorMixin) and hasattr(processor, "image_processor"):
            return processor
    if not _has_any(name, TOKENIZER_FILES, options) and is_adapter(name, options):
        return load_processing_class(*adapter_base(name, options))
    return load_tokenizer(name, options)


def load_tokenizer(name: str, options: Options | None = None) -> PreTrainedTokenizerBase:
    """The tokenizer saved with a model. An adapter that was saved without one uses its base model's."""
    options = options or {}
    if _has_any(name, TOKENIZER_FILES, options):
        return AutoTokenizer.from_pretrained(name, **_hub_options(options, "trust_remote_code"))
    if is_adapter(name, options):
        return load_tokenizer(*adapter_base(name, options))
    # `AutoTokenizer` would build an empty one from the model's type.
    raise InputError(f"{name} has no tokenizer. Save one there with `tokenizer.save_pretrained`.")


@contextlib.contextmanager
def explaining_failure(source: str | os.PathLike[str], role: str) -> Iterator[str]:
    """Yield the name to load, and turn the libraries' errors into one that names the model."""
    name = os.path.expanduser(source)
    if not Path(name).is_dir() and (name.startswith((".", "/")) or name.count("/") > 1 or not name):
        raise InputError(f"Cannot load `{name}` as {role}: there is no such folder.")
    try:
        yield name
    except (InputError, torch.OutOfMemoryError):
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load `{name}` as {role}: {error}") from error


@contextlib.contextmanager
def _for_inference(source: str | os.PathLike[str], role: str, given: Options | None) -> Iterator[tuple[str, Options]]:
    with explaining_failure(source, role) as name, unpartitioned(), torch.random.fork_rng(devices=[]):
        yield name, {"dtype": _inference_dtype(), "device_map": None, **(given or {})}


def _inference_dtype() -> str:
    return "float32" if device().type == "cpu" else "auto"


def _load_adapter(name: str, options: Options, classes: list[type], trainable: bool) -> PeftModel:
    """The adapter on the first of `classes` that has a place for each of its weights."""
    base_name, base_options = adapter_base(name, options)
    hub = _hub_options(options)
    weights = load_peft_weights(name, "cpu", **hub)
    shapes = {key.removeprefix("base_model.model."): value.shape for key, value in weights.items()}
    for head in shapes.keys() & HEAD_WEIGHTS:
        base_options = {**base_options, "num_labels": shapes[head][0]}
    tokenizer = load_tokenizer(name, options)
    for architecture in classes:
        base, missing = load_weights(base_name, architecture, base_options)
        role = "a language model" if base.can_generate() else "a reward model"
        _require_all_weights(name, role, missing - shapes.keys())
        _fit_to_tokenizer(base, tokenizer, shapes)
        model = PeftModel.from_pretrained(
            base, name, is_trainable=trainable, torch_device="cpu", strict_adapter_check="ignore", **hub
        )
        # Only this call says which weights did not fit.
        report = model.load_adapter(name, "default", trainable, "cpu", strict_adapter_check="ignore", **hub)
        # PEFT saves resized embeddings a second time, under a name that it does not read.
        unused = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
        if not (misfits := unused + report.missing_keys):
            return model
    raise InputError(
        f"The adapter `{name}` does not fit its base model, `{base_name}`: {len(misfits)} weights are missing or have "
        f"no place, such as {misfits[0]}."
    )


def _fit_to_tokenizer(
    base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, adapter_shapes: Mapping[str, torch.Size]
) -> None:
    """Redo what training did to the base model. An adapter saves no config."""
    embeddings = cast(torch.nn.Embedding, base.get_input_embeddings())
    place = next(name for name, module in base.named_modules() if module is embeddings)
    saved = adapter_shapes.get(f"{place}.weight") or adapter_shapes.get(f"{place}.base_layer.weight")
    learns_tokens = any("trainable_tokens" in key for key in adapter_shapes)
    size = saved[0] if saved else max(len(tokenizer) if learns_tokens else 0, embeddings.num_embeddings)
    if size != embeddings.num_embeddings:
        with torch.random.fork_rng(devices=[]):  # the adapter replaces the new rows, but they are part of fingerprints
            torch.default_generator.manual_seed(0)
            base.resize_token_embeddings(size)
    if tokenizer.pad_token_id is not None:  # it decides which token a classifier's head reads
        base.config.get_text_config().pad_token_id = tokenizer.pad_token_id


def _require_all_weights(name: str, role: str, missing: set[str]) -> None:
    if missing:
        raise InputError(f"`{name}` is not {role}: it has no weights for {', '.join(sorted(missing)[:3])}.")


def _hub_options(options: Options, *more: str) -> HubOptions:
    """Those that say where a model's files are, and how to get them."""
    names = (*HubOptions.__annotations__, *more)
    return cast(HubOptions, {name: options[name] for name in names if options.get(name) is not None})


def _has_any(name: str, files: tuple[str, ...], options: Options) -> bool:
    for file in files:
        with contextlib.suppress(OSError):
            if cached_file(name, file, **_hub_options(options)):
                return True
    return False
