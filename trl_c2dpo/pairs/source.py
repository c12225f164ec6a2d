"""The rows that pairs are built from."""

from typing import NamedTuple, cast

from datasets import Dataset

from .. import data
from ..data.columns import Row
from ..data.preparation import text_only
from ..errors import InputError
from ..generation.prompt_rows import with_raw_columns, with_rejected
from ..rewards.functions import RewardFunction, import_function, names_function
from .config import PairsConfig
from .making import PROMPT_COLUMNS

PAIR_COLUMNS = (*PROMPT_COLUMNS, "chosen", "rejected", "score_chosen", "score_rejected")


class Source(NamedTuple):
    rows: list[Row]
    other_columns: list[str]  # those that each pair keeps, so that a reward function can score it again


def read_source(config: PairsConfig, as_format_1: bool = False) -> Source:
    """With `as_format_1`, as the first release read them: lists paired with seed 0, prompts without `rejected`."""
    raw = data.load(
        config.dataset_name, config.dataset_train_split, config=config.dataset_config, data_dir=config.dataset_data_dir
    )
    raw = text_only(raw, "`pairs`")
    kind = "prompts" if config.model_name_or_path and config.sampled_share == 1 else "pairs"
    columns = data.parse_columns(config.dataset_columns)
    rows = cast(Dataset, data.standardize(raw, kind, columns=columns, seed=0 if as_format_1 else config.seed))
    function = RewardFunction(import_function(name)) if names_function(name := config.reward_model or "") else None
    own = [name for name in (*PAIR_COLUMNS, "source_row") if name in rows.column_names]
    others = [name for name in rows.column_names if name not in own] if function else []
    rows = rows.select_columns([*own, *others])
    found = list(rows.take(min(len(rows), config.max_prompts or len(rows))))
    for row in found if config.prompt_suffix else ():
        if not isinstance(row["prompt"], str):
            raise InputError("--prompt_suffix is for plain-text prompts, and these are messages.")
        row["prompt"] = row["prompt"].removesuffix(config.prompt_suffix) + config.prompt_suffix
    found = found if as_format_1 else with_rejected(found, raw, columns, config.seed)
    if function and found:
        found = with_raw_columns(found, raw)
        others += [name for name in found[0] if name in function.parameters and name not in (*PAIR_COLUMNS, *others)]
    return Source(found, others)


def as_given(row: Row) -> Row:
    """The pair that a row already holds."""
    # JSON has no NaN, which is the one value that differs from itself.
    pair = {name: row[name] if row[name] == row[name] else None for name in PAIR_COLUMNS if name in row}
    return {**pair, "prompt_row": row["source_row"]}
