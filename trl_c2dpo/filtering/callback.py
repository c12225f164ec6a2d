"""`FilteredDPOCallback`: the settings of filtered DPO, which `C2DPOTrainer` finds among its callbacks."""

import math
import os
from collections.abc import Mapping, Sequence

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..errors import InputError
from ..generation.sampling import check_generation_kwargs
from ..rewards.reward import Reward, RewardSpec


class FilteredDPOCallback(TrainerCallback):
    """Before each epoch, sample a completion for each prompt, and drop the pair for good if it beats the chosen one.

    It needs a [`C2DPOTrainer`]: a stock trainer fixes its data and its schedule before the first epoch.

    Each pass writes its decisions to `output_dir/fdpo/`. A reward model that is given by name loads at once.

    Args:
        reward (`str` or [`~transformers.PreTrainedModel`] or `tuple` or `Callable`):
            A Hub id or folder, a loaded sequence classifier, `(model, tokenizer)`, or a function
            `reward(prompts=..., completions=..., **columns)` that gives one float for each completion, itself or as
            `"module:function"`.
        margin (`float`, *optional*, defaults to `0.0`):
            A pair is dropped if `reward(sample) > reward(chosen) + margin`. Ties stay.
        start_epoch (`int`, *optional*, defaults to `0`):
            The first epoch, counted from 0, that is filtered.
        generation_kwargs (`dict`, *optional*):
            Sampling settings. By default 256 new tokens at temperature 1, with no top-k or top-p.
        label (`str` or `int`, *optional*):
            Which output is the reward, for a model that has several.
    """

    def __init__(
        self,
        reward: RewardSpec,
        margin: float = 0.0,
        start_epoch: int = 0,
        generation_kwargs: Mapping[str, object] | None = None,
        label: str | int | None = None,
    ) -> None:
        if math.isnan(margin):
            raise InputError("`margin` is NaN. Set it to a number; the paper uses 0.")
        if start_epoch < 0:
            raise InputError(f"`start_epoch` is {start_epoch}. Epochs are counted from 0.")
        check_generation_kwargs(generation_kwargs)
        self.margin, self.start_epoch, self.generation_kwargs = margin, start_epoch, generation_kwargs
        self.reward, self.label = Reward(reward, label), label
        self.reward_name = os.fspath(reward) if isinstance(reward, str | os.PathLike) else None
        self.has_trainer = False  # whether a `C2DPOTrainer` is about to run the passes

    @property
    def settings(self) -> dict[str, object]:
        """What a resumed run must agree in."""
        names = "reward_name", "label", "margin", "start_epoch", "generation_kwargs"
        return {**{name: getattr(self, name) for name in names}, "reward_fingerprint": self.reward.fingerprint()}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        has_trainer, self.has_trainer = self.has_trainer, False
        if not has_trainer:
            raise InputError(
                "`FilteredDPOCallback` needs `C2DPOTrainer`: other trainers ignore a training set that shrinks. Use "
                "`from trl_c2dpo import C2DPOTrainer`, with `c2_lambda=0` if you want no penalty."
            )


def find_filter(callbacks: Sequence[TrainerCallback]) -> FilteredDPOCallback | None:
    found = [callback for callback in callbacks if isinstance(callback, FilteredDPOCallback)]
    if len(found) > 1:
        raise InputError("There are two filters. Set `fdpo_reward_model` or pass a `FilteredDPOCallback`, not both.")
    return found[0] if found else None
