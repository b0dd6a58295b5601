"""Rounding a group of weights to evenly spaced levels, and choosing those levels."""

from typing import NamedTuple

import numpy as np

from engine.backends.cpu.compiler import helper
from engine.backends.cpu.intrinsics import Pointer, larger, smaller
from engine.backends.cpu.kernels.scalar import HALF, INFINITY, ONE, ZERO, Float


class Grid(NamedTuple):
    """The values offset + step * n, for the whole numbers n from low to high."""

    step: Float
    offset: Float
    low: Float
    high: Float


@helper
def reciprocal(x: Float) -> Float:
    inverse = ONE / x
    return inverse if abs(inverse) < INFINITY else ZERO


@helper
def clamped(x: Float, low: Float, high: Float) -> Float:
    return smaller(larger(x, low), high)


@helper
def bounds(x: Pointer, length: int) -> tuple[Float, Float]:
    least, most = INFINITY, -INFINITY
    for i in range(length):
        least, most = smaller(least, x[i]), larger(most, x[i])
    return least, most


@helper
def extreme(x: Pointer, length: int) -> Float:
    """The first of the values that lie farthest from zero."""
    least, most = bounds(x, length)
    if most == -least:
        for i in range(length):
            if abs(x[i]) == most:
                return x[i]
    return most if most > -least else least


@helper
def misfit(x: Pointer, weights: Pointer, length: int, grid: Grid) -> Float:
    """The weighted squared error of rounding to `grid`."""
    inverse, total = reciprocal(grid.step), ZERO
    for i in range(length):
        value = x[i] - grid.offset
        error = value - grid.step * np.rint(clamped(value * inverse, grid.low, grid.high))
        total += weights[i] * error * error
    return total


@helper
def place(x: Pointer, length: int, grid: Grid, stored: Grid, levels: Pointer) -> Float:
    """Each value's nearest level, counted from the lowest. Ties go up, as in llama.cpp.

    Returns the squared error of those levels on the grid as it is `stored`.
    """
    inverse, shift, total = reciprocal(grid.step), HALF - grid.low, ZERO
    for i in range(length):
        value = x[i]
        level = np.trunc(clamped((value - grid.offset) * inverse, grid.low, grid.high) + shift)
        levels[i] = np.int32(level)
        error = value - stored.offset - stored.step * (level + grid.low)
        total += error * error
    return total
