"""A model under evaluation. Its work is shared between the ranks, and cached under a hash of its weights."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from .. import ranks
from ..generation import Sample, log_probs, sample
from ..models import load_policy
from ..reference_weights import digest
from .cache import Cache

logger = logging.getLogger(__name__)

Tokens = list[list[int]]


class Policy:
    def __init__(self, source: str, cache: Cache) -> None:
        self.source, self.cache = source, cache
        ranks.on_each(self._load)
        self._identity = ranks.on_main(self._fingerprint)

    def sample(self, prompts: Tokens, seeds: list[int], generation_kwargs: dict[str, Any]) -> list[Sample]:
        def work(some_prompts: Tokens, their_seeds: list[int]) -> list[dict[str, Any]]:
            return [*map(asdict, sample(self.model, self.tokenizer, some_prompts, their_seeds, generation_kwargs))]

        return [Sample(**fields) for fields in self._cached(["sample", generation_kwargs], work, prompts, seeds)]

    def log_probs(self, prompts: Tokens, replies: Tokens) -> list[float]:
        return self._cached("log_probs", lambda *some: log_probs(self.model, *some), prompts, replies)

    def _cached(self, task: Any, work: Callable[..., Sequence[Any]], *columns: list[Any]) -> list[Any]:
        """On a GPU, a sample drawn again may differ by rounding, and the judge would have to be paid for it anew."""
        key = [self._identity, task, columns]
        results = ranks.on_main(lambda: self.cache.get(key))
        if results is None:
            items = list(zip(*columns, strict=True))
            results = ranks.share_out(items, lambda mine: work(*map(list, zip(*mine, strict=True))))
            ranks.on_main(lambda: self.cache.put(key, results))
        return results

    def _load(self) -> None:
        if ranks.rank() == 0:
            logger.info(f"Loading {self.source}")
        self.model, self.tokenizer = load_policy(self.source)

    def _fingerprint(self) -> str:
        """Changes when a folder is trained anew, and not when it is moved."""
        config = {key: value for key, value in self.model.config.to_dict().items() if not key.startswith("_")}
        scales = [module.scaling for module in self.model.modules() if hasattr(module, "scaling")]
        stops = self.tokenizer.eos_token_id, self.model.generation_config.eos_token_id
        weights = [digest(tensor) for tensor in self.model.state_dict().values()]
        return repr([sorted(config.items()), scales, stops, weights])
