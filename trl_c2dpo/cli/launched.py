"""Joining the other ranks, for commands that have no Trainer to do it."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta


@contextlib.contextmanager
def process_group(takes_device: bool = True) -> Iterator[None]:
    """Under a launcher, join the other ranks. They trade only Python objects, and wait for the slowest."""
    import torch.distributed as dist

    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if takes_device:
        use_own_device()
    dist.init_process_group("gloo", timeout=timedelta(days=7))
    try:
        yield
    finally:
        dist.destroy_process_group()


def use_own_device() -> None:
    import torch

    from ..system.models import device

    if device().type != "cpu":
        torch.accelerator.set_device_index(device())
