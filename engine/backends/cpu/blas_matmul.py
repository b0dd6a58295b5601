"""Launches of matmuls on the BLAS, and the split of their output into tiles."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import count

from engine.backends.cpu import blas, gemm
from engine.backends.cpu.native import KernelModule, Launch
from engine.backends.cpu.products import Operand, Product
from engine.backends.protocol import round_up
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.host.resources import worker_count

kernels = KernelModule("blas_tiles")

COPIED_SIDE = 640  # the most rows and columns of an operand that are copied to float32 at once
MAX_TILE_ROWS = 2048  # the BLAS's packing buffer grows with a tile's rows
MIN_PARALLEL_SIZE = 1 << 18  # multiplications, below which one thread does them all


def scratch() -> Spec:
    """Return the scratch in which each worker copies operands that the BLAS cannot read."""
    return Spec((worker_count(), 3 * COPIED_SIDE**2), dtypes.float32)


def launches(product: Product, buffers: Sequence[Array]) -> list[Launch]:
    """Return the launches of a product. `buffers` has `scratch` unless it is dense float32."""
    (a, b, c, accumulate, lora, scales), (rows, columns, depth) = product, product.sizes
    if lora:
        first = Product(Operand.dense(lora.activation), lora.factor, c, accumulate)
        rest = product._replace(accumulate=True, lora=None)
        return [*gemm.launches(first), *launches(rest, buffers)]
    workers = 1 if rows * columns * depth < MIN_PARALLEL_SIZE else worker_count()
    height, width = _tile(rows, columns, workers, COPIED_SIDE if buffers else math.inf)
    tiles = math.ceil(rows / height) * math.ceil(columns / width)
    a_op, b_op = (blas.TRANS if x.transposed else blas.NO_TRANS for x in (a, b))
    shared = (blas.sgemm_address(), a.matrix, a_op, b.matrix, b_op, c, accumulate, height, width)
    if not buffers:
        return [kernels.tiled_matmul.launch(tiles, 1, *shared)]
    kernel = kernels.int8_matmul if scales else kernels.upcast_matmul
    return [kernel.launch(tiles, 1, *shared, b.panel_stride, *buffers, *scales or ())]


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
