"""What an evaluation is asked to do. Each field is a flag of `trl-c2dpo evaluate`."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError


def _flag(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class Settings:
    model: str = field(metadata={"help": "the model to evaluate: a Hub id, a folder or an adapter"})
    output_dir: Path = field(metadata={"help": "where results, samples and verdicts go"})
    baseline: str | None = _flag(None, "the model to compare with (default: the data's chosen replies)")
    reference: str | None = _flag(None, "the model that the KL is measured from (default: the baseline)")
    checkpoints: bool = _flag(False, "also evaluate each checkpoint in the model's folder")

    dataset_name: str | None = _flag(None, "the prompts: a Hub id, a folder or a file")
    dataset_config: str | None = _flag(None, "the data set's configuration")
    dataset_data_dir: str | None = _flag(None, "a subfolder of the data set")
    dataset_split: str = _flag("test", "the split; a lone file is used whole")
    dataset_columns: str | None = _flag(None, "our column names mapped to yours, as JSON or as prompt=q")
    max_prompts: int = _flag(200, "a seeded choice of this many distinct prompts; 0 takes all")

    num_samples: int = _flag(1, "replies per prompt and model")
    max_new_tokens: int | None = _flag(None, "the longest reply (default: 256, and 1024 for MT-Bench)")
    temperature: float = _flag(1.0, "0 is greedy")
    top_p: float = _flag(1.0, "1 is off")
    top_k: int = _flag(0, "0 is off")
    seed: int = _flag(0, "for the choice of prompts and for sampling")

    gold_reward_model: str | None = _flag(None, "a reward model; it is also the judge if no --judge_url is given")
    gold_reward_label: str | None = _flag(None, "which output to read, if that model has several")
    judge_url: str | None = _flag(None, "an OpenAI-compatible endpoint, such as http://localhost:8000/v1")
    judge_model: str | None = _flag(None, "the model to ask there; a key is read from OPENAI_API_KEY")
    judge_template: str = _flag("helpfulness", "`helpfulness`, `summary`, or a file of your own")
    judge_concurrency: int = _flag(8, "calls in flight at once")
    mt_bench: str | None = _flag(
        None, "a folder or URL that holds FastChat's files, or `fetch` to get them from GitHub"
    )

    def __post_init__(self) -> None:
        least = {"num_samples": 1, "max_new_tokens": 1, "judge_concurrency": 1}
        for name, bound in (least | dict.fromkeys(["max_prompts", "temperature", "top_k", "seed"], 0)).items():
            if (value := getattr(self, name)) is not None and not bound <= value < math.inf:
                raise InputError(f"--{name} must be at least {bound}, not {value}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top_p must be above 0 and at most 1, not {self.top_p}.")
        if not self.dataset_name and not self.mt_bench:
            raise InputError("There is nothing to evaluate on. Give --dataset_name, --mt_bench or both.")
        if self.judge_model and not self.judge_url:
            raise InputError(
                "--judge_model needs --judge_url: no endpoint is assumed. "
                "To judge with a reward model, pass it as --gold_reward_model."
            )
        if self.judge_url and not self.judge_model:
            raise InputError("--judge_url needs --judge_model, the name of a model that the endpoint serves.")
        if self.mt_bench and not self.judge_url:
            raise InputError("--mt_bench needs a judge to grade the answers. Give --judge_url and --judge_model.")
        if not self.dataset_name and (self.checkpoints or self.gold_reward_model or self.reference):
            raise InputError("--checkpoints, --gold_reward_model and --reference need the prompts of --dataset_name.")
        if self.gold_reward_label and not self.gold_reward_model:
            raise InputError("--gold_reward_label needs --gold_reward_model.")

    @property
    def generation_kwargs(self) -> dict[str, Any]:
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        return {"max_new_tokens": self.max_new_tokens or 256, **sampling}
