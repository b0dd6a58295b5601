"""The choice of a CPU matmul kernel, and the split of its output into tiles."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import count

from engine.backends import geometry
from engine.backends.cpu import blas
from engine.backends.cpu.native import KernelModule, Launch, chunked
from engine.backends.geometry import GemmArgs
from engine.backends.protocol import round_up
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node
from engine.host.resources import worker_count

kernels = KernelModule("matmul")

GEMV_ROWS = 4  # up to which each output is one dot product
SMALL_ROWS = 32  # up to which multiplying a weight in place beats repacking it
PANEL = 640  # the most rows and columns of a 16-bit matrix that are upcast at once
MAX_TILE_ROWS = 2048  # the BLAS's packing buffer grows with a tile's rows
QUERY_BLOCK = 48  # rows of attention scores that are materialized at once
MIN_PARALLEL_SIZE = 1 << 18  # multiplications, below which one thread does them all


def scratch(node: Node) -> list[Spec]:
    """Return the scratch in which each worker upcasts 16-bit operands, if the node has any."""
    if not any(x.dtype in dtypes.HALVES for x in node.inputs):
        return []
    return [Spec((worker_count(), 3 * PANEL**2), dtypes.float32)]


def launch(gemm: GemmArgs, buffers: Sequence[Array]) -> Launch:
    """Return the launch of one GEMM. `buffers` are the arrays that `scratch` asked for."""
    (a, a_op), (b, b_op), (c, _) = map(_stored, gemm[:3])
    (rows, columns), inner = c.shape, gemm.a.shape[1]
    if rows <= SMALL_ROWS and (a_op, b_op) == (blas.NO_TRANS, blas.TRANS):
        if rows <= GEMV_ROWS:
            return chunked(kernels.gemv, columns, inner, a, b, c, gemm.accumulate)
        return chunked(kernels.small_matmul, -(-columns // 3), inner, a, b, c, gemm.accumulate)
    workers = 1 if rows * columns * inner < MIN_PARALLEL_SIZE else worker_count()
    height, width = _tile(rows, columns, workers, PANEL if buffers else math.inf)
    tiles = math.ceil(rows / height) * math.ceil(columns / width)
    arguments = (blas.sgemm_address(), a, a_op, b, b_op, c, gemm.accumulate, height, width)
    kernel = kernels.upcast_matmul if buffers else kernels.tiled_matmul
    return kernel.launch(tiles, 1, *arguments, *buffers)


def _stored(matrix: Array) -> tuple[Array, int]:
    transposed, stride = geometry.blas_layout(matrix)
    shape = matrix.shape[::-1] if transposed else matrix.shape
    op = blas.TRANS if transposed else blas.NO_TRANS
    return Array(matrix.memory, matrix.offset, shape, (stride, 1), matrix.dtype), op


@cache
def _tile(rows: int, columns: int, workers: int, max_side: float) -> tuple[int, int]:
    """Choose the fewest, squarest tiles that workers share evenly, as each repacks two strips."""
    for tiles in count(workers, workers):
        grids = [(down, tiles // down) for down in range(1, tiles + 1) if tiles % down == 0]
        down, across = min(grids, key=lambda grid: rows / grid[0] + columns / grid[1])
        tile = round_up(math.ceil(rows / down), 4), round_up(math.ceil(columns / across), 8)
        if max(tile) <= max_side and tile[0] <= MAX_TILE_ROWS:
            break
    return tile
