"""Cutting matrix products into tasks."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import count

from engine.backends import geometry
from engine.backends.cpu import blas
from engine.backends.cpu.native import KernelModule, Launch, over
from engine.backends.geometry import Product
from engine.backends.protocol import round_up
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node
from engine.host.resources import worker_count

matmul = KernelModule("matmul")

FEW_ROWS = 4
SOME_ROWS = 32  # up to which multiplying a weight where it lies beats repacking it
PANEL = 640  # the most rows and columns of a 16-bit matrix that are widened at once
TALLEST = 2048  # rows of a tile; the BLAS's packing buffer grows with them
QUERY_BLOCK = 48  # rows of attention's scores that exist at once
SMALL_PRODUCT = 1 << 18  # multiplications that are not worth sharing out


def panels(node: Node) -> list[Spec]:
    """The scratch in which each worker widens 16-bit operands, if the node has any."""
    if not any(x.dtype in dtypes.HALVES for x in node.inputs):
        return []
    return [Spec((worker_count(), 3 * PANEL**2), dtypes.float32)]


def multiply(product: Product, scratch: Sequence[Array]) -> Launch:
    """`scratch` is what `panels` asked for."""
    (a, a_form), (b, b_form), (c, _) = map(_stored, product[:3])
    (rows, columns), inner = c.shape, product.a.shape[1]
    if rows <= SOME_ROWS and (a_form, b_form) == (blas.AS_STORED, blas.TRANSPOSED):
        if rows <= FEW_ROWS:
            return over(matmul.few_rows_matmul, columns, inner, a, b, c, product.accumulate)
        return over(matmul.some_rows_matmul, -(-columns // 3), inner, a, b, c, product.accumulate)
    workers = 1 if rows * columns * inner < SMALL_PRODUCT else worker_count()
    height, width = _tile(rows, columns, workers, PANEL if scratch else math.inf)
    tiles = math.ceil(rows / height) * math.ceil(columns / width)
    arguments = (blas.sgemm_address(), a, a_form, b, b_form, c, product.accumulate, height, width)
    kernel = matmul.widening_matmul if scratch else matmul.tiled_matmul
    return kernel.launch(tiles, 1, *arguments, *scratch)


def _stored(matrix: Array) -> tuple[Array, int]:
    transposed, stride = geometry.blas_layout(matrix)
    shape = matrix.shape[::-1] if transposed else matrix.shape
    form = blas.TRANSPOSED if transposed else blas.AS_STORED
    return Array(matrix.memory, matrix.offset, shape, (stride, 1), matrix.dtype), form


@cache
def _tile(rows: int, columns: int, workers: int, longest: float) -> tuple[int, int]:
    """The fewest equal tiles that share out evenly, and the squarest: each repacks two strips."""
    for tiles in count(workers, workers):
        grids = [(down, tiles // down) for down in range(1, tiles + 1) if tiles % down == 0]
        down, across = min(grids, key=lambda grid: rows / grid[0] + columns / grid[1])
        tile = round_up(math.ceil(rows / down), 4), round_up(math.ceil(columns / across), 8)
        if max(tile) <= longest and tile[0] <= TALLEST:
            break
    return tile
