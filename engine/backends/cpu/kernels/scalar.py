"""Helpers of the kernels: scalar functions that vectorize, loops over a row, parts of matrices."""

from typing import Any

import numpy as np

from engine.backends.cpu.compiler import helper
from engine.backends.cpu.intrinsics import Pointer, call_gemm, float_from_bits, fmax, int32_at
from engine.backends.cpu.native import Matrix
from engine.ops.packed import PANEL
from engine.ops.recurrence import Chunk

Float = Any  # a float32 inside a kernel; a Python literal would widen its loop to float64

ZERO, HALF, ONE, INFINITY = (np.float32(x) for x in (0, 0.5, 1, np.inf))
LN2, LOG2_E = np.float32(np.log(2)), np.float32(1 / np.log(2))
LOWEST, HIGHEST = np.float32(-87), np.float32(np.log(np.finfo(np.float32).max))
C2, C3, C4, C5, C6, C7 = (np.float32(1 / n) for n in (2, 6, 24, 120, 720, 5040))
ATANH_SERIES: Any = tuple(np.float32(1 / n) for n in range(15, 0, -2))  # from the highest power
ERFC_FIT: Any = (  # from the highest power down
    *np.array([0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807], np.float32),
    *np.array([-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223], np.float32),
)


@helper
def choose(condition: Any, a: Any, b: Any) -> Any:
    return a if condition else b


@helper
def exp(x: Float) -> Float:
    """Return e^x as 2^n e^r with |r| <= ln(2) / 2, where the series to r^7 is exact in float32.

    libm's exp is a function call, which would keep a loop from being vectorized.
    """
    n = np.floor((x if x > LOWEST else LOWEST) * LOG2_E + HALF)
    n = n if n < np.float32(127) else np.float32(127)
    r = x - n * LN2
    series = ONE + r * (ONE + r * (C2 + r * (C3 + r * (C4 + r * (C5 + r * (C6 + r * C7))))))
    result = series * float_from_bits((np.int32(n) + 127) << 23)
    result = INFINITY if x > HIGHEST else result
    return ZERO if x < LOWEST else result


@helper
def softplus(x: Float) -> Float:
    """Return log(1 + e^x), by the series of log(1 + u) = 2 atanh(u / (2 + u)) with u = e^-|x|."""
    u = exp(-abs(x))
    z, series = u / (ONE + ONE + u), ZERO
    for coefficient in ATANH_SERIES:
        series = series * z * z + coefficient
    return fmax(x, ZERO) + (z + z) * series


@helper
def erfc(x: Float) -> Float:
    """Return erfc(x) by Numerical Recipes' Chebyshev fit, whose relative error is 1.2e-7."""
    t, fit = ONE / (ONE + HALF * abs(x)), ZERO
    for coefficient in ERFC_FIT:
        fit = fit * t + coefficient
    tail = t * exp(fit - x * x)
    return ONE + ONE - tail if x < ZERO else tail


@helper
def hash_mix(bits: Any, word: int) -> Any:
    bits = np.uint32(bits ^ np.uint32(word) * np.uint32(0x9E3779B9))
    bits = np.uint32((bits ^ bits >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ bits >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ bits >> np.uint32(16))


@helper
def noise(a: int, b: int, c: int) -> Any:
    return hash_mix(hash_mix(hash_mix(np.uint32(0), a), b), c) >> np.uint32(8)


@helper
def block(matrix: Matrix, top: int, rows: int, left: int, columns: int) -> Matrix:
    """Return a part of a float32 matrix."""
    return Matrix(matrix.address + 4 * (top * matrix.stride + left), matrix.stride, rows, columns)


@helper
def multiply(gemm: int, a: Matrix, b: Matrix, c: Matrix, accumulate: bool) -> None:
    """Call a variant of `microkernels.gemm.function` on dense matrices, as they are stored."""
    call_gemm(
        gemm, a.address, a.stride, a.rows, a.columns, b.address, b.stride, b.rows, b.columns,
        c.address, c.stride, c.rows, c.columns, PANEL, accumulate,
    )  # fmt: skip


@helper
def chunk_at(chunks: Matrix, number: int) -> Chunk:
    x = int32_at(chunks.address, number * chunks.stride)
    return Chunk(x[0] + 0, x[1] + 0, x[2] + 0, x[3] + 0, x[4] + 0)  # + 0 widens to int64


@helper
def dot(a: Pointer, b: Pointer, length: int) -> Float:
    total = ZERO
    for i in range(length):
        total += a[i] * b[i]
    return total


@helper
def maximum(x: Pointer, length: int) -> Float:
    top = -INFINITY
    for i in range(length):
        top = fmax(top, x[i])
    return top


@helper
def exponentiate(x: Pointer, length: int, shift: Float) -> Float:
    """Replace x by exp(x - shift), and return its sum."""
    total = ZERO
    for i in range(length):
        x[i] = exp(x[i] - shift)
        total += x[i]
    return total


@helper
def scale(x: Pointer, length: int, factor: Float) -> None:
    for i in range(length):
        x[i] *= factor


@helper
def softcap(x: Pointer, length: int, cap: Float) -> None:
    if cap:
        for i in range(length):
            x[i] = cap - (cap + cap) / (ONE + exp((x[i] + x[i]) / cap))


@helper
def softcap_grad(grad: Float, capped: Float, cap: Float) -> Float:
    return grad * (ONE - capped * capped / (cap * cap)) if cap else grad


@helper
def clear(x: Pointer, start: int, stop: int) -> None:
    for i in range(start, stop):
        x[i] = ZERO
