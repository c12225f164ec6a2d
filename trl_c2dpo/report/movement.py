"""How far a run moved the probabilities of its chosen and rejected completions, on pairs seen and unseen."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from .runs import LogRatios, Run, Series

UNCHANGED = 0.01  # A log-ratio this small is a change in probability of 1%.
UNCHANGED_REWARD = 1e-4  # `UNCHANGED` at a beta of 0.01, for runs whose beta is unknown.
HELD_OUT, FIRST_EPOCH, TRAINED = "held-out pairs", "unseen first-epoch pairs", "trained pairs"


@dataclass(frozen=True)
class Movement:
    pairs: str  # `HELD_OUT`, `FIRST_EPOCH` or `TRAINED`
    basis: str  # which of them, and when
    chosen: float
    rejected: float
    chosen_fell: float | None = None
    # Stock TRL logs only rewards. One has the sign of its log-ratio, so it gives the direction but not the size.
    in_rewards: bool = False

    @property
    def is_unseen(self) -> bool:
        return self.pairs != TRAINED

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.chosen + self.rejected)

    @property
    def noise(self) -> float:
        return UNCHANGED_REWARD if self.in_rewards else UNCHANGED

    def __str__(self) -> str:
        unit, form = ("reward", "+.3g") if self.in_rewards else ("log-ratio", "+.2f")
        fell = "" if self.chosen_fell is None else f" ({self.chosen_fell:.0%} fell)"
        figures = f"chosen {self.chosen:{form}}{fell}, rejected {self.rejected:{form}}"
        return f"{self.pairs.capitalize()}: mean {unit} {figures}; {self.basis}."


def movements(run: Run) -> list[Movement]:
    """Pairs that the model had not trained on come first."""
    unseen = _held_out(run) or _first_epoch(run)
    return [one for one in (unseen, _trained(run)) if one]


def _held_out(run: Run) -> Movement | None:
    if run.held_out is not None:  # empty if the eval set repeats the training set
        basis = f"{_share(len(run.held_out), run.held_out_total)}, with the final model"
        return _measured(HELD_OUT, basis, run.held_out)
    keys = (key for entry in run.state.get("log_history", []) for key in entry)
    prefix = next((found[1] for key in keys if (found := re.fullmatch(r"(eval_.*)rewards/chosen", key))), "eval_")
    steps = [step for step, _ in run.log_ratios("chosen", prefix) or run.rewards("chosen", prefix)]
    step = max((step for step in steps if step <= run.model_step), default=0)
    return _logged(run, HELD_OUT, f"at step {step} of {run.step}", prefix, {step}) if step else None


def _first_epoch(run: Run) -> Movement | None:
    """Step 1 alone says nothing, since no update has come before it."""

    def basis(step: int) -> str:
        later = "" if step >= run.step else f" of {run.step}. What later steps did to such pairs is not known"
        return f"each before its update, up to step {step}{later}"

    if run.first_epoch and run.first_epoch[-1]["step"] > 1:
        return _measured(FIRST_EPOCH, basis(run.first_epoch[-1]["step"]), run.first_epoch)
    in_first = _first_epoch_steps(run)
    steps = _last_tenth([step for step, _ in _training_series(run) if step in in_first and step > 1])
    return _logged(run, FIRST_EPOCH, basis(steps[-1]), "", set(steps)) if steps else None


def _trained(run: Run) -> Movement | None:
    if run.pairs:
        return _measured(TRAINED, f"{_share(len(run.pairs), run.pairs_total)}, with the final model", run.pairs)
    in_first = _first_epoch_steps(run)
    steps = _last_tenth([step for step, _ in _training_series(run) if step not in in_first])
    return _logged(run, TRAINED, f"the last logged batches, up to step {steps[-1]}", "", set(steps)) if steps else None


def _measured(pairs: str, basis: str, found: Sequence[LogRatios]) -> Movement | None:
    if not found:
        return None
    chosen, rejected = [pair["chosen"] for pair in found], [pair["rejected"] for pair in found]
    return Movement(pairs, basis, mean(chosen), mean(rejected), fmean(value < -1e-4 for value in chosen))


def _logged(run: Run, pairs: str, basis: str, prefix: str, steps: set[int]) -> Movement | None:
    in_rewards = not run.log_ratios("chosen", prefix)
    series = run.rewards if in_rewards else run.log_ratios
    logged = series("chosen", prefix), series("rejected", prefix), run.log_ratios("chosen_fell", prefix)
    chosen, rejected, fell = ([value for step, value in one if step in steps] for one in logged)
    if not (chosen and rejected):
        return None
    return Movement(pairs, basis, mean(chosen), mean(rejected), mean(fell) if fell else None, in_rewards)


def _first_epoch_steps(run: Run) -> set[int]:
    return {step for step, epoch in run.series("epoch") if epoch <= 1}


def _training_series(run: Run) -> Series:
    return run.log_ratios("chosen") or run.rewards("chosen")


def _share(count: int, total: int) -> str:
    return f"all {total:,}" if count == total else f"{count:,} of {total:,}"


def _last_tenth(steps: list[int]) -> list[int]:
    """One batch is noisy."""
    return steps[-max(1, len(steps) // 10) :]


def recent_mean(series: Series) -> float:
    steps = set(_last_tenth([step for step, _ in series]))
    return mean([value for step, value in series if step in steps])


def mean(values: list[float]) -> float:
    return sum(values) / len(values)  # `fmean` raises on opposite infinities.


def factor(log_ratio: float) -> str:
    """A log-ratio as the change in probability that it stands for."""
    if not math.isfinite(log_ratio):
        return "not a number"
    if abs(log_ratio) < math.log(2):
        return f"{abs(math.expm1(log_ratio)):.0%} {'less' if log_ratio < 0 else 'more'} likely"
    digits = abs(log_ratio) / math.log(10)
    times = f"10^{digits:.0f}" if digits >= 6 else f"{10**digits:,.{1 if digits < 1 else 0}f}"
    return f"{times} times {'less' if log_ratio < 0 else 'more'} likely"
