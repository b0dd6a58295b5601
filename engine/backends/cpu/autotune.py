"""The choice between our GEMM and the BLAS for each shape, by a short timing that is remembered.

The two sum in different orders. So a choice is stored once for all processes on a machine, and
ours is kept unless the BLAS is clearly faster.
"""

import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from engine.backends.cpu import blas, blas_matmul, gemm
from engine.backends.cpu.instruction_sets import instruction_set
from engine.backends.cpu.machine_code import kernel_folder
from engine.backends.cpu.pool import CommandList
from engine.backends.cpu.products import Int8Scales, Operand, Product
from engine.backends.reference import ReferenceBackend
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import DType
from engine.graph.shapes import fixed
from engine.ops.packed import PANEL

OURS, BLAS = "gemm", "blas"
LARGEST_TIMED = (256, 512, 1024)  # rows, columns and depth; larger products repeat such blocks
NAMES = dtypes.NAMES | {dtypes.uint8: "int8"}
ROUNDS = 5
MARGIN = 0.95  # the BLAS is chosen if it takes less than this share of our time


class Shape(NamedTuple):
    """The products that share a choice: those with these layouts, and sizes that round alike."""

    sizes: tuple[int, ...]
    a_transposed: bool
    b_transposed: bool
    b_is_packed: bool
    b_dtype: DType

    @staticmethod
    def of(product: Product) -> "Shape":
        (a, b, *_), pairs = product, zip(product.sizes, LARGEST_TIMED, strict=True)
        sizes = tuple(min(1 << size.bit_length() - 1, most) for size, most in pairs)
        return Shape(sizes, a.transposed, b.transposed, b.is_packed, b.matrix.dtype)

    @property
    def name(self) -> str:
        layouts = "".join("NT"[x] for x in (self.a_transposed, self.b_transposed))
        words = ("x".join(map(str, self.sizes)), layouts, "packed" if self.b_is_packed else "dense")
        return "-".join([instruction_set().name, *words, NAMES[self.b_dtype]])

    def sample(self) -> Product:
        """Return a product of this shape, on zeros."""
        (rows, columns, depth), is_int8 = self.sizes, self.b_dtype == dtypes.uint8
        a_shape = (depth, rows) if self.a_transposed else (rows, depth)
        a = Operand(_zeros(a_shape, self.b_dtype if is_int8 else dtypes.float32), self.a_transposed)
        height, width = (columns, depth) if self.b_transposed else (depth, columns)
        if self.b_is_packed:
            panels = _zeros((width // PANEL, height, PANEL), self.b_dtype)
            b = Operand.packed(panels, width, self.b_transposed)
        else:
            b = Operand(_zeros((height, width), self.b_dtype), self.b_transposed)
        scales = Int8Scales(_zeros((rows, 2)), _zeros((columns,)), 0) if is_int8 else None
        return Product(a, b, _zeros((rows, columns)), False, None, scales)


def _zeros(shape: tuple[int, ...], dtype: DType = dtypes.float32) -> Array:
    return Array.zeros(ReferenceBackend(), shape, dtype)


@cache
def fastest(shape: Shape) -> str:
    """Return OURS or BLAS, as this machine's first timing of the shape found."""
    file = kernel_folder() / f"{blas.title()}-{shape.name}"
    if not file.exists():
        choice = _timed(shape)
        with suppress(OSError), file.open("x") as stream:  # unless another process was first
            stream.write(choice)
    with suppress(OSError):  # a choice that cannot be stored could differ in the next run
        return BLAS if file.read_bytes() == BLAS.encode() else OURS
    return OURS


def _timed(shape: Shape) -> str:
    product, scratch = shape.sample(), blas_matmul.scratch()
    is_direct = shape.b_dtype == dtypes.float32 and not shape.b_is_packed
    buffers = [] if is_direct else [_zeros(fixed(scratch.shape))]
    candidates = gemm.launches(product), blas_matmul.launches(product, buffers)
    replays = [CommandList(launches, parallel=False) for launches in candidates]
    rounds = [[_seconds(replay) for replay in replays] for _ in range(ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return BLAS if theirs < MARGIN * ours else OURS


def _seconds(replay: CommandList) -> float:
    """Return this thread's own time for a replay, which other processes add little to."""
    started = time.thread_time()
    replay()
    return time.thread_time() - started
