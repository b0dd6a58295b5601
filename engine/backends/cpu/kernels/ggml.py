"""Quantization kernels for ggml's tensor types; see `engine.backends.cpu.quantization`.

Arrays are flat, and a work item is a block. `group`, the number of values that share a scale, is an
argument because LLVM would unroll a loop of known length instead of vectorizing it.
"""

import numpy as np

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import Pointer, float16_at, float32_at, int32_at, uint8_at
from engine.backends.cpu.intrinsics import round_to_float16 as round_fp16
from engine.backends.cpu.kernels.grids import (
    Grid,
    absmax,
    clamp,
    min_max,
    quantize,
    reciprocal,
    weighted_error,
)
from engine.backends.cpu.kernels.scalar import INFINITY, ONE, ZERO, Float
from engine.backends.cpu.native import Matrix, Task

BELOW_HALF = np.nextafter(np.float32(0.5), ZERO)
MIN_FLOAT16 = np.float32(np.finfo(np.float16).smallest_subnormal)


@helper
def at(vector: Matrix, index: int) -> Pointer:
    return float32_at(vector.address, index)


@helper
def weighted(x: Matrix, importance: Matrix, start: int) -> tuple[Pointer, Pointer]:
    """Return pointers to the values from `start` on, and to the importance of each."""
    return at(x, start), at(importance, start % importance.columns)


