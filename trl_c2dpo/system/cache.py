"""Keeping what was slow or cost money, so that an interrupted evaluation pays for nothing twice."""

import hashlib
import json
from pathlib import Path

from ..errors import InputError
from .files import read_json, write_json


class Cache:
    """One file per entry, so that threads need no lock and a kill loses no finished entry."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: object) -> object:
        """The value, or None if it is absent or damaged."""
        try:
            return read_json(self._path(key), 1).get("value")
        except (FileNotFoundError, InputError):
            return None

    def put(self, key: object, value: object) -> None:
        write_json(self._path(key), {"value": value}, 1)

    def _path(self, key: object) -> Path:
        digest = hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()
        return self.folder / f"{digest[:32]}.json"
