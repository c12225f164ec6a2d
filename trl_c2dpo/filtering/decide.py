"""One pass of Algorithm 1 of the fDPO paper, and the checks of its reward."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from datasets import Dataset
from transformers import set_seed

from ..data import as_text
from ..data.columns import Row
from ..data.messages import Text, characters
from ..data.reasoning import in_standard_form
from ..errors import InputError
from ..generation import rollout
from ..generation.rollout import Exchange
from ..generation.sampling import as_completion, continuation, seed_for
from ..generation.shared_policy import SharedPolicy
from ..rewards.agreement import Agreement, agreement
from ..rewards.scores import Cut, Score
from ..system import ranks
from ..system.models import ProcessingClass, position_limit, text_tokenizer
from .callback import FilteredDPOCallback
from .records import Decision, source_columns

CHECKED_PAIRS = 1000  # enough to know the agreement within 3 points
ENOUGH_PAIRS = 100
RESCORED_PAIRS = 16
CLEAR_CHANGE = 0.05  # of the largest score; well above rounding in bf16


def is_kept(chosen: Score, sample: Score, margin: float) -> bool:
    """Algorithm 1's rule. A reward that gave no score, or read too little of the pair, cannot drop it."""
    return sample.value <= chosen.value + margin or not (chosen.is_judged and sample.is_judged)


