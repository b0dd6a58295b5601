"""The stages of encoding ggml's tensor types; see `engine.backends.cpu.encoding`.

Arrays are flat, and an item is a block unless stated. `group`, the number of values that share a
step, is an argument because LLVM would unroll a loop of known length instead of vectorising it.
"""

import numpy as np

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import Pointer, float16_at, float32_at, int32_at, uint8_at
from engine.backends.cpu.intrinsics import round_to_float16 as as_stored
from engine.backends.cpu.kernels.grids import (
    Grid,
    bounds,
    clamped,
    extreme,
    misfit,
    place,
    reciprocal,
)
from engine.backends.cpu.kernels.scalar import INFINITY, ONE, ZERO, Float
from engine.backends.cpu.native import Matrix, Task

BELOW_HALF = np.nextafter(np.float32(0.5), ZERO)
FINEST = np.float32(np.finfo(np.float16).smallest_subnormal)


@helper
def at(vector: Matrix, index: int) -> Pointer:
    return float32_at(vector.address, index)


@helper
def weighted(x: Matrix, importance: Matrix, start: int) -> tuple[Pointer, Pointer]:
    """The values from `start` on, and what an error in each costs."""
    return at(x, start), at(importance, start % importance.columns)


@helper
def pack(levels: Pointer, shift: int, bits: int, address: int, length: int) -> None:
    """Byte j holds `bits` bits, from `shift` up, of levels j, j + length and so on."""
    packed = uint8_at(address, 0)
    for j in range(length):
        byte = np.int32(0)
        for field in range(8 // bits):
            part = levels[field * length + j] >> shift & (1 << bits) - 1
            byte = np.int32(byte | part << field * bits)
        packed[j] = byte


@helper
def unit_for(largest: Float, multiples: int) -> Float:
    """Tiny fp16 numbers lie far apart, so it is rounded up where the multiples would fall short."""
    unit = as_stored(largest / np.float32(multiples))
    return unit + FINEST if unit * np.float32(multiples + 1) < largest else unit


@helper
def multiple(x: Float, unit: Float, low: int, high: int) -> int:
    return int(np.rint(clamped(x * reciprocal(unit), np.float32(low), np.float32(high))))


@helper
def grid_of(step: Float, offset: Float, bits: int, has_offset: int) -> Grid:
    """Of a simple type. Q8_0 leaves its lowest level unused."""
    count = np.float32(1 << bits)
    low = ZERO if has_offset else np.float32(bits == 8) - count / np.float32(2)
    return Grid(step, offset, low, (count if has_offset else count / np.float32(2)) - ONE)


@kernel
def span(task: Task, x: Matrix, grids: Matrix, group: int, bits: int, has_offset: int) -> None:
    """The step and the offset with which a simple type's levels just reach every value."""
    _, _, low, high = grid_of(ZERO, ZERO, bits, has_offset)
    for block in range(task.start, task.stop):
        values, grid = at(x, block * group), at(grids, 2 * block)
        if has_offset:
            least, most = bounds(values, group)
            grid[0], grid[1] = (most - least) / high, least
        else:
            far = extreme(values, group)
            grid[0], grid[1] = abs(far) / high if bits == 8 else far / low, ZERO


@kernel
def refine(
    task: Task, x: Matrix, importance: Matrix, grids: Matrix, group: int, bits: int, has_offset: int
) -> None:
    """Replaces each by the best of those that are a little wider or narrower, or shifted."""
    for block in range(task.start, task.stop):
        (values, costs), best = weighted(x, importance, block * group), at(grids, 2 * block)
        step, offset, low, high = grid_of(best[0], best[1], bits, has_offset)
        reach, lowest = max(-low, high), INFINITY
        for stretch in range(-16, 17):
            tried = as_stored(step * reach / (reach + np.float32(stretch / 12)))
            for shift in range(-2 * has_offset, 2 * has_offset + 1):
                grid = Grid(tried, as_stored(offset + tried * np.float32(shift / 4)), low, high)
                cost = misfit(values, costs, group, grid)
                if cost < lowest:
                    best[0], best[1], lowest = grid.step, grid.offset, cost


@kernel
def small_blocks(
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
    """Q4_0, Q4_1, Q5_0 and Q5_1: a step, perhaps an offset, any fifth bits, and the low four."""
    for block in range(task.start, task.stop):
        grid = grid_of(at(grids, 2 * block)[0], at(grids, 2 * block)[1], bits, has_offset)
        stored = Grid(as_stored(grid.step), as_stored(grid.offset), grid.low, grid.high)
        chosen = int32_at(levels.address, 0)
        at(errors, block)[0] = place(at(x, block * group), group, grid, stored, chosen)
        address = output.address + block * output.stride
        float16_at(address, 0)[0] = grid.step
        if has_offset:
            float16_at(address, 1)[0] = grid.offset
        address += 2 + 2 * has_offset
        if bits == 5:
            fifths = np.int32(0)
            for i in range(group):
                fifths = np.int32(fifths | np.int32(chosen[i] >> 4) << np.int32(i))
            for i in range(4):
                uint8_at(address, i)[0] = fifths >> 8 * i
            address += 4
        pack(chosen, 0, 4, address, group // 2)


@kernel
def byte_blocks(
    task: Task, x: Matrix, grids: Matrix, output: Matrix, errors: Matrix, group: int
) -> None:
    """Q8_0: a step and signed bytes. Ties go away from zero, as in llama.cpp."""
    for block in range(task.start, task.stop):
        values, step = at(x, block * group), at(grids, 2 * block)[0]
        address = output.address + block * output.stride
        float16_at(address, 0)[0] = step
        packed, inverse, stored, total = (
            uint8_at(address, 2),
            reciprocal(step),
            as_stored(step),
            ZERO,
        )
        for i in range(group):
            value = values[i]
            exact = clamped(value * inverse, np.float32(-127), np.float32(127))
            level = np.trunc(exact + (BELOW_HALF if exact > ZERO else -BELOW_HALF))
            packed[i] = np.int32(level)
            total += (value - level * stored) * (value - level * stored)
        at(errors, block)[0] = total


@kernel
def k_with_offsets(
    task: Task,
    x: Matrix,
    importance: Matrix,
    levels: Matrix,
    output: Matrix,
    errors: Matrix,
    group: int,
    bits: int,
) -> None:
    """Q4_K and Q5_K. Each of 8 groups has a step and an offset, as 6-bit multiples of two units.

    The multiples near those that span a group are tried as they will be stored, so that their
    own rounding is part of what is minimised. An offset cannot be positive.
    """
    top = np.float32((1 << bits) - 1)
    for block in range(task.start, task.stop):
        widest = deepest = total = ZERO
        for g in range(8):
            least, most = bounds(at(x, (8 * block + g) * group), group)
            widest, deepest = max(widest, most - min(least, ZERO)), max(deepest, -least)
        address = output.address + block * output.stride
        units, multiples = float16_at(address, 0), uint8_at(address, 4)
        # They leave the largest multiples room to grow.
        units[0], units[1] = unit_for(widest / top, 61), unit_for(deepest, 61)
        for g in range(8):
            values, costs = weighted(x, importance, (8 * block + g) * group)
            least, most = bounds(values, group)
            wide = multiple((most - min(least, ZERO)) / top, units[0], 0, 63)
            deep = multiple(-least, units[1], 0, 63)
            best, lowest, steps, depth = Grid(ZERO, ZERO, ZERO, top), INFINITY, 0, 0
            for s in range(max(wide - 3, 0), min(wide + 3, 64)):
                for d in range(max(deep - 4, 0), min(deep + 4, 64)):
                    grid = Grid(units[0] * np.float32(s), -units[1] * np.float32(d), ZERO, top)
                    cost = misfit(values, costs, group, grid)
                    if cost < lowest:
                        best, lowest, steps, depth = grid, cost, s, d
            if g < 4:
                multiples[g], multiples[g + 4] = steps, depth
            else:  # the low halves share a byte, and the high bits go above the first four's
                multiples[g + 4] = steps & 15 | depth << 4
                multiples[g - 4] |= steps >> 4 << 6
                multiples[g] |= depth >> 4 << 6
            total += place(values, group, best, best, int32_at(levels.address, g * group))
        at(errors, block)[0] = total if units[0] + units[1] < INFINITY else INFINITY
        address += 16
        if bits == 5:
            pack(int32_at(levels.address, 0), 4, 1, address, group)
            address += group
        for pair in range(4):
            pack(int32_at(levels.address, 2 * pair * group), 0, 4, address + pair * group, group)


@kernel
def k_centred(
    task: Task,
    x: Matrix,
    importance: Matrix,
    levels: Matrix,
    output: Matrix,
    errors: Matrix,
    group: int,
) -> None:
    """Q6_K. Each of 16 groups has a step, as a signed 8-bit multiple of one unit."""
    low, high = np.float32(-32), np.float32(31)
    for block in range(task.start, task.stop):
        address, total = output.address + block * output.stride, ZERO
        multiples, unit = uint8_at(address, 192), float16_at(address + 208, 0)
        # It leaves the largest step room to grow.
        unit[0] = unit_for(abs(extreme(at(x, 16 * block * group), 16 * group) / low), 124)
        for g in range(16):
            values, costs = weighted(x, importance, (16 * block + g) * group)
            spanning = multiple(extreme(values, group) / low, unit[0], -128, 127)
            best, lowest, steps = Grid(ZERO, ZERO, low, high), INFINITY, 0
            for change in range(-2, 10):
                s = max(min(spanning + (change if spanning > 0 else -change), 127), -128)
                grid = Grid(unit[0] * np.float32(s), ZERO, low, high)
                cost = misfit(values, costs, group, grid)
                if cost < lowest:
                    best, lowest, steps = grid, cost, s
            multiples[g] = steps
            total += place(values, group, best, best, int32_at(levels.address, g * group))
        at(errors, block)[0] = total if unit[0] < INFINITY else INFINITY
        for half in range(2):
            chosen = int32_at(levels.address, 8 * half * group)
            pack(chosen, 0, 4, address + 64 * half, 4 * group)
            pack(chosen, 4, 2, address + 128 + 32 * half, 2 * group)
