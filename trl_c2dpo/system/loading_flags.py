"""How `evaluate` and `pairs` get at a language model. The flags that `train` has too mean the same."""

import os
from dataclasses import dataclass
from typing import Annotated

from ..errors import InputError

DTYPES = ("auto", "float32", "bfloat16", "float16")
DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(kw_only=True)
class LoadingFlags:
    dtype: Annotated[str | None, f"one of {', '.join(DTYPES)} (default: float32 on a CPU, else as saved)"] = None
    attn_implementation: Annotated[str | None, "the attention function, such as sdpa or eager"] = None
    trust_remote_code: Annotated[bool, "run the code that comes with the model"] = False
    load_in_4bit: Annotated[bool, "quantize with bitsandbytes, as QLoRA does"] = False
    load_in_8bit: Annotated[bool, "the same in 8 bits"] = False
    bnb_4bit_quant_type: Annotated[str, "nf4 or fp4"] = "nf4"
    use_bnb_nested_quant: Annotated[bool, "quantize the 4-bit scales too"] = False
    device_map: Annotated[str | None, "`auto` spreads one copy of each model over all GPUs, in one process"] = None
    model_revision: Annotated[str | None, "the model's branch, tag or commit on the Hub"] = None
    model_url: Annotated[str | None, "sample from a server that has the model, such as http://localhost:8000/v1"] = (
        None
    )
    model_concurrency: Annotated[int, "requests to that server in flight at once"] = 32

    def __post_init__(self) -> None:
        if self.dtype not in (None, *DTYPES):
            raise InputError(f"--dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}.")
        if self.device_map not in (None, *DEVICE_MAPS):
            raise InputError(f"--device_map must be one of {', '.join(DEVICE_MAPS)}, not {self.device_map!r}.")
        if self.device_map and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
            raise InputError("--device_map uses all the GPUs from one process. Start it without a launcher.")
        if self.model_concurrency < 1:
            raise InputError(f"--model_concurrency must be at least 1, not {self.model_concurrency}.")
        if self.load_in_4bit and self.load_in_8bit:
            raise InputError("Choose one of --load_in_4bit and --load_in_8bit.")
        if self.bnb_4bit_quant_type not in ("nf4", "fp4"):
            raise InputError(f"--bnb_4bit_quant_type must be nf4 or fp4, not {self.bnb_4bit_quant_type!r}.")
