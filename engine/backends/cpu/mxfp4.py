"""Quantizing to MXFP4 and back, on the host. `engine.ops.mxfp4` describes the format."""

import numpy as np

from engine.graph.dtypes import HostArray, bfloat16
from engine.ops.mxfp4 import BLOCK, EXPONENT_BIAS, PAIRS, SCALES, Stored

DTYPE = bfloat16  # which holds every value exactly
LARGEST = 7  # over its scale, of a block's values. Beyond it, the next scale is nearer than 6 is

with np.errstate(all="ignore"):
    # The two values of a byte of codes as one word, by the scale's byte and then by that byte.
    _WORDS = (SCALES[:, None, None] * PAIRS).astype(DTYPE).view(np.uint32).ravel()


def dequantize(matrix: Stored[HostArray]) -> HostArray:
    codes, scales = matrix.codes.reshape(-1, BLOCK // 2), matrix.scales.reshape(-1, 1)
    words = _WORDS.take(scales.astype(np.uint16) << 8 | codes)
    return np.asarray(words.view(DTYPE).reshape(len(matrix.codes), -1))


def quantize(rows: HostArray, noise: HostArray | None = None) -> Stored[HostArray]:
    """Round to the nearest level or, given 16 random bits for each value, stochastically.

    Either way, values that came from MXFP4 stay as they are.
    """
    blocks = rows.astype(np.float32).reshape(-1, BLOCK)
    sizes = np.abs(blocks)
    exponents = np.frexp(sizes.max(axis=1, keepdims=True) / LARGEST)[1].clip(1 - EXPONENT_BIAS)
    sizes *= np.ldexp(np.float32(1), -exponents)
    # The levels' numbers: they are 1/2 apart up to 2, then 1 apart up to 4, and then comes 6.
    numbers = np.minimum(np.minimum(2 * sizes, sizes + 2), np.minimum(sizes / 2 + 4, 7))
    numbers += 0.5 if noise is None else noise.reshape(blocks.shape) / np.float32(1 << 16)
    codes = numbers.astype(np.uint8) | np.signbit(blocks).view(np.uint8) << 3
    pairs, scales = codes[:, ::2] | codes[:, 1::2] << 4, exponents + EXPONENT_BIAS
    return Stored(pairs.reshape(len(rows), -1), scales.astype(np.uint8).reshape(len(rows), -1))
