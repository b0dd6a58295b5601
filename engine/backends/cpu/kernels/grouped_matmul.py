"""Kernels of grouped matmuls, which call the GEMM. A work item is a panel of a group's output."""

from typing import NamedTuple

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.gemm import IN_PLACE_ROWS
from engine.backends.cpu.gemm_variants import MAX_DEPTH
from engine.backends.cpu.intrinsics import call_gemm, int32_at, row
from engine.backends.cpu.kernels import mxfp4, nf4
from engine.backends.cpu.kernels.scalar import block, multiply
from engine.backends.cpu.native import Matrix, Task
from engine.ops.packed import PANEL


class Item(NamedTuple):
    """A work item: some columns of the output, for the rows of one group."""

    group: int
    top: int
    rows: int
    left: int
    columns: int


class Tile(NamedTuple):
    """A part of a quantized weight, and the float32 matrix that it is dequantized into."""

    values: Matrix
    top: int
    left: int
    width: int  # of the weight


@helper
def item_at(number: int, offsets: Matrix, width: int) -> Item:
    group, panel = divmod(number, (width + PANEL - 1) // PANEL)
    bounds, left = int32_at(offsets.address, group), panel * PANEL
    return Item(group, bounds[0], bounds[1] - bounds[0], left, min(PANEL, width - left))


@kernel
def matmul(
    task: Task,
    x: Matrix,
    offsets: Matrix,
    output: Matrix,
    many_rows: int,
    few_rows: int,
    weight: int,
    group_bytes: int,
    panel_bytes: int,
    stride: int,
    panel_stride: int,
) -> None:
    """Add to `output`, with the GEMM for many or for few rows. The strides are the GEMM's."""
    for number in range(task.start, task.stop):
        group, top, rows, left, columns = item_at(number, offsets, output.columns)
        if rows:
            a, c = block(x, top, rows, 0, x.columns), block(output, top, rows, left, columns)
            b = weight + group * group_bytes + left // PANEL * panel_bytes
            gemm = few_rows if rows <= IN_PLACE_ROWS else many_rows
            call_gemm(
                gemm, a.address, a.stride, rows, a.columns, b, stride, 0, 0,
                c.address, c.stride, rows, columns, panel_stride, 1,
            )  # fmt: skip


@helper
def tile_at(scratch: int, item: Item, start: int, depth: int, width: int, backward: int) -> Tile:
    """Return the part of the weight that an item needs for x's columns from `start` on."""
    count = min(MAX_DEPTH, depth - start)
    if backward:
        values = Matrix(scratch, PANEL, count, item.columns)
        return Tile(values, item.group * depth + start, item.left, width)
    values = Matrix(scratch, MAX_DEPTH, item.columns, count)
    return Tile(values, item.group * width + item.left, start, depth)


@helper
def add_tile(gemm: int, x: Matrix, output: Matrix, item: Item, start: int, tile: Tile) -> None:
    a = block(x, item.top, item.rows, start, min(MAX_DEPTH, x.columns - start))
    multiply(
        gemm, a, tile.values, block(output, item.top, item.rows, item.left, item.columns), True
    )


@kernel
def nf4_matmul(
    task: Task,
    x: Matrix,
    offsets: Matrix,
    output: Matrix,
    tiles: Matrix,
    gemm: int,
    backward: int,
    codes: Matrix,
    scale_codes: Matrix,
    tables: Matrix,
) -> None:
    scratch = block(tiles, task.worker, 1, 0, 0).address
    for number in range(task.start, task.stop):
        item = item_at(number, offsets, output.columns)
        for start in range(0, x.columns if item.rows else 0, MAX_DEPTH):
            tile = tile_at(scratch, item, start, x.columns, output.columns, backward)
            for r in range(tile.values.rows):
                first, count = (tile.top + r) * tile.width + tile.left, tile.values.columns
                nf4.decode(codes, scale_codes, tables, first, count, row(tile.values, r))
            add_tile(gemm, x, output, item, start, tile)


@kernel
def mxfp4_matmul(
    task: Task,
    x: Matrix,
    offsets: Matrix,
    output: Matrix,
    tiles: Matrix,
    gemm: int,
    backward: int,
    codes: Matrix,
    scales: Matrix,
) -> None:
    scratch = block(tiles, task.worker, 1, 0, 0).address
    for number in range(task.start, task.stop):
        item = item_at(number, offsets, output.columns)
        for start in range(0, x.columns if item.rows else 0, MAX_DEPTH):
            tile = tile_at(scratch, item, start, x.columns, output.columns, backward)
            for r in range(tile.values.rows):
                first, count = (tile.top + r) * tile.width + tile.left, tile.values.columns
                mxfp4.decode(codes, scales, first, count, row(tile.values, r))
            add_tile(gemm, x, output, item, start, tile)


@kernel
def weight_grad(
    task: Task, a: Matrix, b: Matrix, offsets: Matrix, output: Matrix, gemm: int
) -> None:
    for number in range(task.start, task.stop):
        group, top, rows, left, columns = item_at(number, offsets, b.columns)
        c = block(output, group * a.columns, a.columns, left, columns)
        multiply(
            gemm, block(a, top, rows, 0, a.columns), block(b, top, rows, left, columns), c, False
        )
