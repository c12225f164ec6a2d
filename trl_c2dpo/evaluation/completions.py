"""Statistics of sampled completions that need no judge."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypedDict

from ..generation.next_token import SamplingSettings
from ..generation.rollout import Rollout

NGRAM = 4


class CompletionStats(TypedDict):
    """Means that show degeneration."""

    length: float | None  # in tokens, without the end of sequence
    ended: float  # the share that stopped before the length limit
    repetition: float


def repetition(ids: Sequence[object]) -> float:
    """The share of a completion's token 4-grams that repeat an earlier one."""
    grams = [tuple(ids[i : i + NGRAM]) for i in range(len(ids) - NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def describe(rollouts: Sequence[Rollout]) -> CompletionStats:
    """Where there are no tokens, as from a served model, repetition is counted in words."""
    lengths = [one.length for one in rollouts if one.length is not None]
    return {
        "length": fmean(lengths) if lengths else None,
        "ended": fmean(one.sample.ended for one in rollouts),
        "repetition": fmean(repetition(one.sample.ids or one.sample.text.split()) for one in rollouts),
    }


def settings_for_kl(generation_kwargs: Mapping[str, object] | None) -> dict[str, int] | None:
    """How to draw further samples for the KL, or None if those drawn with `generation_kwargs` will do.

    The mean log-ratio is the KL only over the model's own distribution, with no temperature, top-k or top-p.
    """
    settings = SamplingSettings.of(generation_kwargs)
    plain = {"max_new_tokens": settings.max_new_tokens}
    return None if settings == SamplingSettings.of(plain) else plain
