"""`C2DPOConfig`, and the checks that run before any model loads."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Literal, TypeVar, cast

import torch
from trl import DPOConfig

from .constraints import CONSTRAINTS, NORMS
from .errors import InputError, did_you_mean
from .generation.sampling import check_generation_kwargs
from .losses import LOSSES
from .objective import loss_terms
from .system.chat_template import is_template_file, read_template
from .system.devices import require_usable_gpus

TRL_LOSSES = frozenset(
    "sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard aot aot_unpaired apo_zero apo_down discopop sft "  # noqa: SIM905
    "sigmoid_norm udpo".split()
)
F_DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")


T = TypeVar("T")


def option(default: T, text: str) -> T:
    return field(default=default, metadata={"help": text})


@dataclass
class C2DPOConfig(DPOConfig):
    """The settings of [`C2DPOTrainer`]: every [`~trl.DPOConfig`] option, and those below.

    `loss_type` also takes `"cdpo"`, `"rpo"`, `"distilled_dpo"`, `"dpop"`, `"cal_dpo"` and `"plackett_luce"`. Building
    a config checks its values and the machine's GPUs, and raises a `ValueError` that names the fix.

    Args:
        c2_lambda (`float`, *optional*, defaults to `2e-4`):
            Weight of the C2-DPO penalty. 0 is plain TRL.
        c2_constraint (`str`, *optional*, defaults to `"log"`):
            What the penalty holds still: the sum of the log-probabilities, or with `"identity"` of the probabilities.
        c2_norm (`str`, *optional*, defaults to `"l2"`):
            How a violation is penalised: `"l2"` or `"l1"`.
        pack_pairs (`str` or `bool`, *optional*, defaults to `"auto"`):
            Use the packed forward where it is exact. `True` makes anything else an error; `False` is TRL's forward.
        activation_memory_gb (`float`, *optional*):
            Memory per device for activations that are kept instead of recomputed.
        dpop_lambda (`float`, *optional*, defaults to `50.0`):
            Weight of the hinge in the `"dpop"` loss.
        chat_template_path (`str`, *optional*):
            A `.jinja` file, or a tokenizer's Hub id or folder, whose chat template replaces the model's own.
        dataset_columns (`dict[str, str]` or `str`, *optional*):
            Our column names mapped to the data's, such as `"prompt=question"`.
        fdpo_reward_model (`str`, *optional*):
            Hub id or folder of a reward model, or `module:function`. It adds a [`FilteredDPOCallback`].
        fdpo_reward_label, fdpo_margin, fdpo_start_epoch, fdpo_generation_kwargs (*optional*):
            That callback's `label`, `margin`, `start_epoch` and `generation_kwargs`.
        eval_gold_reward_model (`str`, *optional*):
            A reward model or `module:function`. Its score of the policy's samples is logged at each evaluation.
        eval_gold_reward_label, eval_generation_kwargs (*optional*):
            Which of that model's outputs is the reward, and how to sample.
        ds3_gather_for_generation (`bool`, *optional*):
            Whether each rank gathers a policy that ZeRO-3 or FSDP2 has sharded, to sample from it. By default it does
            if that fits in the free memory. Otherwise the ranks sample from the shards, which is slower.
        write_report (`bool`, *optional*, defaults to `True`):
            After training, measure the displacement and write `report.html`.
    """

    # Whether the user set activation checkpointing. A plain `DPOConfig` cannot tell that from its default.
    checkpointing_chosen = True

    c2_lambda: float = option(2e-4, "Weight of the C2-DPO penalty. 0 is plain TRL.")
    c2_constraint: str = option("log", "What the penalty holds still: `log` or `identity`.")
    c2_norm: str = option("l2", "How a violation is penalised: `l2` or `l1`.")
    # Spelt so that HfArgumentParser reads the flag as text.
    pack_pairs: str | None | Literal[True, False] = option(
        "auto",
        "The packed forward: `auto` uses it where it is exact, true requires it, false is TRL's padded forward.",
    )
    activation_memory_gb: float | None = option(
        None,
        "Memory per device for activations that are kept instead of recomputed. By default what the device can "
        "spare, or none if you set `activation_checkpointing`.",
    )
    dpop_lambda: float = option(50.0, "Weight of the hinge in the `dpop` loss.")
    chat_template_path: str | None = option(
        None, "A .jinja file, or the Hub id or folder of a tokenizer, whose chat template replaces the model's own."
    )
    dataset_columns: dict[str, str] | str | None = option(None, "Our column names mapped to yours: `prompt=question`.")
    fdpo_reward_model: str | None = option(None, "A reward model, or `module:function`. Turns on filtered DPO.")
    fdpo_reward_label: str | None = option(None, "Which output is the reward, if that model has several.")
    fdpo_margin: float = option(0.0, "A pair is dropped if a sample beats its chosen reply by more than this.")
    fdpo_start_epoch: int = option(0, "The first epoch, counted from 0, that is filtered.")
    fdpo_generation_kwargs: dict[str, object] | str | None = option(None, "Sampling settings of the filter.")
    eval_gold_reward_model: str | None = option(None, "Track this reward, and the KL, at each evaluation.")
    eval_gold_reward_label: str | None = option(None, "Which output is the reward, if that model has several.")
    eval_generation_kwargs: dict[str, object] | str | None = option(None, "Sampling settings for that tracking.")
    ds3_gather_for_generation: bool | None = option(
        None, "Gather a sharded policy on each rank to sample from it. By default, if it fits in the free memory."
    )
    write_report: bool = option(True, "After training, measure the displacement and write `report.html`.")

    def __post_init__(self) -> None:
        chosen = (
            getattr(self, f"{kind}_checkpointing{x}", None)
            for kind in ("activation", "gradient")
            for x in ("", "_kwargs")
        )
        self.checkpointing_chosen = any(value is not None for value in chosen)
        if not self.use_cpu:
            require_usable_gpus()
        if self.bf16 is None and not self.use_cpu and not torch.accelerator.is_available():
            self.bf16 = False  # TRL's default is an error on such a machine
        super().__post_init__()
        check(self)


def adopt(args: DPOConfig) -> C2DPOConfig:
    """Give a plain `DPOConfig` our defaults, in place, and check either kind as it now stands."""
    for name in (*(own.name for own in fields(C2DPOConfig)), "checkpointing_chosen"):
        if not hasattr(args, name):
            setattr(args, name, getattr(C2DPOConfig, name))
    check(adopted := cast(C2DPOConfig, args))
    return adopted


def read_sampling(args: C2DPOConfig, name: str) -> dict[str, object] | None:
    """Sampling settings, which a flag gives as JSON."""
    value = getattr(args, name)
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise InputError(f'`{name}` is {value!r}. Write JSON, like {{"max_new_tokens": 64}}.') from None


def check(args: C2DPOConfig) -> None:
    """Read the options that may arrive as text, and reject what cannot work."""
    if isinstance(args.loss_type, str):
        args.loss_type = [args.loss_type]
    packing = {"no": "false"}.get(text := str(args.pack_pairs).lower(), text)
    one_of("pack_pairs", packing, ("auto", "true", "false"))
    args.pack_pairs = "auto" if packing == "auto" else packing == "true"
    for name in ("fdpo_generation_kwargs", "eval_generation_kwargs"):
        setattr(args, name, read_sampling(args, name))
        check_generation_kwargs(getattr(args, name))

    for name in ("c2_lambda", "dpop_lambda", "fdpo_start_epoch", "activation_memory_gb", "learning_rate"):
        if getattr(args, name) is not None and not 0 <= getattr(args, name) < math.inf:
            raise InputError(f"`{name}` is {getattr(args, name)}. Set it to 0 or a finite number above 0.")
    if not 0 < args.beta < math.inf:
        raise InputError(f"`beta` is {args.beta}. Set it above 0; TRL's default is 0.1.")
    if math.isnan(args.fdpo_margin):
        raise InputError("`fdpo_margin` is NaN. Set it to a number; the paper uses 0.")
    one_of("c2_constraint", args.c2_constraint, CONSTRAINTS)
    one_of("c2_norm", args.c2_norm, NORMS)
    one_of("f_divergence_type", args.f_divergence_type, F_DIVERGENCES)
    one_of("truncation_mode", args.truncation_mode, ("keep_start", "keep_end"))
    check_losses(args)
    if args.chat_template_path and is_template_file(args.chat_template_path):
        read_template(args.chat_template_path)
    if args.sync_ref_model and args.precompute_ref_log_probs:
        raise InputError("`sync_ref_model=True` would outdate `precompute_ref_log_probs=True`. Turn one of them off.")
    if args.eval_gold_reward_model and args.eval_strategy == "no":
        raise InputError("`eval_gold_reward_model` is used at each evaluation. Set `eval_strategy` too.")


def check_losses(args: C2DPOConfig) -> None:
    if not args.loss_type:
        raise InputError("`loss_type` is empty. Name at least one loss, such as `sigmoid`.")
    for name in args.loss_type:
        one_of("loss_type", name, sorted({*TRL_LOSSES, *LOSSES}))
    names = {name for name, _ in loss_terms(args.loss_type, args.loss_weights, args.label_smoothing)}
    if "cdpo" in names and not 0 <= args.label_smoothing < 0.5:
        raise InputError(f"`label_smoothing` is {args.label_smoothing}. For cDPO, set it from 0 to below 0.5.")
    if args.f_divergence_type != "reverse_kl" and (unfit := names & set(LOSSES) - {"cdpo"}):
        raise InputError(f"The losses {sorted(unfit)} are only defined for `f_divergence_type='reverse_kl'`.")
    if "plackett_luce" in names and args.use_weighting:
        raise InputError("WPO weights are defined for pairs. Turn `use_weighting` off for `plackett_luce`.")


def one_of(name: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise InputError(f"`{name}` is {value!r}. Use one of: {', '.join(known)}.{did_you_mean(str(value), known)}")
