"""What the filter leaves in `output_dir/fdpo`: one Parquet file of decisions per pass, and the pairs still kept."""

import dataclasses
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset

from ..data.conversion import PREPARED_COLUMNS
from ..forward.batches import REFERENCE
from ..rewards.scores import Cut
from ..system.files import link_or_copy, replacing, require_version

VERSION = 1
DECISIONS_VERSION = 2


@dataclasses.dataclass
class Decision:
    row: int  # in the data that the user gave
    position: int  # in the training set, which lacks the unusable rows
    epoch: int
    prompt: str
    chosen: str
    sample: str
    sample_reward: float
    chosen_reward: float
    cut_off: bool
    kept: bool
    judged: bool = True  # whether the reward scored the pair, and read enough of it to drop it
    # What did not fit the reward. Format 1 did not record it.
    prompt_tokens_cut: int | None = None
    chosen_tokens_cut: int | None = None
    sample_tokens_cut: int | None = None

    @property
    def cut(self) -> Cut:
        completion = max(self.chosen_tokens_cut or 0, self.sample_tokens_cut or 0)
        is_cut = bool(self.prompt_tokens_cut or completion)
        return Cut(self.prompt_tokens_cut or 0, completion, self.judged or not is_cut)


_TYPES: dict[object, pa.DataType] = {
    int: pa.int64(),
    int | None: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    bool: pa.bool_(),
}
_SCHEMA = pa.schema({"format_version": pa.int64(), **{x.name: _TYPES[x.type] for x in dataclasses.fields(Decision)}})


def source_columns(dataset: Dataset) -> list[str]:
    """The columns that do not depend on a tokenizer or a reference."""
    return [name for name in dataset.column_names if name not in (*PREPARED_COLUMNS, *REFERENCE)]


def decision_files(run: Path) -> list[Path]:
    return sorted(run.glob("fdpo/decisions/epoch-*.parquet"))


def write_decisions(run: Path, decisions: list[Decision]) -> None:
    table = pa.Table.from_pylist([{"format_version": DECISIONS_VERSION, **vars(one)} for one in decisions], _SCHEMA)
    with replacing(run / f"fdpo/decisions/epoch-{decisions[0].epoch:04d}.parquet") as scratch:
        pq.write_table(table, scratch)


def read_decisions(path: Path) -> list[Decision]:
    rows = pq.read_table(path).to_pylist()
    for row in rows:
        require_version(path, row.pop("format_version"), DECISIONS_VERSION)
    return [Decision(**row) for row in rows]


def upgrade(run: Path) -> None:
    """Give the passes of an older format today's columns, so that all of a run's load as one data set."""
    for path in decision_files(run):
        if pq.read_schema(path).names != _SCHEMA.names:
            write_decisions(run, read_decisions(path))


def write_kept(run: Path, dataset: Dataset, positions: list[int]) -> None:
    columns = source_columns(dataset) if "prompt" in dataset.column_names else dataset.column_names
    with replacing(run / "fdpo/kept.parquet") as scratch:
        pq.write_table(dataset.select_columns(columns).with_format("arrow")[positions], scratch)


def mirror(source: Path | None, target: Path) -> None:
    """Give the folder `target` exactly the records of `source`, which is a run, a checkpoint or nothing."""

    def records(run: Path | None) -> set[Path]:
        paths = [*decision_files(run), run / "fdpo/kept.parquet", run / "fdpo/reward_check.json"] if run else []
        return {path.relative_to(run) for path in paths if run and path.exists()}

    for name in records(target) - records(source):
        (target / name).unlink()
    if source:
        for name in records(source):
            link_or_copy(source / name, target / name)
