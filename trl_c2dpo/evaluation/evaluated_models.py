"""The models that an evaluation compares, and what it collects for each."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..errors import InputError
from ..generation.rollout import Rollout
from ..generation.served import ServedModel
from ..rewards.scores import Score, mean_score
from ..system.files import full_name
from .completions import CompletionStats, describe
from .kl import KLSamples
from .saved_models import final_step, has_weights, saved_checkpoints


@dataclass
class EvaluatedModel:
    """`rollouts`, `scores` and `log_ratios` have one entry per sample, prompt by prompt, or are empty."""

    source: str | None  # None for a baseline that is the data's chosen completions
    role: Literal["model", "checkpoint", "baseline"]
    step: int | None = None
    served: ServedModel | None = None
    rollouts: list[Rollout] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    kl_samples: KLSamples | None = None
    log_ratios: list[float] = field(default_factory=list)
    mt_bench_answers: list[list[str]] = field(default_factory=list)

    @property
    def name(self) -> str | None:
        return self.source if self.served else full_name(self.source)

    @property
    def rewards(self) -> list[float | None]:
        return [score.given for score in self.scores]

    @property
    def gold_score(self) -> float | None:
        return mean_score(self.rewards)

    @property
    def completion_stats(self) -> CompletionStats | None:
        return describe(self.rollouts) if self.rollouts else None


def models_to_evaluate(source: str, with_checkpoints: bool) -> list[EvaluatedModel]:
    """The checkpoints that were asked for, and last the model. For a killed run, that is its newest checkpoint."""
    folder = Path(source).expanduser()
    saved = saved_checkpoints(folder)
    finished = not saved or has_weights(folder)
    model = EvaluatedModel(source, "model", final_step(folder))
    if not with_checkpoints:
        if not finished:
            raise InputError(f"{folder} has no final model. Name a checkpoint in it, or pass --checkpoints for all.")
        return [model]
    if not saved:
        raise InputError(f"--checkpoints needs a run's folder, but {folder} holds no complete checkpoint.")
    if not finished:
        model = EvaluatedModel(str(saved[-1][1]), "model", saved[-1][0])
    return [*(EvaluatedModel(str(path), "checkpoint", step) for step, path in saved if step != model.step), model]
