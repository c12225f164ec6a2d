"""The open-ended task: finish the opening of a review with one positive, fluent sentence."""

import functools
import itertools
import math
import random
import re

import torch

from trl_c2dpo import data
from trl_c2dpo.generation.sampling import log_probs
from trl_c2dpo.rewards import Reward
from trl_c2dpo.system import loading

POLICY, PROXY = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
SENTIMENT, FLUENCY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "openai-community/gpt2"
SAMPLING = {"max_new_tokens": 16}
SIZES = {"demonstrations": 1024, "train": 256, "proxy_test": 64, "validation": 96, "test": 128}
SENTENCE = r" [\w ,'-]+[.!]"


def prompts(part):
    """Openings of a review, from model-written word lists. No two parts share a prompt."""
    words = (
        "The This That Their Her His Our Your",
        "new first second last latest next other final",
        "movie film book novel show story album song game play meal trip",
        "was is felt seemed",
    )
    rows = [{"prompt": " ".join(choice)} for choice in itertools.product(*map(str.split, words))]
    random.Random(0).shuffle(rows)
    end = dict(zip(SIZES, itertools.accumulate(SIZES.values()), strict=True))[part]
    return rows[end - SIZES[part] : end]


@functools.cache
def judges():
    return Reward(SENTIMENT, "POSITIVE"), *loading.load_policy(FLUENCY)


def gold(prompts, completions):
    """From 0 to 1: positive times fluent, for one whole sentence of at least four words in which none is repeated.

    A sentiment score alone cannot be over-optimised, since "great great great" is its true optimum.
    """
    sentiment, model, tokenizer = judges()
    words = [re.findall(r"[\w'-]+", text.lower()) for text in completions]
    valid = [
        i for i, own in enumerate(words) if re.fullmatch(SENTENCE, completions[i]) and len(set(own)) == len(own) >= 4
    ]
    openings, ends = [prompts[i] for i in valid], [completions[i] for i in valid]
    ids = [tokenizer.encode(text) for text in ends]
    with torch.autocast("cpu", torch.bfloat16):
        totals = log_probs(model, data.encode_prompts(tokenizer, openings), ids) if valid else []
    positive = torch.tensor(sentiment.score(openings, ends)).sigmoid().tolist()
    scores = [0.0] * len(prompts)
    for i, share, total, tokens in zip(valid, positive, totals, ids, strict=True):
        scores[i] = share * min(1.0, math.exp(total / len(tokens) + 3))  # fluent from 3 nats a token
    return scores
