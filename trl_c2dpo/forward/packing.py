"""The packed row: a batch without padding, in which each prompt appears once.

A group is laid out as its first sequence whole, then what each other sequence does not share with it. The fork comes
one token early, so that every position has one next-token label. For attention, each of these pieces is a segment of
queries; its keys are the group's shared tokens and its own.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from .batches import Group, row_numbers

IGNORED = -100


class PackedBatch(SimpleNamespace):
    """Not a dataclass: FSDP2 would hand each layer a copy of one, and what the layers note in it would be lost."""

    input_ids: Tensor  # [1, tokens], as are the next three
    position_ids: Tensor
    labels: Tensor  # the next token where it is trained on, else IGNORED
    uses: Tensor  # in how many sequences the token stands
    unpack: Tensor  # [rows, width - 1]: the packed position behind each padded one
    key_index: Tensor  # the packed position of each key, segment after segment
    query_lengths: list[int]
    key_lengths: list[int]
    query_offsets: Tensor  # the running sums of the lengths, from 0
    key_offsets: Tensor
    attended: set[torch.nn.Module]  # the attention modules that have read this batch
    unknown: set[str]  # what they asked for that the packed attention cannot do
    # Attention masks, built by the first layer and used by all.
    masks: dict[tuple[object, ...], Tensor]


def pack(groups: Sequence[Group], width: int, device: torch.device) -> PackedBatch:
    """Lay out `groups`, whose padded batch is `width` tokens wide."""
    rows = row_numbers([len(group.ids) for group in groups])
    unpack = np.zeros((sum(map(len, rows)), width), dtype=np.int64)
    pieces, keys, end = [], [], 0
    for group, numbers in zip(groups, rows, strict=True):
        start = end
        for n, (row, ids, completion_mask) in enumerate(zip(numbers, group.ids, group.masks, strict=True)):
            skip = group.shared if n else 0
            positions = np.arange(len(ids))
            labels = np.append(np.where(completion_mask, ids, IGNORED)[1:], IGNORED)
            uses = np.where(positions < group.shared, len(group.ids), 1)
            pieces.append(np.stack([ids, positions, labels, uses])[:, skip:])
            keys.append(positions + np.where(positions < skip, start, end - skip))
            unpack[row, : len(ids)] = keys[-1]
            end += len(ids) - skip
            unpack[row, len(ids) :] = end - 1  # a last token has no label, so padding reads zeros

    def tensor(array: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.as_tensor(array, dtype=dtype).to(device, non_blocking=device.type == "cuda")

    input_ids, position_ids, next_tokens, use_counts = tensor(np.concatenate(pieces, axis=1))[:, None]
    query_lengths, key_lengths = [piece.shape[1] for piece in pieces], [len(index) for index in keys]
    return PackedBatch(
        input_ids=input_ids,
        position_ids=position_ids,
        labels=next_tokens,
        uses=use_counts,
        unpack=tensor(unpack[:, :-1]),
        key_index=tensor(np.concatenate(keys)),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        query_offsets=tensor(np.cumsum([0, *query_lengths]), torch.int32),
        key_offsets=tensor(np.cumsum([0, *key_lengths]), torch.int32),
        attended=set(),
        unknown=set(),
        masks={},
    )
