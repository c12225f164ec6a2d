"""A score, and how much of the text the reward read to give it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

NO_SCORES = "The reward gave None for every reply, so nothing can be judged. It must return numbers."


@dataclass(frozen=True)
class Cut:
    """The tokens that did not fit a reward model. `judged` needs half of the prompt and of the completion left."""

    prompt: int = 0
    completion: int = 0
    judged: bool = True

    @classmethod
    def worst(cls, cuts: Sequence["Cut"]) -> "Cut":
        """The largest cut among completions that are compared."""
        return cls(
            max(cut.prompt for cut in cuts), max(cut.completion for cut in cuts), all(cut.judged for cut in cuts)
        )


@dataclass(frozen=True)
class Score:
    value: float  # NaN if a function gave None
    cut: Cut = Cut()

    @property
    def given(self) -> float | None:
        return None if math.isnan(self.value) else self.value

    @property
    def is_judged(self) -> bool:
        return self.cut.judged and self.given is not None


def mean_score(values: Iterable[float | None]) -> float | None:
    """Over those that the reward gave."""
    given = [value for value in values if value is not None and not math.isnan(value)]
    return fmean(given) if given else None


@dataclass(frozen=True)
class CutCounts:
    """Of `total` comparisons, how many lost some of the prompt, some of a completion, and over half of either."""

    total: int
    prompts_cut: int
    replies_cut: int
    over_half_cut: int

    @classmethod
    def of(cls, cuts: Sequence[Cut]) -> "CutCounts":
        prompts, replies = sum(cut.prompt > 0 for cut in cuts), sum(cut.completion > 0 for cut in cuts)
        return cls(len(cuts), prompts, replies, sum(not cut.judged for cut in cuts))

    def __bool__(self) -> bool:
        return bool(self.prompts_cut or self.replies_cut)

    def __str__(self) -> str:
        return (
            f"The reward's length limit cut the prompt in {self.prompts_cut:,} of {self.total:,} cases and a reply in "
            f"{self.replies_cut:,}. In {self.over_half_cut:,}, it read less than half of one of them."
        )
