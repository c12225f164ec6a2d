"""Preference pairs from a model's samples and a gold reward: the low, high and mix sets of the fDPO paper."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .. import data
from ..data.columns import Row
from ..data.messages import is_blank
from ..generation import rollout
from ..generation.rollout import Exchange, Rollout
from ..generation.sampling import seed_for
from ..generation.served import ServedModel
from ..rewards.reward import Reward
from ..rewards.scores import Cut, Score
from ..system.models import Model, ProcessingClass, position_limit

# What the model is shown. A pair keeps these columns of its source.
PROMPT_COLUMNS = ("prompt", "tools", "chat_template_kwargs")
# What did not fit the reward model: one column for each field of `Cut`.
CUT_COLUMNS = ("prompt_tokens_cut", "reply_tokens_cut", "judged")


@dataclass(frozen=True)
class PairRequest:
    """A pair to make: the best of `samples` completions against another. With no samples, the row's own pair."""

    row: Row
    quality: str
    samples: int


def plan(rows: Sequence[Row], quality: str, best_of: int, sampled_share: float, seed: int) -> list[PairRequest]:
    """Decide at random which rows get a sampled pair and, for `mix`, which half of those is of high quality."""
    sampled = random.Random(seed).sample(range(len(rows)), round(sampled_share * len(rows)))
    qualities = {i: ("low", "high")[n % 2] if quality == "mix" else quality for n, i in enumerate(sampled)}
    samples = {"given": 0, "low": 2, "high": best_of}
    return [PairRequest(row, kind := qualities.get(i, "given"), samples[kind]) for i, row in enumerate(rows)]


class Candidate(NamedTuple):
    exchange: Exchange
    cut_off: bool = False


@dataclass
class LocalModel:
    model: Model
    processing_class: ProcessingClass

    def draw(self, rows: Sequence[Row], seeds: Sequence[int], kwargs: Mapping[str, object]) -> list[Rollout]:
        distinct = {row["source_row"]: row for row in rows}
        encoded = rollout.encode(self.processing_class, [*distinct.values()], position_limit(self.model.config))
        prompts = dict(zip(distinct, encoded, strict=True))
        return rollout.draw(self.model, self.processing_class, [prompts[x["source_row"]] for x in rows], seeds, kwargs)


@dataclass
class PairMaker:
    policy: LocalModel | ServedModel
    reward: Reward
    generation_kwargs: Mapping[str, object]
    seed: int

    def make(self, requests: Sequence[PairRequest]) -> list[Row | None]:
        """A pair for each request, or None where no sample scored below another."""
        candidates = self._candidates(requests)
        rivals = [[one.exchange for one in own] for own in candidates]
        processing_class = self.policy.processing_class if isinstance(self.policy, LocalModel) else None
        scores = rollout.score(self.reward, [request.row for request in requests], rivals, processing_class)
        return [self._pair(*one) for one in zip(requests, candidates, scores, strict=True)]

    def _candidates(self, requests: Sequence[PairRequest]) -> list[list[Candidate]]:
        """Each request's completions. Blank samples are left out."""
        draws = [(i, n) for i, request in enumerate(requests) for n in range(request.samples)]
        seeds = [seed_for(self.seed, requests[i].row["source_row"], n) for i, n in draws]
        drawn = self.policy.draw([requests[i].row for i, _ in draws], seeds, self.generation_kwargs)
        candidates = [
            [
                Candidate(Exchange(request.row["prompt"], request.row[side]))
                for side in ("chosen", "rejected")
                if not request.samples
            ]
            for request in requests
        ]
        for (i, _), one in zip(draws, drawn, strict=True):
            if not is_blank(one.exchange.completion):
                candidates[i].append(Candidate(one.exchange, not one.sample.ended))
        return candidates

    def _pair(self, request: PairRequest, candidates: list[Candidate], scores: list[Score]) -> Row | None:
        if request.samples:  # a function may leave some unscored
            candidates = [one for one, score in zip(candidates, scores, strict=True) if score.given is not None]
            scores = [score for score in scores if score.given is not None]
        if not candidates:
            return None
        rng = random.Random(seed_for(self.seed, request.row["source_row"]))
        picked = data.pick_pair([score.value for score in scores], rng) if request.samples else (0, 1)
        if picked is None:
            return None
        best, other = picked
        prompt, chosen, rejected = rollout.with_one_prompt(candidates[best].exchange, candidates[other].exchange)
        cut = Cut.worst([scores[best].cut, scores[other].cut])
        return {
            **{name: request.row[name] for name in PROMPT_COLUMNS if name in request.row},
            "prompt": prompt,
            "chosen": chosen,
            "rejected": rejected,
            "score_chosen": scores[best].given,
            "score_rejected": scores[other].given,
            "chosen_cut_off": candidates[best].cut_off,
            "quality": request.quality,
            "prompt_row": request.row["source_row"],
            **dict(zip(CUT_COLUMNS, (cut.prompt, cut.completion, cut.judged), strict=True)),
        }
