"""Kernels for NF4 weights; `engine.ops.nf4` describes the layout."""

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import row, uint8_at
from engine.backends.cpu.kernels.scalar import ZERO, Float
from engine.backends.cpu.native import Matrix, Task
from engine.ops.nf4 import BLOCK, GROUP_SCALES, OFFSET, SCALE_LEVELS


@helper
def block_scale(scale_codes: Matrix, tables: Matrix, block: int) -> Float:
    table = row(tables, 0)
    level = table[SCALE_LEVELS + uint8_at(scale_codes.address, block)[0]]
    return level * table[GROUP_SCALES + block // scale_codes.columns] + table[OFFSET]


@kernel
def dequantize(
    task: Task, codes: Matrix, scale_codes: Matrix, tables: Matrix, flat: Matrix
) -> None:
    """Dequantize an NF4 weight into `flat`. A work item is a block."""
    levels, values = row(tables, 0), row(flat, 0)
    for block in range(task.start, task.stop):
        first, scale = block * BLOCK, block_scale(scale_codes, tables, block)
        pairs, count = uint8_at(codes.address, first // 2), min(BLOCK, flat.columns - first)
        for i in range(count // 2):
            pair = pairs[i]
            values[first + 2 * i] = levels[pair >> 4] * scale
            values[first + 2 * i + 1] = levels[pair & 15] * scale
        if count % 2:
            values[first + count - 1] = levels[pairs[count // 2] >> 4] * scale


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