@dataclass
class Filter:
    """The callback at work on a prepared training set, whose rows `positions` count. Every rank makes each call."""

    callback: FilteredDPOCallback
    dataset: Dataset
    processing_class: ProcessingClass
    shared_policy: Callable[[], contextlib.AbstractContextManager[SharedPolicy]]
    seed: int
    max_length: int | None
    chosen_scores: dict[int, Score] = field(default_factory=dict)

    def __post_init__(self) -> None:
        rollout.require_columns(self.callback.reward, self.dataset.column_names)

    def score(
        self, rows: list[Row], rivals: Sequence[Sequence[Exchange]], known: Sequence[Score | None] = ()
    ) -> list[list[Score]]:
        return rollout.score(self.callback.reward, rows, rivals, self.processing_class, known)

    def check_reward(self, held_out: Dataset | None) -> Agreement:
        """On the `held_out` pairs if there are any, since a proxy may know the training pairs by heart."""
        unseen = None
        if held_out is not None:
            with contextlib.suppress(InputError):  # they lack a column that the reward needs
                unseen = replace(self, dataset=held_out, chosen_scores={}).agreement(are_held_out=True)
        if unseen and (unseen.worse_than_chance or (unseen.accuracy > 0.5 and unseen.pairs >= ENOUGH_PAIRS)):
            return unseen
        trained = self.agreement(are_held_out=False)  # a few pairs cannot show that the reward is backwards
        return unseen if unseen and unseen.pairs and not trained.worse_than_chance else trained

    def agreement(self, are_held_out: bool) -> Agreement:
        def score(mine: list[int]) -> list[tuple[Score, Score, bool, int, int]]:
            rows = self.rows(mine)
            pairs = [self.pair(row) for row in rows]
            scores = self.score(rows, pairs)
            return [
                (
                    first,
                    second,
                    chosen == rollout.first_turn(chosen),
                    characters(chosen.completion),
                    characters(rejected.completion),
                )
                for (first, second), (chosen, rejected) in zip(scores, pairs, strict=True)
            ]

        count = len(self.dataset)
        positions = sorted(random.Random(0).sample(range(count), min(count, CHECKED_PAIRS)))
        with own_randomness(self.seed):
            chosen, rejected, reusable, first, second = zip(*ranks.share_out(positions, score), strict=True)
        self.chosen_scores.update({at: one for at, one, same in zip(positions, chosen, reusable, strict=True) if same})
        return agreement([one.value for one in chosen], [one.value for one in rejected], first, second, are_held_out)

    def decide(self, positions: list[int], epoch: int) -> list[Decision]:
        def draw(mine: list[int]) -> list[tuple[Exchange, bool]]:
            limit = position_limit(policy.model.config)
            prompts = rollout.encode(self.processing_class, self.rows(mine), limit, self.max_length)
            seeds = [seed_for(self.seed, epoch, position) for position in mine]
            kwargs, title = self.callback.generation_kwargs, f"Filtering before epoch {epoch}"
            drawn = rollout.draw(policy.model, self.processing_class, prompts, seeds, kwargs, title)
            return [(one.exchange, one.sample.ended) for one in drawn]

        def judge(mine: list[int]) -> list[tuple[Decision, Score]]:
            rows = self.rows(mine)
            rivals = [(self.rival(row), samples[position][0]) for position, row in zip(mine, rows, strict=True)]
            scores = self.score(rows, rivals, [*map(self.chosen_scores.get, mine)])
            results = []
            for position, row, texts, (chosen, sample) in zip(mine, rows, rivals, scores, strict=True):
                prompt, chosen_text, sample_text = map(as_text, rollout.with_one_prompt(*texts))
                decision = Decision(
                    row=row.get("source_row", position),
                    position=position,
                    epoch=epoch,
                    prompt=prompt,
                    chosen=chosen_text,
                    sample=sample_text,
                    sample_reward=sample.value,
                    chosen_reward=chosen.value,
                    cut_off=not samples[position][1],
                    kept=is_kept(chosen, sample, self.callback.margin),
                    judged=chosen.is_judged and sample.is_judged,
                    prompt_tokens_cut=chosen.cut.prompt,
                    chosen_tokens_cut=chosen.cut.completion,
                    sample_tokens_cut=sample.cut.completion,
                )
                results.append((decision, chosen))
            return results

        with own_randomness(seed_for(self.seed, epoch)):
            with self.shared_policy() as policy:
                samples = dict(zip(positions, policy.share_out(positions, draw), strict=True))
            decisions, scores = zip(*ranks.share_out(positions, judge), strict=True)
        self.chosen_scores.update(zip(positions, scores, strict=True))
        return list(decisions)

    def restore(self, decisions: list[Decision]) -> str | None:
        """Take up the chosen scores of a checkpoint's last pass. Returns what shows that the reward has changed.

        Where the checkpoint does not identify the reward, a few are scored again. The others then are too, in the next
        pass, unless the reward is random: only its stored scores give the same run.
        """
        stored = {
            one.position: Score(one.chosen_reward, Cut(one.prompt_tokens_cut or 0, one.chosen_tokens_cut or 0))
            for one in decisions
        }
        is_model = self.callback.reward.classifier is not None
        if is_model and all(one.prompt_tokens_cut is not None for one in decisions):
            self.chosen_scores = stored
            return None

        def score_twice(mine: list[int]) -> list[tuple[Score, Score] | None]:
            rows = self.rows(mine)
            chosen = [[self.rival(row)] for row in rows]
            first, second = (self.score(rows, chosen) for _ in range(2))
            # Under format 1, a reward read long rows and all but plain messages in another way.
            return [
                None
                if a.cut != Cut()
                or a.given is None
                or (is_model and (row.get("tools") or row.get("chat_template_kwargs")))
                or not _is_one_answer(self.pair(row)[0].completion)
                else (a, b)
                for row, (a,), (b,) in zip(rows, first, second, strict=True)
            ]

        tried = random.Random(0).sample(decisions, min(len(decisions), RESCORED_PAIRS))
        with own_randomness(self.seed):
            scores = ranks.share_out([one.position for one in tried], score_twice)
        found = [(one, *both) for one, both in zip(tried, scores, strict=True) if both]
        if not is_model and any(first != second for _, first, second in found):
            self.chosen_scores = stored
            return None
        tolerance = 1e-4 + CLEAR_CHANGE * np.nanmax([0, *(abs(one.chosen_reward) for one in tried)])
        for one, now, _ in found:
            if abs(now.value - one.chosen_reward) > tolerance:
                return f"the chosen reply of row {one.row} scored {one.chosen_reward:.4g}, and now {now.value:.4g}"
        return None

    def rows(self, positions: list[int]) -> list[Row]:
        names = self.dataset.column_names
        has_text = "chosen" in names or "responses" in names
        completions = (
            [] if has_text else [name for name in names if name in ("chosen_ids", "rejected_ids", "responses_ids")]
        )
        columns = self.dataset.with_format(None, [*source_columns(self.dataset), "prompt_ids", *completions])[
            positions
        ]
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def rival(self, row: Row) -> Exchange:
        """What the row's sample has to beat."""
        return rollout.first_turn(self.pair(row)[0])

    def pair(self, row: Row) -> tuple[Exchange, Exchange]:
        """The row's chosen and rejected, even if it is a list or came as tokens alone."""
        completions: list[Text]
        if "chosen" in row or "responses" in row:
            prompt = row["prompt"]
            completions = [row["chosen"], row["rejected"]] if "chosen" in row else row["responses"]
        else:
            tokenizer = text_tokenizer(self.processing_class)
            prompt = row.get("prompt") or rollout.seen_text(tokenizer, row["prompt_ids"])
            tokens = [row["chosen_ids"], row["rejected_ids"]] if "chosen_ids" in row else row["responses_ids"]
            texts = (continuation(tokenizer, row["prompt_ids"], ids) for ids in (tokens[0], tokens[-1]))
            completions = [as_completion(prompt, text) for text in texts]
        return Exchange(prompt, completions[0]), Exchange(prompt, completions[-1])


def _is_one_answer(completion: Text) -> bool:
    return isinstance(completion, str) or [set(one) for one in in_standard_form(completion)] == [{"role", "content"}]


@contextlib.contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """A reward function may draw random numbers: give it the same ones after a resume, and none of training's."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.accelerator.current_device_index()] if torch.accelerator.is_available() else []
    try:
        with torch.random.fork_rng(devices):
            set_seed(seed_for(seed, ranks.rank()) % 2**32)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
