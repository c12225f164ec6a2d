"""Gold reward and KL during training."""

import functools
import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from statistics import fmean

from ..data.columns import Row
from ..data.messages import as_text
from ..errors import InputError, RunError
from ..generation import rollout
from ..generation.rollout import Rollout
from ..generation.sampling import check_generation_kwargs, log_probs, seed_for
from ..generation.shared_policy import SharedPolicy
from ..report.degeneration import Reply
from ..rewards.reward import Reward, RewardSpec
from ..rewards.scores import NO_SCORES, CutCounts, Score, mean_score
from ..system import ranks
from ..system.batching import by_rope, rope_switches
from ..system.models import ProcessingClass, position_limit
from .cached_models import Tokens
from .completions import describe, settings_for_kl
from .prompts import choose_prompts
from .trained_prompts import prompt_key

logger = logging.getLogger(__name__)

MAX_PROMPTS = 128


class Tracker:
    """Samples one completion to each of the same held-out prompts, with the same seeds, whenever it is asked.

    Args:
        gold_reward_model: Anything that `Reward` takes.
        generation_kwargs: How to sample.
        label: The output to read, for a reward model that has several.
    """

    def __init__(
        self,
        gold_reward_model: RewardSpec,
        generation_kwargs: Mapping[str, object] | None = None,
        label: str | None = None,
    ) -> None:
        check_generation_kwargs(generation_kwargs)
        self.generation_kwargs = generation_kwargs
        self.reward = Reward(gold_reward_model, label)

    @functools.cached_property
    def reward_identity(self) -> str | None:
        return self.reward.identity()

    def measure(
        self,
        policy: Callable[[], AbstractContextManager[SharedPolicy]],
        processing_class: ProcessingClass,
        rows: Iterable[Row],
        reference_log_probs: Callable[[Tokens, Tokens], list[float]],
        max_length: int | None = None,
        trained: Collection[str] = (),
    ) -> tuple[dict[str, float], list[Reply]]:
        """The metrics of the model that `policy()` yields, and its samples for prompts that are not `trained`.

        Every rank must call this.
        """
        chosen = ranks.on_main(lambda: choose_prompts(rows, MAX_PROMPTS, seed=0))
        if not chosen or "prompt_ids" not in chosen[0]:
            raise InputError("`eval_gold_reward_model` needs an eval data set of text prompts, without images.")
        indices = range(len(chosen))

        def draw(kwargs: Mapping[str, object] | None) -> list[Rollout]:
            return shared.share_out(
                indices,
                lambda mine: rollout.draw(
                    model, processing_class, [prompts[i] for i in mine], [*map(seed_for, mine)], kwargs
                ),
            )

        def tokens(some: list[int]) -> tuple[Tokens, Tokens]:
            return [prompts[i].ids for i in some], [for_kl[i].sample.ids for i in some]

        def score(mine: list[int]) -> list[Score]:
            scores = rollout.score(
                self.reward, [chosen[i] for i in mine], [[drawn[i].exchange] for i in mine], processing_class
            )
            return [one for (one,) in scores]

        with policy() as shared:
            model = shared.model
            prompts = rollout.encode(processing_class, chosen, position_limit(model.config), max_length)
            drawn = draw(self.generation_kwargs)
            plain = settings_for_kl(self.generation_kwargs)
            for_kl = draw(plain) if plain else drawn
            own = shared.share_out(indices, lambda mine: log_probs(model, *tokens(mine)))
            switches = rope_switches(model.config)
        lengths = [len(prompts[i].ids) + len(for_kl[i].sample.ids) for i in indices]
        reference = math.fsum(x for some in by_rope(lengths, switches) for x in reference_log_probs(*tokens(some)))
        scores = ranks.share_out(indices, score)
        if (cuts := CutCounts.of([one.cut for one in scores])) and ranks.rank() == 0:
            logger.warning(f"`eval_gold_reward`: {cuts}")
        stats = describe(drawn)
        if (mean := mean_score(one.given for one in scores)) is None:
            raise RunError(NO_SCORES)
        replies = [
            Reply(
                i,
                as_text(one.exchange.prompt),
                as_text(one.exchange.completion),
                one.sample.ended,
                one.length,
                score.given,
            )
            for i, (one, score) in enumerate(zip(drawn, scores, strict=True))
            if prompt_key(chosen[i]) not in trained
        ]
        metrics = {
            "gold_reward": mean,
            "kl": fmean(own) - reference / len(own),
            "sample_length": stats["length"] or 0.0,
            "sample_ended": stats["ended"],
            "sample_repetition": stats["repetition"],
        }
        return metrics, replies
