"""`trained_prompts.json`: a hash of each prompt that a run trained on, so that none passes for held out later."""

import json
from pathlib import Path

from datasets import Dataset

from ..data.columns import Row
from ..runs.checkpoints import run_of
from ..system.files import read_json, write_json
from ..system.fingerprint import hash_of

FILE, VERSION = "trained_prompts.json", 1


def prompt_key(row: Row) -> str:
    """Equal for rows that show the model the same thing."""
    shown = [row.get("prompt") or row.get("prompt_ids"), row.get("tools"), row.get("chat_template_kwargs")]
    return hash_of(json.dumps([part or None for part in shown], default=str, sort_keys=True))[:16]


def prompt_keys(dataset: object) -> set[str]:
    """Empty for a stream, whose rows cannot be looked up."""
    if not isinstance(dataset, Dataset):
        return set()
    wanted = ("prompt" if "prompt" in dataset.column_names else "prompt_ids", "tools", "chat_template_kwargs")
    names = [name for name in wanted if name in dataset.column_names]
    batches = dataset.with_format(None).select_columns(names).iter(1024) if names else ()
    return {prompt_key(dict(zip(x, row, strict=True))) for x in batches for row in zip(*x.values(), strict=True)}


def record_trained_prompts(run: Path, dataset: object) -> set[str]:
    if keys := prompt_keys(dataset):
        write_json(run / FILE, {"keys": sorted(keys)}, VERSION)
    else:
        (run / FILE).unlink(missing_ok=True)
    return keys


def read_trained_prompts(model: Path) -> set[str]:
    """Those of the run that `model` is the result or a checkpoint of. Empty if it left none."""
    path = run_of(model) / FILE
    return set(read_json(path, VERSION)["keys"]) if path.is_file() else set()
