"""What an evaluation found. `as_json` gives the keys of results.json."""

from dataclasses import asdict, dataclass

from ..estimates import Estimate
from ..rewards.scores import CutCounts
from .completions import CompletionStats
from .config import EvaluationConfig
from .mt_bench import Grades
from .win_rate import WinRate


@dataclass
class Measures:
    """One model or checkpoint against the baseline."""

    model: str | None
    step: int | None
    win_rate: WinRate | None
    gold_reward: Estimate
    gold_reward_cut: CutCounts | None
    kl: Estimate
    gold_score: float | None
    completions: CompletionStats | None  # None without prompts

    def as_json(self) -> dict[str, object]:
        return {
            "model": self.model,
            "step": self.step,
            **(self.win_rate.as_json() if self.win_rate else {"win_rate": None}),
            **self.gold_reward.as_json("gold_reward"),
            "gold_reward_cut": None if self.gold_reward_cut is None else asdict(self.gold_reward_cut),
            **self.kl.as_json("kl"),
            **({"gold_score": self.gold_score, **self.completions} if self.completions else {}),
        }


@dataclass
class Results:
    config: EvaluationConfig
    final: Measures
    checkpoints: list[Measures]
    prompts: int
    baseline: str | None
    reference: str | None
    trained_prompts: int
    gold_identity: str | None
    is_own_proxy: bool
    judge_url: str | None
    baseline_gold_score: float | None
    baseline_completions: CompletionStats | None
    mt_bench: Grades | None
    baseline_mt_bench: Grades | None

    def as_json(self) -> dict[str, object]:
        config = self.config
        baseline_grades = self.baseline_mt_bench and self.baseline_mt_bench.as_json()
        content = self.final.as_json() | {
            "baseline": self.baseline,
            "reference": self.reference,
            "model_url": config.model_url,
            "baseline_url": config.baseline_url,
            "left_out": {"kl": config.why_no_kl} if config.why_no_kl else {},
            "dataset": config.dataset_name,
            "dataset_split": config.dataset_split,
            "prompts": self.prompts,
            "trained_prompts": self.trained_prompts,
            "num_samples": config.num_samples,
            "seed": config.seed,
            "generation_kwargs": config.generation_kwargs,
            "gold_reward_model": config.gold_reward_model,
            "gold_reward_label": config.gold_reward_label,
            "gold_reward_identity": self.gold_identity,
            "gold_reward_is_proxy": self.is_own_proxy,
            "judge": config.judge_model or config.gold_reward_model,
            "judge_url": self.judge_url,
            "judge_template": self.judge_url and config.judge_template,
            "checkpoints": [checkpoint.as_json() for checkpoint in self.checkpoints],
            "mt_bench": self.mt_bench and self.mt_bench.as_json() | {"baseline": baseline_grades},
        }
        if self.baseline_completions:
            content["baseline_replies"] = {"gold_score": self.baseline_gold_score, **self.baseline_completions}
        return content
