"""Rounding a group of weights to evenly spaced levels, and choosing those levels."""

from typing import NamedTuple

import numpy as np

from engine.backends.cpu.compiler import helper
from engine.backends.cpu.intrinsics import Pointer, larger, smaller
from engine.backends.cpu.kernels.scalar import HALF, INFINITY, ONE, ZERO, Float, dot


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
def weigh(x: Pointer, importance: Pointer, calibrated: bool, weights: Pointer, length: int) -> None:
    """What an error in each value costs. Large values count more: clipping them does most harm."""
    typical = np.sqrt(dot(x, x, length) / np.float32(length))
    for i in range(length):
        weights[i] = typical + abs(x[i])
    if calibrated:
        for i in range(length):
            weights[i] *= importance[i]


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
def place(x: Pointer, length: int, grid: Grid, levels: Pointer) -> None:
    """Each value's nearest level, counted from the lowest. Ties go up, as in llama.cpp."""
    inverse, shift = reciprocal(grid.step), HALF - grid.low
    for i in range(length):
        levels[i] = np.int32(clamped((x[i] - grid.offset) * inverse, grid.low, grid.high) + shift)


@helper
def squared_error(x: Pointer, length: int, grid: Grid, levels: Pointer) -> Float:
    total = ZERO
    for i in range(length):
        error = x[i] - grid.offset - grid.step * (np.float32(levels[i]) + grid.low)
        total += error * error
    return total
