"""Algorithm 1 of the fDPO paper over a whole run: each epoch's pairs, the run's length, and what a resume needs.

`plan` is the algorithm's loop body. `decide.py` has the sampling, the scoring and the rule.
"""

import dataclasses
import logging
import math
from pathlib import Path
from typing import NamedTuple

from datasets import Dataset
from transformers import TrainingArguments

from ..errors import InputError, RunError
from ..report.degeneration import cut_off_drops
from ..rewards.scores import NO_SCORES, CutCounts, mean_score
from ..system import ranks
from ..system.files import read_json, write_json
from . import records
from .decide import Filter
from .schedule import Epoch

logger = logging.getLogger(__name__)

EPOCHS_FILE = "fdpo/epochs.json"


class RunLength(NamedTuple):
    steps: int
    epochs: int


class StartingPoint(NamedTuple):
    epoch: int
    skipped_batches: int
    length: RunLength  # if no more pairs are dropped


class EpochPlan(NamedTuple):
    dataset: Dataset | None  # None if too few pairs are left to go on
    metrics: dict[str, float]  # of the filter pass, if there was one


class FilteredEpochs:
    """The filter's state during one call of `train`. Every rank makes each call."""

    def __init__(self, filter: Filter, args: TrainingArguments) -> None:
        self.filter, self.callback, self.args = filter, filter.callback, args
        if args.max_steps <= 0 and self.callback.start_epoch >= args.num_train_epochs:
            raise InputError(
                f"The filter would start at epoch {self.callback.start_epoch}, after the last. Lower that."
            )
        self.run_dir = Path(str(args.output_dir))
        self.epochs: list[Epoch] = []
        self.kept = self.last_trained = list(range(len(filter.dataset)))
        self.pairs_trained = 0
        self.unfiltered = RunLength(0, 0)

    # Before the first epoch.

    def start(self, checkpoint: Path | None, held_out: Dataset | None) -> None:
        """Take up a checkpoint's state, or else check the reward against the data's labels."""
        if checkpoint:
            self._restore(checkpoint)
        agreement = None if checkpoint else self.filter.check_reward(held_out)
        if agreement and not agreement.pairs:
            raise RunError(NO_SCORES)
        if agreement and agreement.worse_than_chance:
            raise RunError(
                f"{agreement} Nothing was filtered. Check the reward's sign and `label`, "
                "and that chosen and rejected are not swapped."
            )
        ranks.on_writers(self.args.should_save, lambda: records.mirror(checkpoint, self.run_dir))
        ranks.on_writers(self.args.should_save, lambda: records.upgrade(self.run_dir))
        if agreement:
            if ranks.rank() == 0:
                print(agreement)
            path, content = self.run_dir / "fdpo/reward_check.json", dataclasses.asdict(agreement)
            content["reward"] = ranks.on_main(self.callback.reward.identity)
            ranks.on_writers(self.args.should_save, lambda: write_json(path, content, records.VERSION))
        self.callback.has_trainer = True

    def _restore(self, checkpoint: Path) -> None:
        if not (checkpoint / EPOCHS_FILE).exists():
            raise InputError(f"{checkpoint} is from a run with no filter. To filter it, pass it as the model.")
        self.epochs = [Epoch(**x) for x in read_json(checkpoint / EPOCHS_FILE, records.VERSION)["epochs"]]
        # A pass that ended the run belongs to no epoch. It is made again, and ends this run too.
        passes = max(len(self.epochs) - self.callback.start_epoch, 0)
        for path in records.decision_files(checkpoint)[:passes][-1:]:
            decisions = records.read_decisions(path)
            self.kept = self.last_trained = [decision.position for decision in decisions if decision.kept]
            if change := self.filter.restore(decisions):
                raise InputError(
                    f"Cannot resume from {checkpoint}: the filter's reward has changed: {change}. Put the reward "
                    "back, or start a new run in another `output_dir`."
                )

    def starting_point(self, step: int, unfiltered: RunLength) -> StartingPoint:
        """Where a run goes on that has taken `step` steps. `unfiltered` is its length with no pair dropped."""
        self.unfiltered = unfiltered
        if not self.epochs:
            return StartingPoint(0, 0, unfiltered)
        epoch, length = self.epochs[-1], self._length()
        if step >= length.steps:
            return StartingPoint(unfiltered.epochs, 0, length)
        if (done := step - epoch.start) >= epoch.steps:
            return StartingPoint(epoch.number + 1, 0, length)
        skipped = 0 if self.args.ignore_data_skip else done * self.args.gradient_accumulation_steps
        return StartingPoint(epoch.number, skipped, length)

    # Each epoch.

    def plan(self, number: int) -> EpochPlan:
        """Filter the pairs that are left, unless this epoch is resumed or comes before `start_epoch`."""
        dataset, metrics = self.filter.dataset, {}
        if self._is_new(number) and number >= self.callback.start_epoch:
            decisions = self.filter.decide(self.kept, number)
            self.kept = [decision.position for decision in decisions if decision.kept]
            ranks.on_writers(self.args.should_save, lambda: records.write_decisions(self.run_dir, decisions))
            ranks.on_writers(self.args.should_save, lambda: records.write_kept(self.run_dir, dataset, self.kept))
            metrics = _summarize(decisions)
            # Data that was smaller than a batch from the start trains for as long as any of it is left.
            batch = self.args.train_batch_size * self.args.world_size
            if len(self.kept) < (batch if len(dataset) >= batch else 1):
                if ranks.rank() == 0:
                    logger.warning(
                        "Training ends before epoch %d: the filter left %d pairs, fewer than one batch of %d. The "
                        "policy's samples beat the other chosen replies. To keep more, raise the margin.",
                        *(number, len(self.kept), batch),
                    )
                return EpochPlan(None, metrics)
        return EpochPlan(dataset.select(self.kept), metrics)

    def begin(self, number: int, step: int, steps: int) -> RunLength:
        """Record that the epoch has `steps` steps. Returns the run's length if no more pairs are dropped."""
        if self._is_new(number):
            self.epochs.append(Epoch(number, step, steps))
        self.last_trained = self.kept
        return self._length()

    def save(self, checkpoint: Path) -> None:
        records.mirror(self.run_dir, checkpoint)
        write_json(checkpoint / EPOCHS_FILE, {"epochs": list(map(vars, self.epochs))}, records.VERSION)

    def _is_new(self, number: int) -> bool:
        return not self.epochs or self.epochs[-1].number < number

    def _length(self) -> RunLength:
        epoch, max_steps = self.epochs[-1], self.args.max_steps
        if max_steps > 0:
            return RunLength(max_steps, epoch.number + math.ceil((max_steps - epoch.start) / epoch.steps))
        return RunLength(epoch.last_step(self.args.num_train_epochs), self.unfiltered.epochs)


def _summarize(decisions: list[records.Decision]) -> dict[str, float]:
    kept, cuts = sum(decision.kept for decision in decisions), CutCounts.of([decision.cut for decision in decisions])
    if cuts and ranks.rank() == 0:
        logger.warning("Filtering before epoch %d: %s Those pairs were kept, not judged.", decisions[0].epoch, cuts)
    cut_off = sum(decision.cut_off and not decision.kept for decision in decisions)
    if (warning := cut_off_drops(cut_off, len(decisions) - kept)) and ranks.rank() == 0:
        logger.warning("Filtering before epoch %d: %s", decisions[0].epoch, warning)
    means = {name: mean_score(getattr(x, f"{name}_reward") for x in decisions) for name in ("sample", "chosen")}
    return {
        "fdpo/kept": kept,
        "fdpo/dropped": len(decisions) - kept,
        "fdpo/dropped_cut_off": cut_off,
        "fdpo/not_judged": sum(not decision.judged for decision in decisions),
        "fdpo/prompts_cut": cuts.prompts_cut,
        "fdpo/replies_cut": cuts.replies_cut,
    } | {f"fdpo/{name}_reward": mean for name, mean in means.items() if mean is not None}
