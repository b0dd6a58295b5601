"""Dequantizing MXFP4 within a kernel; `engine.ops.mxfp4` describes the layout."""

import numpy as np

from engine.backends.cpu.compiler import helper
from engine.backends.cpu.intrinsics import Pointer, float_from_bits, uint8_at
from engine.backends.cpu.kernels.scalar import Float
from engine.backends.cpu.native import Matrix
from engine.ops.mxfp4 import BLOCK, SCALES

HALF_BITS, ONE_BITS = (int(np.float32(x).view(np.int32)) for x in (0.5, 1))


@helper
def level(code: int) -> Float:
    """Return a code's level by building its bits, as a table would not vectorize.

    From 1 on, the code's exponent and mantissa count up as a float32's do.
    """
    magnitude = code & 7
    bits = magnitude * HALF_BITS if magnitude < 2 else ONE_BITS + (magnitude - 2 << 22)
    return float_from_bits(bits | (code & 8) << 28)


@helper
def decode(codes: Matrix, scales: Matrix, first: int, count: int, values: Pointer) -> None:
    """Write `count` of a weight's values from `first` on. They must be whole blocks."""
    for start in range(0, count, BLOCK):
        scale = SCALES[uint8_at(scales.address, (first + start) // BLOCK)[0]]
        pairs = uint8_at(codes.address, (first + start) // 2)
        for i in range(BLOCK // 2):
            values[start + 2 * i] = level(pairs[i] & 15) * scale
            values[start + 2 * i + 1] = level(pairs[i] >> 4) * scale
