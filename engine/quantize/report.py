"""What became of each tensor."""

import math
from typing import NamedTuple

from engine.errors import InputError


class Written(NamedTuple):
    name: str
    kind: str  # how it is stored
    size: int  # values
    nbytes: int
    error: float  # its length, relative to the tensor's


def relative_error(squared_error: float, squared_length: float) -> float:
    return math.sqrt(max(squared_error, 0) / squared_length) if squared_length else 0.0


def require_finite(name: str, kind: str, squared_error: float, squared_length: float) -> None:
    if not math.isfinite(squared_length):
        raise InputError(f"the weight {name} is not finite: the model or adapter is damaged")
    if not math.isfinite(squared_error):
        raise InputError(f"the weight {name} has values too large for {kind}; bf16 can hold them")
