"""How `evaluate` and `pairs` load a language model. The flags have the names and meanings of `train`'s."""

from dataclasses import dataclass
from typing import Annotated

from ..errors import InputError

DTYPES = ("auto", "float32", "bfloat16", "float16")


@dataclass(kw_only=True)
class LoadingFlags:
    dtype: Annotated[str | None, f"one of {', '.join(DTYPES)} (default: float32 on a CPU, else as saved)"] = None
    attn_implementation: Annotated[str | None, "the attention function, such as sdpa or eager"] = None
    trust_remote_code: Annotated[bool, "run the code that comes with the model"] = False
    load_in_4bit: Annotated[bool, "quantize with bitsandbytes, as QLoRA does"] = False
    load_in_8bit: Annotated[bool, "the same in 8 bits"] = False
    bnb_4bit_quant_type: Annotated[str, "nf4 or fp4"] = "nf4"
    use_bnb_nested_quant: Annotated[bool, "quantize the 4-bit scales too"] = False

    def __post_init__(self) -> None:
        if self.dtype not in (None, *DTYPES):
            raise InputError(f"--dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}.")
        if self.load_in_4bit and self.load_in_8bit:
            raise InputError("Choose one of --load_in_4bit and --load_in_8bit.")
        if self.bnb_4bit_quant_type not in ("nf4", "fp4"):
            raise InputError(f"--bnb_4bit_quant_type must be nf4 or fp4, not {self.bnb_4bit_quant_type!r}.")
