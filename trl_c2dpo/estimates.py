"""Means with 95% intervals. Each prompt is one observation, so both the choice of prompts and the sampling count."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, stdev

Groups = Sequence[Sequence[float]]  # For each prompt, a value per sample.
FEWEST_EQUAL = 6  # a coin falls the same way this often in under 5% of tries


@dataclass(frozen=True)
class Estimate:
    """The mean needs one prompt, and the rest two."""

    mean: float | None = None
    standard_error: float | None = None
    interval: list[float] | None = None

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.is_above_zero or self.is_below_zero

    @property
    def is_above_zero(self) -> bool:
        return self.interval is not None and self.interval[0] > 0

    @property
    def is_below_zero(self) -> bool:
        return self.interval is not None and self.interval[1] < 0

    def __format__(self, form: str) -> str:
        if self.mean is None:
            return "unknown"
        bounds = self.interval
        return format(self.mean, form) + (f" (95%: {bounds[0]:{form}} to {bounds[1]:{form}})" if bounds else "")

    def as_json(self, name: str) -> dict[str, object]:
        return {name: self.mean, f"{name}_standard_error": self.standard_error, f"{name}_interval": self.interval}


def by_prompt(values: Sequence[float | None], samples: int) -> Groups:
    """Group values that come prompt by prompt, leaving out each None and each prompt that has nothing else."""
    groups = ([v for v in values[i : i + samples] if v is not None] for i in range(0, len(values), samples))
    return [group for group in groups if group]


def mean_estimate(groups: Groups) -> Estimate:
    """With Student's interval."""
    means = [fmean(group) for group in groups]
    if len(means) < 2:
        return Estimate(means[0] if means else None)
    mean, error = fmean(means), stdev(means) / math.sqrt(len(means))
    half_width = _student(len(means) - 1) * error
    return Estimate(mean, error, [mean - half_width, mean + half_width])


def paired_difference(first: Mapping[int, float], second: Mapping[int, float]) -> Estimate:
    """`first` less `second`, each a score by prompt, over the prompts that both have."""
    differences = [first[prompt] - second[prompt] for prompt in first if prompt in second]
    estimate = mean_estimate([[difference] for difference in differences])
    # A few differences that happen to be equal have no spread, but are no proof: a coin does that too.
    is_by_chance = estimate.standard_error == 0 and len(differences) < FEWEST_EQUAL
    return Estimate(estimate.mean) if is_by_chance else estimate


def rate_estimate(groups: Groups) -> Estimate:
    """For values from 0 to 1, with Wilson's interval, which has a width even when every prompt is won."""
    estimate = mean_estimate(groups)
    rate, error = estimate.mean, estimate.standard_error
    if rate is None or error is None:
        return estimate
    # The effective sample size: the coin flips that would give this standard error, at most one per comparison.
    size = min(rate * (1 - rate) / error**2, sum(map(len, groups))) if error else len(groups)
    weight = _student(len(groups) - 1) ** 2 / size
    half_width = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    low, high = ((rate + weight / 2 + side * half_width) / (1 + weight) for side in (-1, 1))
    return replace(estimate, interval=[max(0.0, min(low, rate)), min(1.0, max(high, rate))])


def _student(freedom: int) -> float:
    """The 97.5th percentile of Student's t, to 0.2%, by its Cornish-Fisher expansion."""
    if freedom <= 3:
        return (12.706, 4.303, 3.182)[freedom - 1]
    z = NormalDist().inv_cdf(0.975)
    terms = z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return sum(term / freedom**power for power, term in enumerate(terms))
