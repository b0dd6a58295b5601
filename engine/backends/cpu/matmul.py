"""The choice of a CPU kernel for a matmul: our own GEMM, the BLAS, or loops for a few rows."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.backends.cpu import blas_matmul, gemm
from engine.backends.cpu.native import KernelModule, Launch, chunked
from engine.backends.cpu.products import Product
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node

kernels = KernelModule("few_rows")

GEMV_ROWS = 4  # up to which each output is one dot product
SMALL_ROWS = 32  # up to which multiplying a dense weight in place beats transposing it
LEAST_TIMED = 128  # columns and depth. With fewer, or few rows, the BLAS's repacking never pays


class Undecided(NamedTuple):
    """A product that either our GEMM or the BLAS computes, as the autotuner decides."""

    product: Product
    buffers: Sequence[Array]


def scratch(node: Node) -> list[Spec]:
    """Return the scratch in which the BLAS gets float32 copies of operands, if it needs any."""
    is_float32 = all(x.dtype not in dtypes.HALVES for x in node.inputs)
    return [] if is_float32 else [blas_matmul.scratch()]


def work(product: Product, buffers: Sequence[Array]) -> Sequence[Launch | Undecided]:
    """Return the work of one product. `buffers` are the arrays that `scratch` asked for."""
    (a, b, c, accumulate, *_), (rows, columns, depth) = product, product.sizes
    if rows <= SMALL_ROWS and b.transposed and not (a.transposed or b.is_packed or product.lora):
        arguments = (depth, a.matrix, b.matrix, c, accumulate)
        if rows <= GEMV_ROWS:
            return [chunked(kernels.gemv, columns, *arguments)]
        if product.computes_in_halves:
            return [chunked(kernels.small_matmul, -(-columns // 3), *arguments)]
    if product.computes_in_halves:
        return blas_matmul.launches(product, buffers)
    if rows > SMALL_ROWS and min(columns, depth) >= LEAST_TIMED:
        return [Undecided(product, buffers)]
    return gemm.launches(product)
