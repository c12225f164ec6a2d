"""Loading a whole model in a process that shards the one it trains."""

import contextlib
from collections.abc import Iterator

from accelerate.utils import patch_environment
from transformers.integrations import deepspeed


@contextlib.contextmanager
def unpartitioned() -> Iterator[None]:
    """Hide ZeRO-3 and FSDP from `from_pretrained`, which would leave each rank a shard or no weights at all."""
    config = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        with patch_environment(fsdp_cpu_ram_efficient_loading="false"):
            yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config
