"""The models of an evaluation. Their work is shared between the ranks, and cached under a hash of their weights."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import TypeVar, cast

from ..data.columns import Row
from ..data.fingerprint import tokenizer_fingerprint
from ..generation import rollout
from ..generation.rollout import Exchange, Prompt, Rollout
from ..generation.sampling import Sample, log_probs, sample
from ..internals.shards import has_plain_weights
from ..rewards.functions import names_function
from ..rewards.reward import Reward
from ..rewards.scores import Cut, Score
from ..system import loading, ranks
from ..system.cache import Cache
from ..system.files import Json
from ..system.fingerprint import hash_of, output_fingerprint, weights_fingerprint
from ..system.models import Model, ProcessingClass, position_limit, text_tokenizer

logger = logging.getLogger(__name__)

Tokens = list[list[int]]
T = TypeVar("T")


class CachedModel:
    def __init__(self, source: str, cache: Cache, load: Callable[[str], tuple[Model, ProcessingClass]]) -> None:
        def load_here() -> None:
            self.model, self.processing_class = load(source)

        self.source, self.cache = source, cache
        if ranks.rank() == 0:
            logger.info(f"Loading {source}")
        ranks.on_each(load_here)
        self.tokenizer = text_tokenizer(self.processing_class)
        self._identity = ranks.on_main(self._fingerprint)

    def _cached(self, task: object, work: Callable[..., Sequence[T]], *columns: Sequence[object]) -> list[T]:
        """One result per row of `columns`. `work` gets this rank's share of each column, and returns JSON values."""
        key = [self._identity, task, columns]
        if self._identity and (stored := ranks.on_main(lambda: self.cache.get(key))) is not None:
            return cast(list[T], stored)
        rows = list(zip(*columns, strict=True))
        results = ranks.share_out(rows, lambda mine: work(*map(list, zip(*mine, strict=True))))
        if self._identity:
            ranks.on_main(lambda: self.cache.put(key, results))
        return results

    def _fingerprint(self) -> str | None:
        """Changes with the weights, not the path. None, and so not cached, for unknown code or offloaded weights."""
        if not has_plain_weights(self.model):
            return None
        stops = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        text = [tokenizer_fingerprint(self.processing_class), self.tokenizer.special_tokens_map]
        output = output_fingerprint(self.model, weights_fingerprint(self.model))
        return output and hash_of([output, stops, text, self.tokenizer.model_max_length])


class Policy(CachedModel):
    """Samples are cached because on a GPU they can differ between runs, and a new sample means a new judge call."""

    def __init__(self, source: str, cache: Cache, options: loading.Options, chat_template: str | None = None) -> None:
        def load(name: str) -> tuple[Model, ProcessingClass]:
            model, processing_class = loading.load_policy(name, options)
            if chat_template:
                processing_class.chat_template = chat_template
            return model, processing_class

        super().__init__(source, cache, load)
        self.positions = position_limit(self.model.config)

    def encode(self, rows: Sequence[Row]) -> list[Prompt]:
        return rollout.encode(self.processing_class, rows, self.positions)

    def draw(self, prompts: list[Prompt], seeds: list[int], generation_kwargs: Mapping[str, object]) -> list[Rollout]:
        samples = self.sample([prompt.ids for prompt in prompts], seeds, generation_kwargs, self.positions)
        return rollout.read(self.processing_class, prompts, samples)

    def sample(
        self, prompts: Tokens, seeds: list[int], generation_kwargs: Mapping[str, object], positions: int
    ) -> list[Sample]:
        def draw(some: Tokens, their_seeds: list[int]) -> list[Sample]:
            return sample(self.model, self.tokenizer, some, their_seeds, generation_kwargs, positions=positions)

        task = ["sample", generation_kwargs, positions]
        stored = self._cached(task, lambda *share: [asdict(one) for one in draw(*share)], prompts, seeds)
        return [Sample(**fields) for fields in stored]

    def log_probs(self, prompts: Tokens, completions: Tokens) -> list[float]:
        return self._cached("log_probs", lambda *some: log_probs(self.model, *some), prompts, completions)


class GoldModel(CachedModel):
    def __init__(self, source: str, label: str | None, cache: Cache, options: loading.Options) -> None:
        super().__init__(source, cache, lambda name: loading.load_classifier(name, options))
        self.label, self.reward = label, Reward((self.model, self.tokenizer), label)

    def score(
        self, rows: list[Row], groups: list[list[Exchange]], policy: ProcessingClass | None
    ) -> list[list[Score]]:
        def score(some: list[Row], rivals: list[list[Exchange]]) -> list[list[dict[str, object]]]:
            return [[asdict(one) for one in scores] for scores in rollout.score(self.reward, some, rivals, policy)]

        shown = [{name: row.get(name) for name in ("source_row", "tools", "chat_template_kwargs")} for row in rows]
        stored = cast(list[list[Json]], self._cached(["score", self.label], score, shown, groups))
        return [[Score(one["value"], Cut(**one["cut"])) for one in scores] for scores in stored]


class GoldFunction:
    """Its scores are not cached, since nothing shows when its code or its files have changed."""

    def __init__(self, source: str, label: str | None) -> None:
        self.reward = Reward(source, label)

    def score(
        self, rows: list[Row], groups: list[list[Exchange]], policy: ProcessingClass | None
    ) -> list[list[Score]]:
        return ranks.share_out(
            range(len(rows)),
            lambda mine: rollout.score(self.reward, [rows[i] for i in mine], [groups[i] for i in mine], policy),
        )


def load_gold(source: str, label: str | None, cache: Cache, options: loading.Options) -> GoldModel | GoldFunction:
    return GoldFunction(source, label) if names_function(source) else GoldModel(source, label, cache, options)


def positions_of(source: str, options: loading.Options) -> int:
    """A language model's positions, without loading its weights."""
    with loading.explaining_failure(source, "a language model") as name:
        base = loading.adapter_base(name, options) if loading.is_adapter(name, options) else (name, options)
        return position_limit(loading.load_config(*base))
