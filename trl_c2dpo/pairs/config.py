"""Which pairs to build. Each field is a flag of `trl-c2dpo pairs`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from ..errors import InputError
from ..system.loading_flags import LoadingFlags

_GENERATION = ("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p")


# Unfinished work stores these names and values, and is resumed only if they are the same.
@dataclass(kw_only=True)
class PairsConfig(LoadingFlags):
    """Sample replies to a data set's prompts and pair them by a gold reward.

    Without a model, turn scored lists into pairs: a top-scored reply against a random one that scored lower. A run
    that was stopped goes on where it was.
    """

    dataset_name: Annotated[str, "a file, a folder or a Hub id (required)"]
    output: Annotated[Path, "the .jsonl file to write the pairs to (required)"]
    overwrite: Annotated[bool, "replace the output if it exists"] = False
    dataset_config: Annotated[str | None, "the data set's configuration"] = None
    dataset_data_dir: Annotated[str | None, "a folder inside the data set"] = None
    dataset_train_split: Annotated[str, "the split to read"] = "train"
    dataset_columns: Annotated[str | None, "our names to yours, as JSON or as prompt=q"] = None
    prompt_suffix: Annotated[str, "a cue, such as TL;DR:, to end each prompt with if it does not already"] = ""
    max_prompts: Annotated[int | None, "use only the first N usable rows"] = None
    model_name_or_path: Annotated[str | None, "the model or adapter to sample from, or its name on the server"] = None
    reward_model: Annotated[str | None, "what ranks the samples: a reward model, or module:function"] = None
    reward_label: Annotated[str | None, "the output to use, if the reward model has several"] = None
    quality: Annotated[str | None, "low: the better of 2; high: the best of many; mix (default): half of each"] = None
    best_of: Annotated[int, "samples for a high-quality pair"] = 16
    sampled_share: Annotated[float, "below 1, the other rows keep the pairs that they have"] = 1.0
    max_new_tokens: Annotated[int | None, "default: 256"] = None
    min_new_tokens: Annotated[int | None, "default: 0"] = None
    temperature: Annotated[float | None, "default: 1"] = None
    top_k: Annotated[int | None, "default: 0, no limit"] = None
    top_p: Annotated[float | None, "default: 1"] = None
    seed: Annotated[int, "for sampling, and for the pair drawn from a list"] = 42

    def __post_init__(self) -> None:
        from ..generation.sampling import check_generation_kwargs  # loads torch, which `--help` must not

        super().__post_init__()
        self.output = self.output.expanduser()
        if self.output.suffix != ".jsonl" or self.output.is_dir():
            raise InputError(f"--output is a JSON Lines file, whose name ends in .jsonl, unlike {self.output}.")
        if self.output.resolve().is_relative_to(Path(self.dataset_name).expanduser().resolve()):
            raise InputError(f"--output {self.output} would change its own source, {self.dataset_name}.")
        samples = (
            self.model_name_or_path or self.model_url or self.reward_model or self.quality or self.sampled_share != 1
        )
        if samples and not (self.model_name_or_path and self.reward_model):
            raise InputError("Sampling pairs needs both --model_name_or_path and --reward_model.")
        if self.quality not in (None, "low", "high", "mix"):
            raise InputError(f"--quality must be low, high or mix, not {self.quality!r}.")
        if self.best_of < 2:
            raise InputError(f"--best_of must be at least 2, not {self.best_of}.")
        if not 0 < self.sampled_share <= 1:
            raise InputError(f"--sampled_share must be above 0 and at most 1, not {self.sampled_share}.")
        if self.max_prompts is not None and self.max_prompts < 1:
            raise InputError(f"--max_prompts must be at least 1, not {self.max_prompts}.")
        if self.temperature == 0 or self.top_k == 1:
            raise InputError("Greedy samples are all the same, and make no pair. Raise --temperature or --top_k.")
        check_generation_kwargs(self.generation_kwargs)

    @property
    def generation_kwargs(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in _GENERATION}
