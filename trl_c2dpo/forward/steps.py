"""The plan of one optimizer step: the same pairs with the same weights, in fewer and fuller micro-batches."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..system import ranks
from .activations import Extent
from .batches import Batch, Group, batch_of, groups_of, slots_of
from .buckets import call_cost
from .packing import PackedBatch, pack
from .passes import ForwardPass
from .regrouping import Bin, Split, by_width, fit, metric_weights, regroup

# Larger micro-batches are no faster, and take memory that can spare layers from recomputation.
CPU_TOKENS, ACCELERATOR_TOKENS = 1024, 8192
DEPEND_ON_MICRO_BATCH = frozenset({"aot", "aot_unpaired", "sft"})  # losses that regrouping would change


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """All that one forward pass and its loss need."""

    batch: Batch
    packed: PackedBatch | None  # None for the padded forward
    reference: Tensor  # its log-probabilities, `[prompts, completions]`
    bin: Bin | None = None  # None if it is one of TRL's own micro-batches

    @property
    def is_regrouped(self) -> bool:
        return self.bin is not None

    @property
    def extent(self) -> Extent:
        ids = self.batch["input_ids"]
        return Extent(
            (self.packed.input_ids if self.packed else ids).numel(), ids.size(1), slots_of(self.batch).size(1)
        )

    @property
    def weight(self) -> float:
        """What its mean loss counts for, in units of TRL's micro-batches."""
        return self.bin.weight if self.bin else 1.0


@dataclass(frozen=True)
class StepPlan:
    """It is complete before the step's first pass, so that no pass waits for the host."""

    micro_batches: list[MicroBatch]  # this rank's
    replaces: int  # how many of TRL's micro-batches, on this rank
    tokens: int  # on all ranks, as TRL counts them


def most_tokens(device: torch.device, is_sharded: bool) -> int:
    """In a regrouped micro-batch of several pairs. Under DeepSpeed and FSDP each micro-batch costs communication."""
    return CPU_TOKENS if device.type == "cpu" else 2**31 if is_sharded else ACCELERATOR_TOKENS


def plan_step(
    batches: Sequence[Batch],
    forward_pass: ForwardPass,
    limit: int,
    reference_logps: Callable[[list[list[Group]]], list[Tensor]],
    device: torch.device,
    pad_token_id: int,
) -> StepPlan | None:
    """Regroup every rank's `batches`. None if any of them holds more than right-padded text."""
    found = ranks.gather([(groups_of(batch), batch["input_ids"].numel()) for batch in batches])
    everyone = [entry for entries in found for entry in entries]
    originals = [groups for groups, _ in everyone if groups]
    if len(originals) < len(everyone):
        return None
    # No bin has more tokens than TRL's largest micro-batch of this step, so none needs more memory.
    budget = min(max(size for _, size in everyone), limit)
    # A pass that runs in buckets leaves out the padding itself, so its bins can be as few as fit.
    sort: Split = functools.partial(by_width, cost=budget if forward_pass.uses_buckets else call_cost(device))
    bins = regroup(originals, budget, ranks.world_size(), fit if forward_pass.packs else sort)

    mine, micro_batches = ranks.my_share(bins), []
    for bin, reference in zip(mine, reference_logps([bin.groups for bin in mine]), strict=True):
        padded = batch_of(bin.groups, pad_token_id, 1 if forward_pass.packs else forward_pass.multiple)
        batch = {key: value.to(device) for key, value in padded.items()}
        packed = pack(bin.groups, batch["input_ids"].size(1), device) if forward_pass.packs else None
        micro_batches.append(MicroBatch(batch, packed, reference.to(device), bin))
    tokens = sum(len(ids) for bin in bins for group in bin.groups for ids in group.ids)
    return StepPlan(micro_batches, len(batches), tokens)


def mean_metrics(plan: StepPlan, metrics: Sequence[Mapping[str, float | Tensor]]) -> dict[str, float]:
    """The step's metrics over all ranks, from those of each of this rank's micro-batches."""
    sums: dict[str, float | Tensor] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for micro_batch, found in zip(plan.micro_batches, metrics, strict=True):
        assert micro_batch.bin
        weight = metric_weights(micro_batch.bin)
        for name, value in found.items():
            sums[name] += value * weight[name]
            weights[name] += weight[name]
    everyone = ranks.gather({name: (float(sums[name]), weights[name]) for name in sums})
    means = {}
    for name in sums:
        total, count = map(sum, zip(*(one[name] for one in everyone), strict=True))
        means[name] = total / count if count else 0.0
    return means


def worst_extent(longest: int, completions: int, pairs: int, limit: int | None) -> Extent:
    """That of `pairs` of the longest kind, or less if they are regrouped under a `limit`."""
    tokens = pairs * completions * longest
    return Extent(min(tokens, max(limit or tokens, completions * longest)), longest, completions)
