"""The trainer of `trl-c2dpo reward`: resumable, and checked on held-out pairs at its end."""

from dataclasses import asdict
from typing import cast

import torch
from datasets import Dataset
from trl import RewardConfig

from .. import data
from ..data.columns import Row
from ..data.preparation import text_only
from ..data.skips import SkipLists
from ..data.sources import Data
from ..evaluation.displacement import unseen_rows
from ..forward.rows import measure_rows
from ..rewards.agreement import agreement
from ..rewards.proxy_trainer import ProxyTrainer
from ..runs.resumable import ResumableTrainer
from ..system.files import write_json
from ..system.models import inference, text_tokenizer, training_precision

SIDES = ("chosen_ids", "rejected_ids")


class Trainer(ResumableTrainer, ProxyTrainer):
    data_columns = (*SIDES, "margin")

    def __init__(
        self,
        args: RewardConfig,
        train: Data,
        held_out: Data | None,
        columns: dict[str, str] | str | None,
        skip_lists: SkipLists,
        **model: object,
    ) -> None:
        """`train` and `held_out` are raw rows."""

        def pairs(rows: Data, name: str) -> Data:
            seed = args.seed if args.data_seed is None else args.data_seed
            rows = text_only(rows, "`reward`")
            with args.main_process_first():
                return data.standardize(rows, columns=columns, name=name, output_dir=skip_lists, seed=seed)

        train, held_out = pairs(train, "train"), None if held_out is None else pairs(held_out, "eval")
        super().__init__(args=args, train_dataset=train, eval_dataset=held_out, **model)
        self.skip_lists, self.as_pairs = skip_lists, pairs

    def hold_out(self, rows: Dataset) -> None:
        tokenizer, args = text_tokenizer(self.processing_class), cast(RewardConfig, self.args)
        self.eval_dataset = cast(Dataset, self._prepare_dataset(self.as_pairs(rows, "eval"), tokenizer, args, "eval"))

    def write_training_report(self) -> None:
        """Count pair by pair. TRL's `eval_accuracy` is a mean over batches, and takes a tie for a miss."""

        def score(rows: list[Row]) -> torch.Tensor:
            with training_precision(self.accelerator):
                return self.model(**self._prepare_inputs(self.data_collator(rows))).logits.float().view(2, -1).T

        if self.sigterm.cut_short or not isinstance(self.eval_dataset, Dataset):
            return
        pairs = self.eval_dataset.select_columns(list(SIDES))
        if not (positions := unseen_rows(pairs, self.train_dataset)):
            return
        with inference(self.model):
            chosen, rejected = zip(
                *measure_rows(pairs, positions, self.args.eval_batch_size, score, "Held-out pairs"), strict=True
            )
        first, second = ([len(ids) for ids in pairs.select(positions)[side]] for side in SIDES)
        found = agreement(chosen, rejected, first, second, held_out=True)
        if self.args.should_save:
            write_json(self.run_dir / "reward_check.json", asdict(found), 1)
        if self.is_world_process_zero():
            print(
                f"Held-out accuracy: {found.accuracy:.1%} of {found.pairs:,} pairs. "
                f"The reward's correlation with length is {found.length_correlation:+.2f}."
            )
