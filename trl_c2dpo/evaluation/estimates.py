"""Means with 95% intervals. Each prompt is one observation, so both the choice of prompts and the sampling count."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any

Groups = Sequence[Sequence[float]]  # For each prompt, a value per sample.


def by_prompt(values: Sequence[Any], samples: int) -> list[list[Any]]:
    """Group values that come prompt by prompt, leaving out each None and each prompt that has nothing else."""
    groups = ([v for v in values[i : i + samples] if v is not None] for i in range(0, len(values), samples))
    return [group for group in groups if group]


def mean_estimate(name: str, groups: Groups) -> dict[str, Any]:
    """The mean, its standard error and Student's interval, under the keys of results.json."""
    means = [fmean(group) for group in groups]
    mean, error, interval = fmean(means) if means else None, None, None
    if mean is not None and len(means) > 1:
        error = stdev(means) / math.sqrt(len(means))
        reach = _student(len(means) - 1) * error
        interval = [mean - reach, mean + reach]
    return {name: mean, f"{name}_standard_error": error, f"{name}_interval": interval}


def rate_estimate(name: str, groups: Groups) -> dict[str, Any]:
    """The same for values from 0 to 1, with Wilson's interval, which is honest even when every prompt is won."""
    estimate = mean_estimate(name, groups)
    rate, error = estimate[name], estimate[f"{name}_standard_error"]
    if error is not None:
        # As many coin flips as would give this standard error, but no more than there were comparisons.
        flips = min(rate * (1 - rate) / error**2, sum(map(len, groups))) if error else len(groups)
        weight = _student(len(groups) - 1) ** 2 / flips
        reach = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
        low, high = ((rate + weight / 2 + side * reach) / (1 + weight) for side in (-1, 1))
        estimate[f"{name}_interval"] = [max(0.0, min(low, rate)), min(1.0, max(high, rate))]
    return estimate


def _student(freedom: int) -> float:
    """The 97.5th percentile of Student's t, to 0.2%, by its Cornish-Fisher expansion."""
    if freedom <= 3:
        return (12.706, 4.303, 3.182)[freedom - 1]
    z = NormalDist().inv_cdf(0.975)
    terms = z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return sum(term / freedom**power for power, term in enumerate(terms))
