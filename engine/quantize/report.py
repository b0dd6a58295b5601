"""The type, size and quantization error of each tensor that was written."""

import math
from typing import NamedTuple

from engine.errors import InputError


class Written(NamedTuple):
    """The outcome of quantizing one tensor."""

    name: str
    kind: str  # the stored type, such as Q4_K or NF4
    size: int  # the number of values
    nbytes: int
    error: float  # the L2 norm of the error, relative to the tensor's


def relative_error(squared_error: float, squared_norm: float) -> float:
    return math.sqrt(max(squared_error, 0) / squared_norm) if squared_norm else 0.0


def require_finite(name: str, kind: str, squared_error: float, squared_norm: float) -> None:
    if not math.isfinite(squared_norm):
        raise InputError(f"the weight {name} is not finite: the model or adapter is damaged")
    if not math.isfinite(squared_error):
        raise InputError(f"the weight {name} has values too large for {kind}; bf16 can hold them")
