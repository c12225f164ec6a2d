"""What an evaluation is asked to do. Each field is a flag of `trl-c2dpo evaluate`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ..errors import InputError
from ..system.loading_flags import LoadingFlags


@dataclass(kw_only=True)
class EvaluationConfig(LoadingFlags):
    """Compare a model's samples with a baseline's. Nothing is sent to any address that you do not name."""

    model: Annotated[str, "the model to evaluate: a Hub id, a folder, an adapter or a served name"]
    output_dir: Annotated[Path, "where results, samples and verdicts go"]
    baseline: Annotated[str | None, "the model to compare with (default: the data's chosen replies)"] = None
    reference: Annotated[str | None, "the model that the KL is measured from (default: the baseline)"] = None
    checkpoints: Annotated[bool, "also evaluate each checkpoint in the model's folder"] = False
    baseline_url: Annotated[str | None, "a server that has the baseline"] = None
    baseline_revision: Annotated[str | None, "the baseline's branch, tag or commit on the Hub"] = None
    baseline_chat_template: Annotated[str | None, "a .jinja file, if the model was trained with another"] = None

    dataset_name: Annotated[str | None, "the prompts: a Hub id, a folder or a file"] = None
    dataset_config: Annotated[str | None, "the data set's configuration"] = None
    dataset_data_dir: Annotated[str | None, "a subfolder of the data set"] = None
    dataset_split: Annotated[str, "the split; a lone file is used whole"] = "test"
    dataset_columns: Annotated[str | None, "our column names mapped to yours, as JSON or as prompt=q"] = None
    max_prompts: Annotated[int, "a seeded choice of this many distinct prompts; 0 takes all"] = 200

    num_samples: Annotated[int, "replies per prompt and model"] = 1
    max_new_tokens: Annotated[int | None, "the longest reply (default: 256, and 1024 for MT-Bench)"] = None
    temperature: Annotated[float, "0 is greedy"] = 1.0
    top_p: Annotated[float, "1 is off"] = 1.0
    top_k: Annotated[int, "0 is off"] = 0
    seed: Annotated[int, "for the choice of prompts and for sampling"] = 0

    gold_reward_model: Annotated[str | None, "a reward model or module:function; the judge too, by default"] = None
    gold_reward_label: Annotated[str | None, "which output to read, if that model has several"] = None
    judge_url: Annotated[str | None, "an OpenAI-compatible endpoint, such as http://localhost:8000/v1"] = None
    judge_model: Annotated[str | None, "the model to ask there; a key is read from OPENAI_API_KEY"] = None
    judge_template: Annotated[str, "`helpfulness`, `summary`, or a file of your own"] = "helpfulness"
    judge_concurrency: Annotated[int, "calls in flight at once"] = 8
    mt_bench: Annotated[str | None, "a folder or URL with FastChat's files, or `fetch` to get them from GitHub"] = None

    def __post_init__(self) -> None:
        super().__post_init__()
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
        if self.baseline_url and not self.baseline:
            raise InputError("--baseline_url needs --baseline, the name of a model that the server has.")
        if self.model_url and (self.checkpoints or self.reference):
            raise InputError("--checkpoints and --reference need the model's own files, so not --model_url.")
        if self.gold_reward_label and not self.gold_reward_model:
            raise InputError("--gold_reward_label needs --gold_reward_model.")

    @property
    def kl_reference(self) -> str | None:
        return None if self.why_no_kl else self.reference or self.baseline

    @property
    def why_no_kl(self) -> str | None:
        if self.model_url or (self.baseline_url and not self.reference):
            return f"it needs the weights of the {'model' if self.model_url else 'baseline'}, which is served"
        return None

    @property
    def generation_kwargs(self) -> dict[str, float]:
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        return {"max_new_tokens": self.max_new_tokens or 256, **sampling}
