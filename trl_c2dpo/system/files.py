"""Writing results so that a killed process or a full disk never leaves half a file, and reading them back."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any  # noqa: TID251

import filelock

from ..errors import InputError

Json = dict[str, Any]  # a file's content, until its reader names its type


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to. It becomes `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    """Give `target` the content of `source`, a file that is never edited in place, without a second copy on disk."""
    with replacing(target) as scratch:
        try:
            os.link(source, scratch)
        except OSError:
            shutil.copyfile(source, scratch)


@contextlib.contextmanager
def locked(path: Path, if_busy: str) -> Iterator[None]:
    """Hold the lock file `path` against other processes. The system frees it when its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(path.resolve(), timeout=0, is_singleton=True).acquire()
    except filelock.Timeout:
        raise InputError(if_busy) from None
    with held:
        yield


def write_json(path: Path, content: Mapping[str, object], version: int) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps({"format_version": version, **content}, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path, version: int) -> Json:
    """Read what `write_json` wrote, in a format up to `version`."""
    try:
        content: Json = json.loads(path.read_bytes())
        found = content["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or was not written by trl-c2dpo: {error!r}") from None
    require_version(path, found, version)
    return content


def require_version(path: Path, found: int, known: int) -> None:
    if found > known:
        raise InputError(f"{path} has format {found}, and this release reads up to {known}. Upgrade trl-c2dpo.")


def full_name(source: str | None) -> str | None:
    """A folder's absolute path, which means the same from any directory. Any other name stays as it is."""
    return str(folder.resolve()) if source and (folder := Path(source).expanduser()).is_dir() else source