@helper
def pack(levels: Pointer, shift: int, bits: int, address: int, length: int) -> None:
    """Pack bit fields: byte j gets `bits` bits, from `shift` up, of levels j, j + length, ..."""
    packed = uint8_at(address, 0)
    for j in range(length):
        byte = np.int32(0)
        for field in range(8 // bits):
            part = levels[field * length + j] >> shift & (1 << bits) - 1
            byte = np.int32(byte | part << field * bits)
        packed[j] = byte


@helper
def super_scale(largest: Float, multiples: int) -> Float:
    """Return `largest / multiples` in fp16, rounded up if a coarse subnormal would fall short."""
    unit = round_fp16(largest / np.float32(multiples))
    return unit + MIN_FLOAT16 if unit * np.float32(multiples + 1) < largest else unit


@helper
def multiple(x: Float, unit: Float, low: int, high: int) -> int:
    return int(np.rint(clamp(x * reciprocal(unit), np.float32(low), np.float32(high))))


@helper
def grid_of(scale: Float, offset: Float, bits: int, has_offset: int) -> Grid:
    """Return the grid of a type that is not a K-quant. Q8_0 leaves its lowest level unused."""
    count = np.float32(1 << bits)
    low = ZERO if has_offset else np.float32(bits == 8) - count / np.float32(2)
    return Grid(scale, offset, low, (count if has_offset else count / np.float32(2)) - ONE)


@kernel
def init_grid(task: Task, x: Matrix, grids: Matrix, group: int, bits: int, has_offset: int) -> None:
    """Find each block's scale and offset such that its levels just cover its values."""
    _, _, low, high = grid_of(ZERO, ZERO, bits, has_offset)
    for block in range(task.start, task.stop):
        values, grid = at(x, block * group), at(grids, 2 * block)
        if has_offset:
            x_min, x_max = min_max(values, group)
            grid[0], grid[1] = (x_max - x_min) / high, x_min
        else:
            peak = absmax(values, group)
            grid[0], grid[1] = abs(peak) / high if bits == 8 else peak / low, ZERO


@kernel
def refine(
    task: Task, x: Matrix, importance: Matrix, grids: Matrix, group: int, bits: int, has_offset: int
) -> None:
    """Try slightly stretched and shifted grids, and keep each block's with the least error."""
    for block in range(task.start, task.stop):
        (values, weights), best = weighted(x, importance, block * group), at(grids, 2 * block)
        scale, offset, low, high = grid_of(best[0], best[1], bits, has_offset)
        reach, best_error = max(-low, high), INFINITY
        for stretch in range(-16, 17):
            tried = round_fp16(scale * reach / (reach + np.float32(stretch / 12)))
            for shift in range(-2 * has_offset, 2 * has_offset + 1):
                grid = Grid(tried, round_fp16(offset + tried * np.float32(shift / 4)), low, high)
                error = weighted_error(values, weights, group, grid)
                if error < best_error:
                    best[0], best[1], best_error = grid.scale, grid.offset, error


@kernel
def quantize_q4_q5(
    task: Task,
    x: Matrix,
    grids: Matrix,
    levels: Matrix,
    output: Matrix,
    errors: Matrix,
    group: int,
    bits: int,
    has_offset: int,
) -> None:
    """Write Q4_0, Q4_1, Q5_0 or Q5_1 blocks: scale, any offset, any fifth bits, low four bits."""
    for block in range(task.start, task.stop):
        grid = grid_of(at(grids, 2 * block)[0], at(grids, 2 * block)[1], bits, has_offset)
        stored = Grid(round_fp16(grid.scale), round_fp16(grid.offset), grid.low, grid.high)
        chosen = int32_at(levels.address, 0)
        at(errors, block)[0] = quantize(at(x, block * group), group, grid, stored, chosen)
        address = output.address + block * output.stride
        float16_at(address, 0)[0] = grid.scale
        if has_offset:
            float16_at(address, 1)[0] = grid.offset
        address += 2 + 2 * has_offset
        if bits == 5:
            high_bits = np.int32(0)
            for i in range(group):
                high_bits = np.int32(high_bits | np.int32(chosen[i] >> 4) << np.int32(i))
            for i in range(4):
                uint8_at(address, i)[0] = high_bits >> 8 * i
            address += 4
        pack(chosen, 0, 4, address, group // 2)


@kernel
def quantize_q8_0(
    task: Task, x: Matrix, grids: Matrix, output: Matrix, errors: Matrix, group: int
) -> None:
    """Write Q8_0 blocks: a scale and signed bytes. Ties go away from zero, as in llama.cpp."""
    for block in range(task.start, task.stop):
        values, scale = at(x, block * group), at(grids, 2 * block)[0]
        address = output.address + block * output.stride
        float16_at(address, 0)[0] = scale
        packed, total = uint8_at(address, 2), ZERO
        inverse, stored = reciprocal(scale), round_fp16(scale)
        for i in range(group):
            value = values[i]
            exact = clamp(value * inverse, np.float32(-127), np.float32(127))
            level = np.trunc(exact + (BELOW_HALF if exact > ZERO else -BELOW_HALF))
            packed[i] = np.int32(level)
            total += (value - level * stored) * (value - level * stored)
        at(errors, block)[0] = total


@kernel
def quantize_q4_q5_k(
    task: Task,
    x: Matrix,
    importance: Matrix,
    levels: Matrix,
    output: Matrix,
    errors: Matrix,
    group: int,
    bits: int,
) -> None:
    """Write Q4_K or Q5_K blocks: 8 groups, each with a 6-bit scale and a 6-bit offset.

    Both are multiples of an fp16 super-scale. Those near a group's min-max grid are tried as they
    will be stored, so their own rounding counts in the error. An offset cannot be positive.
    """
    top = np.float32((1 << bits) - 1)
    for block in range(task.start, task.stop):
        max_range = max_offset = total = ZERO
        for g in range(8):
            x_min, x_max = min_max(at(x, (8 * block + g) * group), group)
            max_range = max(max_range, x_max - min(x_min, ZERO))
            max_offset = max(max_offset, -x_min)
        address = output.address + block * output.stride
        units, multiples = float16_at(address, 0), uint8_at(address, 4)
        # 61 of 63 leaves the search room above the largest multiples.
        units[0], units[1] = super_scale(max_range / top, 61), super_scale(max_offset, 61)
        for g in range(8):
            values, weights = weighted(x, importance, (8 * block + g) * group)
            x_min, x_max = min_max(values, group)
            s0 = multiple((x_max - min(x_min, ZERO)) / top, units[0], 0, 63)
            d0 = multiple(-x_min, units[1], 0, 63)
            best, best_error, best_s, best_d = Grid(ZERO, ZERO, ZERO, top), INFINITY, 0, 0
            for s in range(max(s0 - 3, 0), min(s0 + 3, 64)):
                for d in range(max(d0 - 4, 0), min(d0 + 4, 64)):
                    grid = Grid(units[0] * np.float32(s), -units[1] * np.float32(d), ZERO, top)
                    error = weighted_error(values, weights, group, grid)
                    if error < best_error:
                        best, best_error, best_s, best_d = grid, error, s, d
            if g < 4:
                multiples[g], multiples[g + 4] = best_s, best_d
            else:  # the low halves share a byte, and the high bits go above the first four's
                multiples[g + 4] = best_s & 15 | best_d << 4
                multiples[g - 4] |= best_s >> 4 << 6
                multiples[g] |= best_d >> 4 << 6
            total += quantize(values, group, best, best, int32_at(levels.address, g * group))
        at(errors, block)[0] = total if units[0] + units[1] < INFINITY else INFINITY
        address += 16
        if bits == 5:
            pack(int32_at(levels.address, 0), 4, 1, address, group)
            address += group
        for pair in range(4):
            pack(int32_at(levels.address, 2 * pair * group), 0, 4, address + pair * group, group)


@kernel
def quantize_q6_k(
    task: Task,
    x: Matrix,
    importance: Matrix,
    levels: Matrix,
    output: Matrix,
    errors: Matrix,
    group: int,
) -> None:
    """Write Q6_K blocks: 16 groups, each with a signed 8-bit multiple of one fp16 super-scale."""
    low, high = np.float32(-32), np.float32(31)
    for block in range(task.start, task.stop):
        address, total = output.address + block * output.stride, ZERO
        multiples, unit = uint8_at(address, 192), float16_at(address + 208, 0)
        # 124 of 127 leaves the search room above the largest scale.
        unit[0] = super_scale(abs(absmax(at(x, 16 * block * group), 16 * group) / low), 124)
        for g in range(16):
            values, weights = weighted(x, importance, (16 * block + g) * group)
            s0 = multiple(absmax(values, group) / low, unit[0], -128, 127)
            best, best_error, best_s = Grid(ZERO, ZERO, low, high), INFINITY, 0
            for change in range(-2, 10):
                s = max(min(s0 + (change if s0 > 0 else -change), 127), -128)
                grid = Grid(unit[0] * np.float32(s), ZERO, low, high)
                error = weighted_error(values, weights, group, grid)
                if error < best_error:
                    best, best_error, best_s = grid, error, s
            multiples[g] = best_s
            total += quantize(values, group, best, best, int32_at(levels.address, g * group))
        at(errors, block)[0] = total if unit[0] < INFINITY else INFINITY
        for half in range(2):
            chosen = int32_at(levels.address, 8 * half * group)
            pack(chosen, 0, 4, address + 64 * half, 4 * group)
            pack(chosen, 4, 2, address + 128 + 32 * half, 2 * group)
