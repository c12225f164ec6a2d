"""`c2dpo_base.json`: what an adapter must remember of its base model, beyond the name that PEFT saves."""

import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from ..errors import InputError
from .files import read_json, write_json
from .fingerprint import config_settings

BASE_FILE, VERSION = "c2dpo_base.json", 1
SAMPLES, SAMPLE_BYTES = 64, 2**16

_overrides_of: weakref.WeakKeyDictionary[nn.Module, dict[str, object]] = weakref.WeakKeyDictionary()


def note_overrides(model: PreTrainedModel, options: Mapping[str, object]) -> None:
    """Remember which of the options that loaded `model` changed its config."""
    names = config_settings(model.config).keys() - {"quantization_config"}
    _overrides_of[model] = {name: value for name, value in options.items() if name in names}


def save_base(model: PeftModel, folder: Path) -> None:
    name = model.active_peft_config.base_model_name_or_path or ""
    content = {"name": name, "files": _sample_files(name), "config": _overrides_of.get(model.get_base_model(), {})}
    write_json(folder / BASE_FILE, content, VERSION)


def read_base(path: Path, base_name: str) -> dict[str, object]:
    """The config entries that training overrode. Raises if the folder `base_name` now holds another model."""
    saved = read_json(path, VERSION)
    if (
        saved["name"] == base_name
        and saved["files"]
        and (found := _sample_files(base_name))
        and found != saved["files"]
    ):
        raise InputError(
            f"The adapter was trained on other weights than those now in {Path(base_name).resolve()}. Run from the "
            f"folder that it was trained in, or put its base back. To load it on this model anyway, delete {path}."
        )
    return saved["config"]


def _sample_files(name: str) -> str | None:
    paths = sorted(Path(name).glob("*.safetensors")) if name else []
    return sample_files(path for path in paths if not path.name.startswith("adapter")) if paths else None


def sample_files(paths: Iterable[Path]) -> str:
    """A quick hash of a model's weight files. Unlike that of loaded weights, it is the same in any precision."""
    digest = xxhash.xxh3_128()
    for path in sorted(paths):
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()
