"""Encoders for ggml's tensor types. An item is a row of float32 values.

Each takes the columns' `importance`, which may be absent; writes the row's bytes to `output`; and
writes its squared error and its squared length to `errors`. `group`, the number of values that
share a scale, is an argument because LLVM unrolls a loop of known length instead of vectorising it.
"""

import numpy as np

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import (
    Pointer,
    float16_at,
    float32_at,
    int32_at,
    round_to_float16,
    row,
    uint8_at,
)
from engine.backends.cpu.kernels.grids import (
    Grid,
    bounds,
    clamped,
    extreme,
    misfit,
    place,
    reciprocal,
    squared_error,
    weigh,
)
from engine.backends.cpu.kernels.scalar import INFINITY, ONE, ZERO, Float, dot
from engine.backends.cpu.native import Matrix, Task

K = 256  # values in a K-quant's block
BELOW_HALF = np.nextafter(np.float32(0.5), ZERO)


@helper
def values_at(x: Matrix, r: int, column: int) -> Pointer:
    return float32_at(x.address, r * x.stride + column)


@helper
def report(x: Matrix, r: int, error: Float, errors: Matrix) -> None:
    row(errors, r)[0], row(errors, r)[1] = error, dot(row(x, r), row(x, r), x.columns)


@helper
def pack(levels: Pointer, shift: int, bits: int, address: int, length: int) -> None:
    """Byte j holds `bits` bits, from `shift` up, of levels j, j + length and so on."""
    packed = uint8_at(address, 0)
    for j in range(length):
        byte = 0
        for field in range(8 // bits):
            byte |= (levels[field * length + j] >> shift & (1 << bits) - 1) << field * bits
        packed[j] = byte


@helper
def refined(x: Pointer, weights: Pointer, length: int, spanning: Grid, shifts: int) -> Grid:
    """The best of the grids that are a little wider or narrower, and perhaps shifted."""
    best, least = spanning, INFINITY
    span = spanning.high if shifts else -spanning.low
    for stretch in range(-16, 17):
        step = round_to_float16(spanning.step * span / (span + np.float32(stretch / 12)))
        for shift in range(-shifts, shifts + 1):
            offset = round_to_float16(spanning.offset + step * np.float32(shift / 4))
            grid = Grid(step, offset, spanning.low, spanning.high)
            cost = misfit(x, weights, length, grid)
            if cost < least:
                best, least = grid, cost
    return best


@kernel
def floats(task: Task, x: Matrix, output: Matrix, errors: Matrix) -> None:
    for r in range(task.start, task.stop):
        values, stored, total = row(x, r), row(output, r), ZERO
        for i in range(x.columns):
            stored[i] = values[i]
        for i in range(x.columns):
            total += (values[i] - stored[i]) * (values[i] - stored[i])
        report(x, r, total, errors)


@kernel
def simple(
    task: Task,
    x: Matrix,
    importance: Matrix,
    output: Matrix,
    errors: Matrix,
    scratch: Matrix,
    group: int,
    bits: int,
    has_offset: int,
) -> None:
    """Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0: a step, perhaps an offset, any fifth bits, and the rest."""
    weights = row(scratch, task.worker)
    levels = int32_at(scratch.address, task.worker * scratch.stride + K)
    top, middle = np.float32((1 << bits) - 1), np.float32(1 << bits - 1)
    for r in range(task.start, task.stop):
        address, total = output.address + r * output.stride, ZERO
        for block in range(x.columns // group):
            values = values_at(x, r, block * group)
            if has_offset:
                least, most = bounds(values, group)
                grid = Grid((most - least) / top, least, ZERO, top)
            elif bits == 8:
                least, most = bounds(values, group)
                grid = Grid(max(most, -least) / (middle - ONE), ZERO, ONE - middle, middle - ONE)
            else:
                grid = Grid(extreme(values, group) / -middle, ZERO, -middle, middle - ONE)
            if importance.address:
                weigh(values, values_at(importance, 0, block * group), True, weights, group)
                grid = refined(values, weights, group, grid, 2 * has_offset)

            header = float16_at(address, 0)
            header[0] = grid.step
            if has_offset:
                header[1] = grid.offset
            address += 2 + 2 * has_offset
            stored = Grid(header[0], round_to_float16(grid.offset), grid.low, grid.high)
            if bits == 8:
                total += signed_bytes(values, group, grid.step, stored.step, address)
                address += group
                continue
            place(values, group, grid, levels)
            total += squared_error(values, group, stored, levels)
            if bits == 5:
                fifths = np.int32(0)
                for i in range(group):
                    fifths = np.int32(fifths | np.int32(levels[i] >> 4) << np.int32(i))
                for i in range(4):
                    uint8_at(address, i)[0] = fifths >> 8 * i
                address += 4
            pack(levels, 0, 4, address, 16)
            address += 16
        report(x, r, total, errors)


@helper
def signed_bytes(x: Pointer, length: int, step: Float, stored_step: Float, address: int) -> Float:
    """Q8_0's levels, whose ties go away from zero. Returns the squared error."""
    packed, inverse, total = uint8_at(address, 0), reciprocal(step), ZERO
    for i in range(length):
        exact = clamped(x[i] * inverse, np.float32(-127), np.float32(127))
        level = np.trunc(exact + (BELOW_HALF if exact > ZERO else -BELOW_HALF))
        packed[i] = np.int32(level)
        total += (x[i] - level * stored_step) * (x[i] - level * stored_step)
    return total


@helper
def nearest(x: Float, unit: Float) -> int:
    return int(np.rint(clamped(x * reciprocal(unit), np.float32(-128), np.float32(127))))


@kernel
def k_with_offsets(
    task: Task,
    x: Matrix,
    importance: Matrix,
    output: Matrix,
    errors: Matrix,
    scratch: Matrix,
    group: int,
    bits: int,
) -> None:
    """Q4_K and Q5_K. Each of 8 groups has a step and an offset, as 6-bit multiples of two units.

    Those multiples are searched directly, so that their own rounding is part of what is minimised.
    """
    weights, home = row(scratch, task.worker), task.worker * scratch.stride
    top, calibrated = np.float32((1 << bits) - 1), importance.address != 0
    reach = 2 + calibrated
    for r in range(task.start, task.stop):
        address, total = output.address + r * output.stride, ZERO
        for first in range(0, x.columns, K):
            widest = deepest = ZERO
            for g in range(8):
                least, most = bounds(values_at(x, r, first + g * group), group)
                widest, deepest = max(widest, most - min(least, ZERO)), max(deepest, -least)
            units, multiples = float16_at(address, 0), uint8_at(address, 4)
            units[0], units[1] = widest / top / np.float32(63), deepest / np.float32(63)
            for g in range(8):
                values = values_at(x, r, first + g * group)
                weigh(
                    values, values_at(importance, 0, first + g * group), calibrated, weights, group
                )
                least, most = bounds(values, group)
                least = min(least, ZERO)
                wide, deep = nearest((most - least) / top, units[0]), nearest(-least, units[1])
                wide, deep = min(wide, 63), min(deep, 63)
                best, lowest, steps, depth = Grid(ZERO, ZERO, ZERO, top), INFINITY, 0, 0
                for s in range(max(wide - reach - 1, 0), min(wide + reach, 64)):
                    for d in range(max(deep - reach - 2, 0), min(deep + reach, 64)):
                        grid = Grid(units[0] * np.float32(s), -units[1] * np.float32(d), ZERO, top)
                        cost = misfit(values, weights, group, grid)
                        if cost < lowest:
                            best, lowest, steps, depth = grid, cost, s, d
                if g < 4:
                    multiples[g], multiples[g + 4] = steps, depth
                else:  # the low halves share a byte; the high bits go above those of the first four
                    multiples[g + 4] = steps & 15 | depth << 4
                    multiples[g - 4] |= steps >> 4 << 6
                    multiples[g] |= depth >> 4 << 6
                levels = int32_at(scratch.address, home + K + g * group)
                place(values, group, best, levels)
                total += squared_error(values, group, best, levels)
            address += 16
            if bits == 5:
                pack(int32_at(scratch.address, home + K), 4, 1, address, group)
                address += group
            for pair in range(4):
                pack(int32_at(scratch.address, home + K + 64 * pair), 0, 4, address, group)
                address += group
        report(x, r, total, errors)


@kernel
def k_centred(
    task: Task,
    x: Matrix,
    importance: Matrix,
    output: Matrix,
    errors: Matrix,
    scratch: Matrix,
    group: int,
) -> None:
    """Q6_K. Each of 16 groups has a step, as a signed 8-bit multiple of one unit."""
    weights, home = row(scratch, task.worker), task.worker * scratch.stride
    low, high, calibrated = np.float32(-32), np.float32(31), importance.address != 0
    for r in range(task.start, task.stop):
        address, total = output.address + r * output.stride, ZERO
        for first in range(0, x.columns, K):
            multiples, unit = uint8_at(address, 192), float16_at(address + 208, 0)
            unit[0] = abs(extreme(values_at(x, r, first), 16 * group)) / np.float32(32 * 124)
            for g in range(16):
                values = values_at(x, r, first + g * group)
                weigh(
                    values, values_at(importance, 0, first + g * group), calibrated, weights, group
                )
                spanning = nearest(extreme(values, group) / low, unit[0])
                best, lowest, steps = Grid(ZERO, ZERO, low, high), INFINITY, 0
                for change in range(-2, 10):
                    s = max(min(spanning + (change if spanning > 0 else -change), 127), -128)
                    grid = Grid(unit[0] * np.float32(s), ZERO, low, high)
                    cost = misfit(values, weights, group, grid)
                    if cost < lowest:
                        best, lowest, steps = grid, cost, s
                multiples[g] = steps
                levels = int32_at(scratch.address, home + K + g * group)
                place(values, group, best, levels)
                total += squared_error(values, group, best, levels)
            for half in range(2):
                levels = int32_at(scratch.address, home + K + 128 * half)
                pack(levels, 0, 4, address + 64 * half, 4 * group)
                pack(levels, 4, 2, address + 128 + 32 * half, 2 * group)
            address += 210
        report(x, r, total, errors)
