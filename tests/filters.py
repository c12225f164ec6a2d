"""A reward for tests: the data's replies score 0, and a sample scores as its row is told to."""

import zlib

import tiny

from trl_c2dpo import FilteredDPOCallback

ROWS = tiny.pairs(24)
REPLIES = {row[side] for row in ROWS for side in ("chosen", "rejected")}
SHORT = {"max_new_tokens": 4}


def reward_of(score_sample):
    def reward(prompts, completions, source_row, **columns):
        return [
            0.0 if text in REPLIES else score_sample(row, text)
            for row, text in zip(source_row, completions, strict=True)
        ]

    return reward


def callback(score_sample, **options):
    return FilteredDPOCallback(reward_of(score_sample), **{"generation_kwargs": SHORT, **options})


def by_text(row, text):
    """Drops about a quarter of the pairs, and which ones depends on what was sampled."""
    return float(zlib.crc32(text.encode()) % 4 == 0)
