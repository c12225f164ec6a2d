"""Finding a run's checkpoints, and telling whole ones from half-written ones. Reads files only."""

import json
import logging
import zipfile
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from ..errors import InputError
from ..system.files import read_json

logger = logging.getLogger(__name__)

VERSION = 2
STARTED, RECORD = "c2dpo.unfinished", "c2dpo.json"


class SavedReference(TypedDict):
    fingerprint: str | None  # of its weights
    cache: str | None  # the key under which its log-probs are valid


class Record(TypedDict):
    """`c2dpo.json`, which is written last. In format 1, `run` does not identify the model, and may be absent."""

    format_version: int
    files: dict[str, int]  # the size of each
    run: NotRequired[dict[str, object]]
    reference: NotRequired[SavedReference]
    first_epoch: NotRequired[list[dict[str, float]]]  # log-ratios, for the verdict


def find_all(output_dir: Path) -> list[Path]:
    """The checkpoint folders, oldest first."""
    folders = [path for path in output_dir.glob("checkpoint-*") if step_of(path) >= 0 and path.is_dir()]
    return sorted(folders, key=step_of)


def step_of(folder: Path) -> int:
    number = folder.name.removeprefix("checkpoint-")
    return int(number) if number.isdecimal() else -1


def run_of(model: Path) -> Path:
    """The folder of the run that `model` is the result or a checkpoint of."""
    return model.parent if model.name.startswith("checkpoint-") else model


def read_record(folder: Path) -> Record | None:
    """None for a checkpoint of stock TRL."""
    return cast(Record, read_json(folder / RECORD, VERSION)) if (folder / RECORD).exists() else None


def is_abandoned(folder: Path) -> bool:
    """Whether it is what a kill left of a save of ours, and so of no use to any run."""
    return (folder / STARTED).exists() or not any(folder.iterdir())


def is_complete(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "trainer_state.json").read_bytes())) and not (folder / STARTED).exists()
    except (FileNotFoundError, ValueError):
        return False


def why_not_resumable(folder: Path) -> str | None:
    if not folder.is_dir():
        return "it does not exist"
    if not is_complete(folder):
        return "its save was cut short"
    record = read_record(folder)
    for name, size in record["files"].items() if record else ():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            return f"{name} is missing or cut short"
    if not [*folder.glob("*optimizer*"), *folder.glob("global_step*")]:
        return "it has no optimizer state (was it saved with `save_only_model`?)"
    states = list(folder.glob("rng_state*.pth"))
    return None if states and all(map(zipfile.is_zipfile, states)) else "its random state is missing or cut short"


def last_resumable(output_dir: Path) -> Path | None:
    for folder in reversed(find_all(output_dir)):
        if (reason := why_not_resumable(folder)) is None:
            return folder
        logger.warning("Not resuming from %s: %s.", folder, reason)
    return None


def to_resume(request: str | Path | bool | None, output_dir: Path) -> Path | None:
    """The checkpoint that a `resume_from_checkpoint` argument stands for."""
    if request is True:
        if (folder := last_resumable(output_dir)) is None:
            raise InputError(f"No valid checkpoint found in {output_dir}. Leave out `resume_from_checkpoint`.")
        return folder
    if request and (reason := why_not_resumable(Path(request))):
        raise InputError(f"Cannot resume from {request}: {reason}. Name an earlier checkpoint.")
    return Path(request) if request else None
