"""`displacement.json`: how far the trained model has moved the probabilities of pairs, trained on and not."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..data import as_text
from ..data.columns import Row
from ..data.messages import Text
from ..data.sources import Data
from ..objective import Objective
from ..report.runs import FirstSight
from ..system import ranks
from ..system.files import write_json

VERSION = 1
MOST_PAIRS, FEWEST_PAIRS = 512, 64


def rows_to_measure(positions: Sequence[int], pairs_trained: int) -> list[int]:
    """A tenth as many as the run trained on, which adds about 2% to its time."""
    count = min(len(positions), pairs_trained, MOST_PAIRS, max(pairs_trained // 10, FEWEST_PAIRS))
    return sorted(random.Random(0).sample(positions, count))


def unseen_rows(held_out: Dataset, train: Data) -> list[int]:
    """The positions of the held-out pairs that the training set lacks, going by prompt and chosen completion."""
    tokens: list[str] = [
        name for name in ("prompt_ids", "chosen_ids", "responses_ids") if name in held_out.column_names
    ]
    columns = tokens or ["prompt", "chosen", "rejected"]  # rows with images are tokenized batch by batch

    def keys(dataset: Dataset) -> Iterator[int]:
        for table in dataset.select_columns(columns).with_format("arrow").iter(1024):
            yield from map(hash, zip(*(map(_hashable, x.to_numpy()) for x in table.columns), strict=True))

    trained = set(keys(train)) if isinstance(train, Dataset) and set(columns) <= set(train.column_names) else set()
    return [position for position, key in enumerate(keys(held_out)) if key not in trained]


def _hashable(cell: object) -> object:
    is_tokens = isinstance(cell, np.ndarray) and cell.dtype != object
    return np.asarray(cell, np.int64).tobytes() if is_tokens else repr(np.asarray(cell).tolist())


class FirstEpoch:
    """The log-ratios of the first epoch's latest pairs, from before the model trained on them."""

    def __init__(self, saved: Sequence[FirstSight] = ()) -> None:
        self.saved = list(saved)
        self.batches: deque[tuple[int, Tensor]] = deque(maxlen=MOST_PAIRS)

    def add(self, step: int, log_ratios: Tensor) -> None:
        self.batches.append((step, log_ratios.detach()[:, :2]))

    def pairs(self) -> list[FirstSight]:
        """Those of the last quarter of its steps so far. Every rank must call this."""
        own = [(step, *pair) for step, ratios in self.batches for pair in ratios.tolist()]
        found = sorted((pair for share in ranks.gather(own) for pair in share), key=lambda pair: pair[0])
        pairs = self.saved + [FirstSight(step=step, chosen=first, rejected=second) for step, first, second in found]
        return [pair for pair in pairs[-MOST_PAIRS:] if pair["step"] > 0.75 * pairs[-1]["step"]]


def describe_pairs(
    dataset: Dataset,
    positions: Sequence[int],
    log_ratios: Sequence[Sequence[float]],
    tokenizer: PreTrainedTokenizerBase,
) -> list[dict[str, object]]:
    pairs = []
    for position, (chosen, rejected, *_) in zip(positions, log_ratios, strict=True):
        row = dataset[position]
        texts = {f"{part}_text": as_text(text) for part, text in _texts(row, tokenizer).items()}
        pairs.append({"row": int(row.get("source_row", position)), "chosen": chosen, "rejected": rejected, **texts})
    return pairs


def measure_displacement(
    train: Data,
    trained: Sequence[int],
    pairs_trained: int,
    held_out: Sequence[Dataset],
    log_ratios: Callable[[Dataset, list[int]], list[list[float]]],
    tokenizer: PreTrainedTokenizerBase,
) -> dict[str, object]:
    """Some of the pairs at the positions `trained`, and as many held-out ones. Every rank must call this."""

    def measure(dataset: Dataset, positions: list[int]) -> list[dict[str, object]]:
        return describe_pairs(dataset, positions, log_ratios(dataset, positions), tokenizer) if positions else []

    pairs = measure(cast(Dataset, train), rows_to_measure(trained, pairs_trained))
    found: dict[str, object] = {"pairs_total": len(trained), "pairs": pairs}
    if held_out:
        unseen = ranks.on_main(lambda: [(i, x) for i, one in enumerate(held_out) for x in unseen_rows(one, train)])
        chosen = [unseen[n] for n in rows_to_measure(range(len(unseen)), max(pairs_trained, FEWEST_PAIRS))]
        parts = [measure(one, [x for owner, x in chosen if owner == i]) for i, one in enumerate(held_out)]
        found |= {"held_out_total": len(unseen), "held_out": [pair for part in parts for pair in part]}
    return found


def write_displacement(output_dir: Path, step: int, objective: Objective, found: Mapping[str, object]) -> None:
    settings = {name: getattr(objective, name) for name in ("beta", "c2_lambda", "c2_constraint", "c2_norm")}
    content = {"step": step, **settings, "loss_type": objective.loss_types, **found}
    write_json(output_dir / "displacement.json", content, VERSION)


def _texts(row: Row, tokenizer: PreTrainedTokenizerBase) -> dict[str, Text]:
    """The prompt, chosen and rejected of a prepared row, even if it is a list or came as tokens alone."""
    if "responses" in row and "chosen_ids" not in row and "chosen" not in row:
        return {"prompt": row["prompt"], "chosen": row["responses"][0], "rejected": row["responses"][-1]}
    return {
        part: row[part] if part in row else str(tokenizer.decode(row.get(f"{part}_ids", []), skip_special_tokens=True))
        for part in ("prompt", "chosen", "rejected")
    }
