"""Sampling from the policy during training, on all ranks at once.

A sharded policy is gathered if it fits, so that each rank can go at its own pace. Otherwise it stays sharded, and the
ranks call it in lockstep.
"""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ..internals import fsdp, zero3
from ..internals.shards import gathered_bytes, is_sharded
from ..system import models, ranks
from ..system.memory import free_memory
from ..system.models import Model, inference
from .decoding import Decoding, LogitsFunction

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

ROOM_TO_GATHER = 1.5  # times the whole model's size; the rest is for the key-value cache


class Call(IntEnum):
    """A recurrent layer reads other weights for a prompt than for one more token, so ZeRO-3 needs the kinds apart."""

    NONE = 0
    DECODE = 1
    PREFILL = 2

    @classmethod
    def of(cls, kwargs: Mapping[str, torch.Tensor]) -> "Call":
        return cls.DECODE if kwargs.get("cache") is not None and kwargs["input_ids"].size(1) == 1 else cls.PREFILL


@dataclass
class SharedPolicy:
    model: Model
    is_in_lockstep: bool = False

    def share_out(self, items: Sequence[T], work: Callable[[list[T]], Sequence[R]]) -> list[R]:
        """`ranks.share_out`, for `work` that calls the model any number of times."""
        mine = ranks.my_share(items)

        def run() -> Sequence[R]:
            with Lockstep(self.model).running() if self.is_in_lockstep else contextlib.nullcontext():
                return work(mine) if mine else []

        return ranks.in_order(ranks.on_each(run), len(items))


@contextlib.contextmanager
def shared_policy(wrapped: nn.Module | None, model: Model, gather: bool | None) -> Iterator[SharedPolicy]:
    """Every rank must enter. With `gather` at None, the free memory decides."""
    if not is_sharded(model):
        yield SharedPolicy(model)
        return
    is_fsdp = bool(fsdp.fsdp_units(model))
    if is_fsdp and getattr(model, "is_quantized", False):  # only FSDP's own gathering keeps the quantization state
        gather = False
    elif gather is None:
        needed, free = gathered_bytes(model), min(ranks.gather(free_memory(models.device())))
        gather = free >= ROOM_TO_GATHER * needed
        if not gather and ranks.rank() == 0:
            logger.info(
                "Sampling from the shards: the policy has %.1f GB, and %.1f GB are free.", needed / 1e9, free / 1e9
            )
    if gather:
        with fsdp.unsharded(model) if is_fsdp else zero3.gather_for_generation(wrapped, model):
            yield SharedPolicy(model)
    else:
        with contextlib.nullcontext() if is_fsdp else zero3.generating_from_shards(wrapped, model, Call.of):
            yield SharedPolicy(model, is_in_lockstep=True)
        fsdp.reshard(model)


class Lockstep:
    """Before each call of the model the ranks vote on its kind. One with no such call fills in with a token."""

    def __init__(self, model: Model) -> None:
        self.model, self.is_filling, self.is_inside = model, False, False
        with inference(model):
            self.filler = Decoding(LogitsFunction(model), [[0]])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with (
                self.model.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True),
                self.model.register_forward_hook(self._after),
            ):
                yield
        except Exception as error:
            self._require_in_step(error)
            self._fill_until(Call.NONE)
            raise
        self._fill_until(Call.NONE)

    def _before(self, module: nn.Module, args: object, kwargs: dict[str, torch.Tensor]) -> None:
        if not self.is_filling:
            self._require_in_step("it ran out of memory")  # the sampler is trying again with a smaller batch
            self._fill_until(Call.of(kwargs))
            self.is_inside = True

    def _after(self, *_: object) -> None:
        self.is_inside = False

    def _fill_until(self, wanted: Call) -> None:
        while True:
            vote = torch.tensor(int(wanted), device=models.device())
            dist.all_reduce(vote, dist.ReduceOp.MAX)
            if (kind := vote.item()) == wanted:
                return
            self.is_filling = True
            with inference(self.model):
                if kind == Call.PREFILL:
                    Decoding(self.filler.forward, [[0]])
                else:
                    copy.deepcopy(self.filler, {id(self.filler.forward): self.filler.forward}).advance([0])
            self.is_filling = False

    def _require_in_step(self, cause: object) -> None:
        """The others are waiting inside the model for this rank. Only its exit frees them, by the launcher."""
        if self.is_inside:
            raise SystemExit(
                f"Rank {ranks.rank()} failed inside the sharded policy while sampling: {cause}. Earlier checkpoints "
                "are untouched. If memory ran out, lower `max_new_tokens` or `max_length`."
            )
