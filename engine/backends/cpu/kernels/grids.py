"""Helpers that round a group of weights to a quantization grid, and measure the error."""

from typing import NamedTuple

import numpy as np

from engine.backends.cpu.compiler import helper
from engine.backends.cpu.intrinsics import Pointer, fmax, fmin
from engine.backends.cpu.kernels.scalar import HALF, INFINITY, ONE, ZERO, Float


class Grid(NamedTuple):
    """A quantization grid: the values offset + scale * n, for the integers n from low to high."""

    scale: Float
    offset: Float
    low: Float
    high: Float


@helper
def reciprocal(x: Float) -> Float:
    inverse = ONE / x
    return inverse if abs(inverse) < INFINITY else ZERO


@helper
def clamp(x: Float, low: Float, high: Float) -> Float:
    return fmin(fmax(x, low), high)


@helper
def min_max(x: Pointer, length: int) -> tuple[Float, Float]:
    x_min, x_max = INFINITY, -INFINITY
    for i in range(length):
        x_min, x_max = fmin(x_min, x[i]), fmax(x_max, x[i])
    return x_min, x_max


@helper
def absmax(x: Pointer, length: int) -> Float:
    """Return the first value of the largest magnitude, with its sign."""
    x_min, x_max = min_max(x, length)
    if x_max == -x_min:
        for i in range(length):
            if abs(x[i]) == x_max:
                return x[i]
    return x_max if x_max > -x_min else x_min


@helper
def weighted_error(x: Pointer, weights: Pointer, length: int, grid: Grid) -> Float:
    """Return the weighted squared error of rounding `x` to `grid`."""
    inverse, total = reciprocal(grid.scale), ZERO
    for i in range(length):
        value = x[i] - grid.offset
        error = value - grid.scale * np.rint(clamp(value * inverse, grid.low, grid.high))
        total += weights[i] * error * error
    return total


@helper
def quantize(x: Pointer, length: int, grid: Grid, stored: Grid, levels: Pointer) -> Float:
    """Write each value's nearest level, counted from the lowest. Ties go up, as in llama.cpp.

    Returns the squared error of those levels on `stored`, which is the grid after rounding to fp16.
    """
    inverse, shift, total = reciprocal(grid.scale), HALF - grid.low, ZERO
    for i in range(length):
        value = x[i]
        level = np.trunc(clamp((value - grid.offset) * inverse, grid.low, grid.high) + shift)
        levels[i] = np.int32(level)
        error = value - stored.offset - stored.scale * (level + grid.low)
        total += error * error
    return total
