"""The MXFP4 format of a matrix: blocks of 32 values in a row, of 4 bits each, with one scale.

A value is the level that its code selects, times 2 ** (its block's scale - 127).
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from engine.graph import dtypes
from engine.graph.shapes import Spec, fixed
from engine.graph.tensor import Tensor
from engine.ops.constants import literal
from engine.ops.indexing import take_rows

BLOCK, EXPONENT_BIAS = 32, 127
MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
LEVELS = np.append(MAGNITUDES, -MAGNITUDES)
# By a byte's value: its two levels, and what it stands for as a scale.
PAIRS = np.stack([np.tile(LEVELS, 16), LEVELS.repeat(16)], axis=1)
SCALES = np.append(np.exp2(np.arange(255.0) - EXPONENT_BIAS), np.nan).astype(np.float32)

T = TypeVar("T")


class Stored(NamedTuple, Generic[T]):
    """The two arrays of bytes of a matrix in MXFP4, which each have the matrix's rows."""

    codes: T  # the first of two values is in the low half of a byte
    scales: T


def specs(rows: int, columns: int) -> Stored[Spec]:
    return Stored(*(Spec((rows, columns // n), dtypes.uint8) for n in (2, BLOCK)))


def dequantize(matrix: Stored[Tensor]) -> Tensor:
    rows, blocks = fixed(matrix.scales.shape)
    codes, scales = (x.flatten().to(dtypes.int32) for x in matrix)
    levels = take_rows(literal(PAIRS), codes).reshape(rows * blocks, BLOCK)
    return (levels * take_rows(literal(SCALES[:, None]), scales)).reshape(rows, blocks * BLOCK)
