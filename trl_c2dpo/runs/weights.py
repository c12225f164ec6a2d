"""What must hold for the weights that a run trains: there are some, they stay finite, and all are saved and loaded."""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import PeftModel, set_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..errors import InputError, RunError
from ..internals.shards import local_shard, named_weights, whole_value
from ..system import ranks
from ..system.files import replacing
from ..system.models import Model, trained_base_weights

logger = logging.getLogger(__name__)


def require_trainable(model: Model) -> None:
    """TRL's frozen copy of an adapter is never used for the policy, so it does not count."""
    unused = set(model.peft_config).difference(model.active_adapters) if isinstance(model, PeftModel) else set()
    if not any(p.requires_grad and unused.isdisjoint(name.split(".")) for name, p in model.named_parameters()):
        advice = "Load the adapter with `is_trainable=True`." if hasattr(model, "peft_config") else "Unfreeze some."
        raise InputError(f"There is nothing to train: none of the model's weights requires a gradient. {advice}")


def require_finite_weights(model: Model, step: int) -> None:
    """A finite loss can still have had a non-finite gradient."""
    parts = (local_shard(p) for p in model.parameters() if p.requires_grad and not p.is_meta)
    finite = all(part.sum(dtype=torch.float32).isfinite() for part in parts)
    stop_unless(finite, f"The weights after step {step} are not finite")


def stop_unless(finite: bool, what: str) -> None:
    if not all(ranks.gather(finite)):
        raise RunError(
            f"{what}, so training stopped; earlier checkpoints are untouched. Lower `learning_rate` or `c2_lambda`, "
            "or use bf16 or fp32 instead of fp16."
        )


def adapter_state(model: PeftModel) -> dict[str, Tensor]:
    """Whole, on rank 0: the weights that saving an adapter can need, which leaves out the base model's layers."""
    weights, state = named_weights(model), {}
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    embeddings = [weight for layer in layers for weight in layer.parameters()]
    for name, weight in weights.items():
        is_adapters = weight.requires_grad or not model.peft_config.keys().isdisjoint(name.split("."))
        if is_adapters or any(weight is embedding for embedding in embeddings):
            with whole_value(weight) as value:
                state[name] = value.to("cpu", copy=True) if ranks.rank() == 0 else value.new_empty(0)
    return state


def save_trained_base_weights(model: PeftModel, state_dict: Mapping[str, Tensor] | None, folder: Path) -> None:
    """Add the base weights that were unfrozen by hand to a saved adapter. PEFT leaves them out, but does load them."""
    if not (names := trained_base_weights(model)):
        return
    state_dict = state_dict or model.state_dict()
    for path in folder.glob("adapter_model.safetensors"):
        weights = load_file(path) | {name: state_dict[name].cpu().clone() for name in names}
        with replacing(path) as scratch:
            save_file(weights, scratch, {"format": "pt"})


def load_added_adapter(model: Model, checkpoint: Path) -> bool:
    """Load an adapter from transformers' `add_adapter`, which the Trainer saves but cannot load. False if none."""
    path = checkpoint / "adapter_model.safetensors"
    if isinstance(model, PeftModel) or not hasattr(model, "peft_config") or not path.exists():
        return False
    weights = {name.removeprefix("base_model.model."): value for name, value in load_file(path).items()}
    result = set_peft_model_state_dict(model, weights, model.active_adapters()[0])
    if unknown := result.unexpected_keys:  # type: ignore[attr-defined]
        raise InputError(f"The adapter in {checkpoint} does not fit the model, which has no {unknown[0]}.")
    return True


def load_renamed_weights(model: Model, checkpoint: Path) -> None:
    """Load a checkpoint whose weights have other names on disk than in memory, as Mixtral's and LLaVA's have.

    The Trainer matches them by name, and goes on with the weights that it had for the rest.
    """
    if isinstance(model, PeftModel):
        return
    saved = set()
    for path in checkpoint.glob("model*.safetensors"):
        with safe_open(path, framework="pt") as file:
            saved.update(file.keys())
    if not saved <= model.state_dict().keys():
        with torch.random.fork_rng(devices=[]):
            converted = type(model).from_pretrained(checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype)
        model.load_state_dict(converted.state_dict())
        logger.info("The weights in %s were loaded through their new names, whatever the Trainer warns.", checkpoint)
