"""Giving rows that were read as prompts what that reading left out."""

from collections.abc import Mapping, Sequence

from datasets import Dataset

from ..data.columns import Row
from ..data.preparation import convert
from ..data.sources import Data
from ..errors import InputError

# These are read in a standard form, for which their raw cells must not stand in.
STANDARD_COLUMNS = ("prompt", "chosen", "rejected", "responses", "scores", "tools", "chat_template_kwargs")


def with_rejected(rows: Sequence[Row], raw: Data, columns: Mapping[str, str], seed: int) -> list[Row]:
    """Rows that were read from `raw` as prompts, each with its rejected completion if it has one.

    Both completions decide where training's prompt tokens stop.
    """
    if not rows or "chosen" not in rows[0] or "rejected" in rows[0]:
        return list(rows)
    try:
        pairs, _ = convert(raw, "pairs", columns, "pairs", seed=seed)
    except InputError:  # the data has one completion to a prompt
        return list(rows)
    assert isinstance(pairs, Dataset), "a stream's rows cannot be looked up"
    wanted = {row["source_row"] for row in rows}
    places = [place for place, number in enumerate(pairs["source_row"]) if number in wanted]
    rejected = {pair["source_row"]: pair["rejected"] for pair in pairs.select(places)}
    return [{**row, "rejected": rejected.get(row["source_row"])} for row in rows]


def with_raw_columns(rows: Sequence[Row], raw: Data) -> list[Row]:
    """Rows that were read from `raw`, with the columns that reading used up, such as an `answer` taken as the reply.

    They are for a reward function.
    """
    assert isinstance(raw, Dataset), "a stream's rows cannot be looked up"
    names = [name for name in raw.column_names if name not in (*STANDARD_COLUMNS, *(rows[0] if rows else ()))]
    if not names:
        return list(rows)
    numbers = list(raw["source_row"]) if "source_row" in raw.column_names else []
    places = {number: place for place, number in enumerate(numbers)} if len(set(numbers)) == len(raw) else {}
    cells = raw.select_columns(names)
    return [{**cells[places.get(row["source_row"], row["source_row"])], **row} for row in rows]
