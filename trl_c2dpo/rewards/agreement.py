"""Checking a reward against the data's own labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Agreement:
    """How a reward ranks labelled pairs.

    Attributes:
        accuracy: The share of pairs whose chosen completion scores higher. A tie counts as half.
        length_correlation: The correlation between a completion's lead in score and its lead in length, within pairs.
        p_value: The chance that a coin would get as few of the untied pairs right.
        held_out: Whether the pairs are from the eval set, and not from the training set.
    """

    pairs: int
    accuracy: float
    length_correlation: float
    p_value: float
    worse_than_chance: bool
    held_out: bool

    def __str__(self) -> str:
        warning = f" That is worse than chance (p = {self.p_value:.1g})." if self.worse_than_chance else ""
        caveat = "" if self.held_out else " A proxy that was trained on them does worse on new replies."
        return (
            f"The reward agrees with the labels on {self.accuracy:.1%} of {self.pairs:,} "
            f"{'held-out' if self.held_out else 'training'} pairs.{warning}{caveat} "
            f"Its correlation with length is {self.length_correlation:+.2f}."
        )


def agreement(
    chosen_scores: Sequence[float],
    rejected_scores: Sequence[float],
    chosen_lengths: Sequence[int],
    rejected_lengths: Sequence[int],
    held_out: bool = False,
) -> Agreement:
    lead = np.subtract(chosen_scores, rejected_scores, dtype=float)
    longer = np.subtract(chosen_lengths, rejected_lengths, dtype=float)
    lead, longer = lead[~np.isnan(lead)], longer[~np.isnan(lead)]  # pairs that a function did not score
    right, wrong = int((lead > 0).sum()), int((lead < 0).sum())
    n = right + wrong
    log_terms = [math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) for k in range(right + 1)]
    p_value = min(1.0, math.fsum(math.exp(term - n * math.log(2)) for term in log_terms))
    # Not centred: each pair counts in both orders, so the means are zero.
    scale = float(np.linalg.norm(lead) * np.linalg.norm(longer))
    return Agreement(
        pairs=len(lead),
        accuracy=0.5 + (right - wrong) / (2 * max(1, len(lead))),
        length_correlation=float(lead @ longer) / scale if scale else 0.0,
        p_value=p_value,
        worse_than_chance=p_value < 0.01,
        held_out=held_out,
    )
