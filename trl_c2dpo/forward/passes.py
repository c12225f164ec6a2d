"""One forward pass for per-token log-probabilities: packed where that is exact, and else sorted by length."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from trl.trainer.utils import FusedCausalLMOutput

from ..errors import InputError
from ..internals.forward import decoder_layers, using_attention, using_cpu_head
from ..internals.fsdp import checkpoint_wrappers
from ..internals.shards import is_sharded
from ..system import ranks
from ..system.models import Model
from . import attention
from .backbone import running_in_buckets
from .batches import REFERENCE, SCORES, SLOTS, Batch, lengths_of, slots_of
from .head import TiledHead
from .packing import IGNORED, PackedBatch
from .support import MISSES_ATTENTION, Obstacles, language_model, without_adapter

logger = logging.getLogger(__name__)

NOT_FOR_THE_MODEL = ("completion_mask", SLOTS, SCORES, *REFERENCE)


class ForwardPass:
    """Calls a model that has TRL's fused head, through whatever DDP or DeepSpeed has wrapped round it.

    `pack_pairs` is as in the config, and `obstacles` are as far as they are known before the model runs.
    """

    def __init__(self, model: Model, pack_pairs: str | bool | None, obstacles: Obstacles, multiple: int = 1) -> None:
        self.must_pack, self.multiple = pack_pairs is True, multiple  # a bucket's width is a `multiple` of tokens
        self.obstacles = Obstacles(*["`pack_pairs` is false"] * 3) if pack_pairs is False else Obstacles()
        self.announced, self.keeps_batches = "", False
        self.inspect(model, obstacles)

    @property
    def packs(self) -> bool:
        return not self.obstacles.packing

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a sequence gives the same result in any batch."""
        return not self.obstacles.regrouping

    @property
    def uses_buckets(self) -> bool:
        """Whether a batch that is not packed runs in buckets of similar length."""
        # Sharded weights are gathered for each call, on all ranks together.
        return not self.obstacles.buckets and not self.is_sharded

    def inspect(self, model: Model, obstacles: Obstacles) -> None:
        """Take note of the model's layers as they are now."""
        decoder = language_model(model)
        self.backbone = without_adapter(model).base_model
        self.config, self.layers = model.config.get_text_config(), decoder_layers(decoder)
        self.is_sharded, self.checkpointed = is_sharded(model), [*self.layers, *checkpoint_wrappers(decoder)]
        lists = (x for x in decoder.modules() if isinstance(x, nn.ModuleList))
        stacks = (x for x in lists if not set(x).isdisjoint(self.checkpointed))
        self.modules_of_layers = [set(layer.modules()) for stack in stacks for layer in stack]
        self.fall_back(obstacles)

    def fall_back(self, obstacles: Obstacles) -> None:
        """Do without what these stand in the way of, from now on."""
        regrouping = self.obstacles.regrouping or obstacles.regrouping
        packing = self.obstacles.packing or regrouping or obstacles.packing
        if packing and self.must_pack:
            raise InputError(f"`pack_pairs=True` cannot be used: {packing}. Set it to `'auto'`.")
        self.obstacles = Obstacles(packing, self.obstacles.buckets or regrouping or obstacles.buckets, regrouping)
        if self.announced:
            self.announce(self.keeps_batches)

    def announce(self, keeps_batches: bool) -> None:
        """Log which forward is used and why, now and whenever that changes. `keeps_batches` is not to regroup."""
        if self.packs:
            line = (
                "Using the packed forward, which is exact for this model: no padding, and each prompt computed once."
            )
        elif self.is_batch_invariant and (self.uses_buckets or not keeps_batches):
            line = f"Using the length-sorted forward instead of the packed one: {self.obstacles.packing}."
        else:
            line = f"Using TRL's padded forward instead of the packed one: {self.obstacles.packing}."
        if line != self.announced and ranks.rank() == 0:
            logger.log(logging.INFO if self.packs else logging.WARNING, line)
        self.announced, self.keeps_batches = line, keeps_batches

    def __call__(
        self, wrapped: nn.Module, batch: Batch, packed: PackedBatch | None, **options: object
    ) -> FusedCausalLMOutput:
        """Per-token outputs, `[rows, width - 1]` whichever way they were computed."""
        options.update(use_cache=False, fused_lm_head=True)
        device = batch["input_ids"].device  # with a `device_map`, the outputs are on another
        with using_cpu_head(device, TiledHead):
            if packed and self.packs and (outputs := self._run_packed(wrapped, packed, options)) is not None:
                return _map_per_token(outputs, device, lambda x: x[0][packed.unpack])
            labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORED)
            inputs = {key: value for key, value in batch.items() if key not in NOT_FOR_THE_MODEL}
            with contextlib.ExitStack() as stack:
                if self.uses_buckets and (lengths := lengths_of(batch)) is not None:
                    stack.enter_context(running_in_buckets(self.backbone, lengths.tolist(), self.multiple))
                return _map_per_token(wrapped(**{**inputs, **options}, labels=labels), device, lambda x: x)

    def _run_packed(
        self, wrapped: nn.Module, packed: PackedBatch, options: dict[str, object]
    ) -> FusedCausalLMOutput | None:
        """None if a layer asked for something unknown, or missed the packed attention and so saw other pairs."""
        packed.attended.clear()
        packed.unknown.clear()
        with using_attention(attention.NAME, self.config, self.checkpointed):
            outputs = wrapped(
                input_ids=packed.input_ids,
                position_ids=packed.position_ids,
                shift_labels=packed.labels,
                attention_mask=packed.uses,  # only weighs the tokens in a mixture of experts' balance loss
                packed=packed,
                **options,
            )
        if not packed.attended or any(modules.isdisjoint(packed.attended) for modules in self.modules_of_layers):
            self.fall_back(Obstacles(MISSES_ATTENTION))
        elif packed.unknown:
            self.fall_back(Obstacles(f"the model's attention takes {min(packed.unknown)}"))
        return outputs if self.packs else None


@dataclass
class PackedModel:
    """What TRL's loss is given in place of the model. It runs the pass, packed or not, and keeps the outputs."""

    model: nn.Module
    forward_pass: ForwardPass
    batch: Batch
    packed: PackedBatch | None
    outputs: FusedCausalLMOutput = field(init=False)

    def __call__(self, **inputs: object) -> object:
        if not inputs.get("fused_lm_head"):  # TRL wants the logits, for `compute_metrics`
            return self.model(**inputs)
        options = {key: value for key, value in inputs.items() if key not in self.batch and key != "labels"}
        self.outputs = self.forward_pass(self.model, self.batch, self.packed, **options)
        rows = 2 * len(slots_of(self.batch))  # as in `pairs_of`
        return _map_per_token(self.outputs, self.batch["input_ids"].device, lambda x: x[:rows])


def _map_per_token(
    outputs: FusedCausalLMOutput, device: torch.device, change: Callable[[Tensor], Tensor]
) -> FusedCausalLMOutput:
    """`outputs` on `device`, with `change` applied to each per-token field."""
    moved = {name: x.to(device) for name, x in outputs.items()}
    return type(outputs)(**{name: change(x) if x.dim() == 2 else x for name, x in moved.items()})
