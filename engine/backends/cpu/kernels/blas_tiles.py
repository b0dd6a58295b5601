"""Matmul kernels that give a tile of the output at a time to the BLAS."""

import numpy as np

from engine.backends.cpu.blas import NO_TRANS, ROW_MAJOR, TRANS
from engine.backends.cpu.blas_matmul import COPIED_SIDE
from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import call_sgemm, row, uint8_at
from engine.backends.cpu.kernels.scalar import ONE, ZERO, Float, block
from engine.backends.cpu.native import Matrix, Task
from engine.ops.int8 import GROUP
from engine.ops.packed import PANEL

Pair = tuple[int, int]


@helper
def gemm(sgemm: int, a: Matrix, a_op: int, b: Matrix, b_op: int, beta: Float, c: Matrix) -> None:
    """Compute c = a b + beta c. Operands are given as stored, with CBLAS transpose flags."""
    inner = a.rows if a_op == TRANS else a.columns
    call_sgemm(
        sgemm, ROW_MAJOR, a_op, b_op, c.rows, c.columns, inner,
        ONE, a.address, a.stride, b.address, b.stride, beta, c.address, c.stride,
    )  # fmt: skip


@helper
def tile(c: Matrix, number: int, height: int, width: int) -> tuple[int, int, int, int]:
    """Return the top, left, rows and columns of a tile of `c`. Edge tiles may be smaller."""
    across = (c.columns + width - 1) // width
    top, left = number // across * height, number % across * width
    return top, left, min(height, c.rows - top), min(width, c.columns - left)


@kernel
def tiled_matmul(
    task: Task,
    sgemm: int,
    a: Matrix,
    a_op: int,
    b: Matrix,
    b_op: int,
    c: Matrix,
    accumulate: int,
    height: int,
    width: int,
) -> None:
    """Compute one tile of c = a b, or of c += a b, with the BLAS."""
    top, left, rows, columns = tile(c, task.start, height, width)
    a_part = block(a, 0, a.rows, top, rows) if a_op == TRANS else block(a, top, rows, 0, a.columns)
    if b_op == TRANS:
        b_part = block(b, left, columns, 0, b.columns)
    else:
        b_part = block(b, 0, b.rows, left, columns)
    beta = ONE if accumulate else ZERO
    gemm(sgemm, a_part, a_op, b_part, b_op, beta, block(c, top, rows, left, columns))


@helper
def upcast_block(
    matrix: Matrix, op: int, panel_stride: int, origin: Pair, shape: Pair, address: int
) -> Matrix:
    """Copy a block of a matrix to `address` as float32. It keeps its transpose flag, `op`."""
    top, left = (origin[1], origin[0]) if op == TRANS else origin
    rows, columns = (shape[1], shape[0]) if op == TRANS else shape
    copy, done = Matrix(address, columns, rows, columns), 0
    while done < columns:  # a panel at a time, unless they are adjacent
        panel, within = (left + done) // PANEL, (left + done) % PANEL
        count = columns - done if panel_stride == PANEL else min(columns - done, PANEL - within)
        for r in range(rows):
            source, target = row(matrix, top + r), row(copy, r)
            for i in range(count):
                target[done + i] = source[panel * panel_stride + within + i]
        done += count
    return copy


@kernel
def upcast_matmul(
    task: Task,
    sgemm: int,
    a: Matrix,
    a_op: int,
    b: Matrix,
    b_op: int,
    c: Matrix,
    accumulate: int,
    height: int,
    width: int,
    panel_stride: int,
    scratch: Matrix,
) -> None:
    """Compute one tile of c for operands of any dtype, summing in float32 and rounding once."""
    top, left, rows, columns = tile(c, task.start, height, width)
    inner = a.rows if a_op == TRANS else a.columns
    buffer, size = scratch.address + 4 * task.worker * scratch.stride, 4 * COPIED_SIDE * COPIED_SIDE
    total, passes = Matrix(buffer, columns, rows, columns), max(1, -(-inner // COPIED_SIDE))
    for n in range(passes):
        start = inner * n // passes
        depth = inner * (n + 1) // passes - start
        strip_a = upcast_block(a, a_op, PANEL, (top, start), (rows, depth), buffer + size)
        origin, shape = (start, left), (depth, columns)
        strip_b = upcast_block(b, b_op, panel_stride, origin, shape, buffer + 2 * size)
        gemm(sgemm, strip_a, a_op, strip_b, b_op, ONE if n else ZERO, total)
    for r in range(rows):
        sums, target = row(total, r), row(c, top + r)
        for i in range(columns):
            target[left + i] = target[left + i] + sums[i] if accumulate else sums[i]


@kernel
def int8_matmul(
    task: Task,
    sgemm: int,
    a: Matrix,
    a_op: int,
    b: Matrix,
    b_op: int,
    c: Matrix,
    accumulate: int,
    height: int,
    width: int,
    panel_stride: int,
    scratch: Matrix,
    row_scales: Matrix,
    column_scales: Matrix,
    zero_point: int,
) -> None:
    """Compute one tile of c from dequantized copies of int8 codes; see `engine.ops.int8`."""
    top, left, rows, columns = tile(c, task.start, height, width)
    buffer, scales = scratch.address + 4 * task.worker * scratch.stride, row(column_scales, 0)
    for start in range(0, a.columns, COPIED_SIDE):
        depth = min(COPIED_SIDE, a.columns - start)
        strip_a = Matrix(buffer, depth, rows, depth)
        strip_b = Matrix(buffer + 4 * COPIED_SIDE * COPIED_SIDE, columns, depth, columns)
        for r in range(rows):
            codes, target = uint8_at(a.address, (top + r) * a.stride + start), row(strip_a, r)
            scale = row(row_scales, top + r)[0]
            for k in range(depth):
                target[k] = np.float32(np.int8(codes[k])) * scale
        for panel in range(left // PANEL, -(-(left + columns) // PANEL)):
            first, stop = max(left, panel * PANEL), min(left + columns, (panel + 1) * PANEL)
            for k in range(start, start + depth):
                group = panel * panel_stride + (k // GROUP * PANEL + first % PANEL) * GROUP
                codes, target = uint8_at(b.address, group + k % GROUP), row(strip_b, k - start)
                for i in range(stop - first):
                    value = np.float32(codes[i * GROUP]) - np.float32(zero_point)
                    target[first - left + i] = value * scales[first + i]
        beta = ONE if accumulate or start else ZERO
        gemm(sgemm, strip_a, NO_TRANS, strip_b, NO_TRANS, beta, block(c, top, rows, left, columns))
