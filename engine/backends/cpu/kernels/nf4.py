"""Kernels for NF4 weights; `engine.ops.nf4` describes the layout."""

import numpy as np

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import Pointer, row, uint8_at
from engine.backends.cpu.kernels.scalar import ZERO, Float
from engine.backends.cpu.native import Matrix, Task
from engine.ops.nf4 import BLOCK, GROUP_SCALES, OFFSET, SCALE_LEVELS


@helper
def block_scale(scale_codes: Matrix, tables: Matrix, block: int) -> Float:
    table = row(tables, 0)
    level = table[SCALE_LEVELS + uint8_at(scale_codes.address, block)[0]]
    return level * table[GROUP_SCALES + block // scale_codes.columns] + table[OFFSET]


@helper
def decode(
    codes: Matrix, scale_codes: Matrix, tables: Matrix, first: int, count: int, values: Pointer
) -> None:
    """Write `count` of a weight's values from `first` on."""
    levels, done = row(tables, 0), 0
    while done < count:
        at = first + done
        pairs, scale = (
            uint8_at(codes.address, at // 2),
            block_scale(scale_codes, tables, at // BLOCK),
        )
        if at % BLOCK or count - done < BLOCK:
            values[done] = levels[np.int64(pairs[0]) >> 4 * (1 - at % 2) & 15] * scale
            done += 1
            continue
        for i in range(BLOCK // 2):
            pair = pairs[i]
            values[done + 2 * i] = levels[pair >> 4] * scale
            values[done + 2 * i + 1] = levels[pair & 15] * scale
        done += BLOCK


@kernel
def dequantize(
    task: Task, codes: Matrix, scale_codes: Matrix, tables: Matrix, flat: Matrix
) -> None:
    """Dequantize an NF4 weight into `flat`, which is a column. A work item is a block."""
    first, stop = task.start * BLOCK, min(task.stop * BLOCK, flat.rows)
    decode(codes, scale_codes, tables, first, stop - first, row(flat, first))


@kernel
def gemv(
    task: Task, codes: Matrix, scale_codes: Matrix, tables: Matrix, x: Matrix, output: Matrix
) -> None:
    """Add x W' to `output` without dequantizing. A work item is a row of W, in whole blocks."""
    levels, blocks = row(tables, 0), x.columns // BLOCK
    for column in range(task.start, task.stop):
        for r in range(x.rows):
            values, total = row(x, r), ZERO
            for b in range(blocks):
                block, left = column * blocks + b, b * BLOCK
                pairs, firsts, seconds = uint8_at(codes.address, block * BLOCK // 2), ZERO, ZERO
                for i in range(BLOCK // 2):
                    pair = pairs[i]
                    firsts += levels[pair >> 4] * values[left + 2 * i]
                    seconds += levels[pair & 15] * values[left + 2 * i + 1]
                total += (firsts + seconds) * block_scale(scale_codes, tables, block)
            row(output, r)[column] += total
