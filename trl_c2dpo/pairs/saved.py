"""The pairs that an unfinished `pairs` command has made, kept beside its output so that a second run can go on."""

import functools
import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import TypedDict, cast

import xxhash

from ..data.columns import Row
from ..data.fingerprint import content_fingerprint
from ..errors import InputError
from ..system import files
from ..system.fingerprint import hash_of
from .config import PairsConfig
from .making import CUT_COLUMNS, LocalModel, PairMaker
from .source import read_source

VERSION = 2
WITHOUT_EFFECT = ("output", "overwrite", "device_map", "model_url", "model_concurrency")

PairsByRow = dict[int, Row | None]  # by the row's number in the source; None if it gave no pair


class Part(TypedDict):
    format_version: int
    settings: dict[str, object]
    pairs: list[tuple[int, Row | None]]


class SavedPairs:
    """A folder of parts, each written atomically with the identity of the run that made it."""

    def __init__(self, config: PairsConfig, identity: dict[str, object]) -> None:
        self.folder = unfinished_folder(config)
        self.config, self.identity = config, identity

    def read(self) -> PairsByRow:
        """Raises if a part is from a run that differed in anything that the part recorded."""
        made: PairsByRow = {}
        for path in sorted(self.folder.glob("*.json")):
            part = cast(Part, files.read_json(path, VERSION))
            now = self.identity if part["format_version"] > 1 else self._format_1_identity
            if changed := [name for name, value in part["settings"].items() if now.get(name) != value]:
                raise InputError(
                    f"{self.folder} holds the work of a run that differed in: {', '.join(changed)}. "
                    "Run it as before to go on, or delete that folder to start again."
                )
            for row, pair in part["pairs"]:
                made[row] = pair and pair | {name: pair.get(name) for name in CUT_COLUMNS}
        return made

    def add(self, made: PairsByRow) -> None:
        files.write_json(
            self.folder / f"{min(made)}.json", {"settings": self.identity, "pairs": list(made.items())}, VERSION
        )

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @functools.cached_property
    def _format_1_identity(self) -> dict[str, object]:
        """Format 1 knew a local model by the sizes and dates of its files."""
        identity = _options(self.config)
        rows = read_source(self.config, as_format_1=True).rows
        identity["the data"] = xxhash.xxh3_128_hexdigest(json.dumps(rows, default=str).encode())
        for name in ("model_name_or_path", "reward_model"):
            stats = [
                path.stat() for path in sorted(Path(getattr(self.config, name)).expanduser().glob("*.safetensors"))
            ]
            identity[f"the weights of {name}"] = [[stat.st_size, int(stat.st_mtime)] for stat in stats]
        return identity


def unfinished_folder(config: PairsConfig) -> Path:
    return config.output.with_name(f"{config.output.name}.unfinished")


def run_identity(config: PairsConfig, rows: list[Row], maker: PairMaker) -> dict[str, object]:
    """All that decides the pairs. Models are identified by their weights, so they may be moved."""
    function, policy = maker.reward.function, maker.policy
    # A server may come back at another address.
    model = (
        content_fingerprint(policy.model, policy.processing_class)
        if isinstance(policy, LocalModel)
        else policy.identity[1:]
    )
    return _options(config) | {
        "the data": hash_of(rows),
        "model_name_or_path": model,
        "reward_model": function.source_fingerprint() if function else maker.reward.fingerprint(),
        **({"the reward function": config.reward_model} if function else {}),
    }


def _options(config: PairsConfig) -> dict[str, object]:
    return {name: value for name, value in asdict(config).items() if name not in WITHOUT_EFFECT}
