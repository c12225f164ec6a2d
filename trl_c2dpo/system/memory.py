"""The memory that a process can still use."""

import os
from pathlib import Path

import psutil
import torch
from torch import nn

BYTES_PER_TRAINED_WEIGHT = 16  # its gradient, Adam's two moments, and the step's working copy


def spare_memory(model: nn.Module, shards: int = 1) -> float:
    """What is left on the model's device once its gradients and optimizer states exist, split between `shards`."""
    trainable = sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters() if p.requires_grad)
    devices = {p.device for p in model.parameters() if p.device.type not in ("cpu", "mps", "meta")}
    free = min(map(free_memory, devices or [torch.device("cpu")]))
    return max(free - BYTES_PER_TRAINED_WEIGHT * trainable / shards, 0)


def free_memory(device: torch.device) -> float:
    if device.type in ("cpu", "mps"):
        return _free_on_host()
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached


def _free_on_host() -> float:
    """This process's share."""
    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's limit, which psutil does not see
        limit = Path("/sys/fs/cgroup", name)
        if limit.exists() and (text := limit.read_text("ascii").strip()).isdigit():
            free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
