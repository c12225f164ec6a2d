"""Choosing the held-out prompts to sample for."""

import logging
import random
from collections.abc import Collection, Iterable
from typing import cast

from datasets import Dataset

from .. import data
from ..data.columns import Row
from ..data.preparation import text_only
from ..data.sources import Data
from ..errors import InputError
from ..generation.prompt_rows import with_raw_columns, with_rejected
from ..report.runs import is_run
from ..rewards.functions import names_function
from .config import EvaluationConfig
from .trained_prompts import prompt_key

logger = logging.getLogger(__name__)


def read_prompts(config: EvaluationConfig, raw: Data | None = None, trained: Collection[str] = ()) -> list[Row]:
    """From `raw`, or else from the config's data set. `trained` has the `prompt_key` of those to leave out."""
    if not config.dataset_name:
        return []
    if raw is None:
        raw = data.load(
            config.dataset_name, config.dataset_split, config=config.dataset_config, data_dir=config.dataset_data_dir
        )
    raw = text_only(raw, "`evaluate`")
    columns = data.parse_columns(config.dataset_columns)
    name = "prompts" if is_run(config.output_dir) else "eval"  # a run has a skipped_eval.jsonl of its own
    rows = cast(Dataset, data.standardize(raw, "prompts", columns=columns, name=name, output_dir=config.output_dir))
    prompts = choose_prompts(rows, config.max_prompts, config.seed, trained)
    if not prompts:
        raise InputError(f"{config.dataset_name} has no prompts{' that are not trained on' if trained else ''}.")
    if not config.baseline and not all(row.get("chosen") for row in prompts):
        raise InputError(f"Prompts in {config.dataset_name} have no chosen reply to compare with. Give --baseline.")
    logger.info(f"Evaluating on {len(prompts):,} distinct prompts of {len(rows):,} rows.")
    prompts = with_rejected(prompts, raw, columns, config.seed)
    return with_raw_columns(prompts, raw) if names_function(config.gold_reward_model) else prompts


def choose_prompts(rows: Iterable[Row], most: int, seed: int, left_out: Collection[str] = ()) -> list[Row]:
    """Up to `most` rows (0 is no limit) with distinct prompts: a seeded choice, or the first of a stream.

    Data sets often repeat a prompt with other completions. Counting it twice would make the intervals too narrow.
    """
    if isinstance(rows, Dataset):
        rows = map(rows.with_format(None).__getitem__, random.Random(seed).sample(range(len(rows)), len(rows)))
    chosen: dict[str, Row] = {}
    for row in rows:
        if (key := prompt_key(row)) not in left_out:
            chosen.setdefault(key, row)
        if most and len(chosen) == most:
            break
    return sorted(chosen.values(), key=lambda row: row.get("source_row", 0))
