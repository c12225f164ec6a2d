"""Rows that cannot be trained on: counting them, listing them, and stopping when they are the majority."""

import json
import logging
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from ..errors import InputError
from ..system.files import replacing
from .notes import UNLIKE_TRL

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_ROW_CHARACTERS = 10_000_000
_ROWS_NAMED = 5


class Unusable(InputError):
    """A row is left out. The `reason` is worded alike for all rows that share it, and `at_fault` is quoted."""

    def __init__(self, reason: str, at_fault: object = None) -> None:
        super().__init__(reason)
        self.at_fault = at_fault


def too_large(where: str) -> InputError:
    return InputError(f"{where} is larger than the limit for one row, {MAX_ROW_CHARACTERS:,} characters.")


def name_rows(rows: Sequence[int]) -> str:
    more = ", ..." if len(rows) > _ROWS_NAMED else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_ROWS_NAMED]))}{more}"


@dataclass
class Tally:
    """What became of the rows of one data set. `skipped` gives the reason for each source row left out."""

    name: str
    layout: str
    total: int
    skipped: dict[int, str] = field(default_factory=dict)
    noted: dict[str, "array[int]"] = field(default_factory=dict)  # the usable rows that each note is about
    quotes: dict[str, str] = field(default_factory=dict)  # from the first row of each reason and note

    def add(self, row: int, reason: str | None, quotes: str | None) -> None:
        """Count a row, given its `REASON` and `QUOTES` columns."""
        if reason:
            self.skipped[row] = reason
        for subject, text in json.loads(quotes or "{}").items():
            self.quotes.setdefault(subject, f"Row {row}: {text!r}")  # escaped, so that data cannot drive the terminal
            if not reason:
                self.noted.setdefault(subject, array("q")).append(row)

    def __str__(self) -> str:
        by_reason = defaultdict(list)
        for row, reason in self.skipped.items():
            by_reason[reason].append(row)
        head = f"{self.name}: {self.total - len(self.skipped):,} of {self.total:,} rows are usable ({self.layout})."
        lines = []
        for verb, groups in (("skipped", by_reason), ("noted", self.noted)):
            for subject, rows in groups.items():
                lines.append(f"  {len(rows):,} {verb}: {subject} ({name_rows(rows)})")
                lines += [f"    {self.quotes[subject]}"] if subject in self.quotes else []
        return "\n".join([head + " Rows count from 0." * bool(lines), *lines])

    def record(self, output_dir: str | Path | None) -> str:
        """List the skipped rows in `output_dir`. Returns the summary, or raises it if most rows are unusable."""
        summary = str(self)
        if output_dir is not None:
            path = skipped_path(output_dir, self.name)
            if path.exists() and not path.read_bytes().startswith(b'{"format_version"'):
                raise InputError(f"The list of skipped rows would replace {path}. Move that file.")
            if self.skipped:
                with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
                    file.writelines(_line(*entry) for entry in self.skipped.items())
                summary += f"\n  All are listed in {path}"
            else:
                path.unlink(missing_ok=True)
        if 2 * len(self.skipped) > self.total:
            raise InputError(f"Most rows cannot be used. {summary}")
        return summary


@dataclass
class SkipLists:
    """Writes a run's `skipped_*.jsonl`, on the rank that `writes`.

    While `deferred`, nothing is written until `write` is called, because the folder may still be another run's.
    """

    output_dir: str | Path | None
    writes: bool = True
    deferred: bool = False
    tallies: list[Tally] = field(default_factory=list)

    @property
    def folder(self) -> str | Path | None:
        return self.output_dir if self.writes and not self.deferred else None

    def announce(self, tally: Tally) -> None:
        logger.log(logging.WARNING if tally.skipped or tally.noted else logging.INFO, tally.record(self.folder))
        self.tallies.append(tally)

    def changes(self) -> list[str]:
        """How the training data is read otherwise than in TRL, and so than in release 0.1.0."""
        said = [x for tally in self.tallies if tally.name == "train" for x in (*tally.noted, *tally.skipped.values())]
        return [subject for subject in dict.fromkeys(said) if subject.startswith(UNLIKE_TRL)]

    def write(self) -> None:
        self.deferred = False
        for tally in self.tallies:
            tally.record(self.folder)


class StreamFilter:
    """Drops a stream's unusable rows, and reports those that the tally of its first rows did not cover."""

    def __init__(self, tally: Tally, lists: SkipLists) -> None:
        self.name, self.lists = tally.name, lists
        self.rows = set(tally.skipped)
        self.said = {*tally.skipped.values(), *tally.noted}

    def __call__(self, row: int, reason: str | None, quotes: str | None) -> bool:
        for subject, text in (json.loads(quotes) if quotes else {reason: None} if reason else {}).items():
            if subject not in self.said:
                self.said.add(subject)
                verb, quoted = "skipping" if reason else "noting", "" if text is None else f"\n    {text!r}"
                logger.warning("%s: %s row %d, and any like it: %s%s", self.name, verb, row, subject, quoted)
        if reason is None:
            return True
        if self.lists.folder is not None and row not in self.rows:
            self.rows.add(row)
            path = skipped_path(self.lists.folder, self.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(_line(row, reason))
        return False


def skipped_path(output_dir: str | Path, name: str) -> Path:
    return Path(output_dir) / f"skipped_{quote(name, safe='')}.jsonl"


def _line(row: int, reason: str) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, "row": row, "reason": reason}) + "\n"
