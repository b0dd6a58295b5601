"""Descriptions of CUDA kernel launches and library calls, as plain data that needs no GPU."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from engine.backends import geometry
from engine.backends.protocol import round_up
from engine.errors import RunError
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import DType
from engine.graph.tensor import Node

C_TYPES = {
    dtypes.float32: "float",
    dtypes.bfloat16: "bf16",
    dtypes.float16: "f16",
    dtypes.uint8: "u8",
    dtypes.int32: "int",
    dtypes.int64: "i64",
    dtypes.boolean: "bool",
}
BLAS_TYPES = {dtypes.float32: 0, dtypes.float16: 2, dtypes.bfloat16: 14}  # cudaDataType's values
FROM_BLAS_TYPES = {number: dtype for dtype, number in BLAS_TYPES.items()}
BLAS_WORKSPACE = 64 << 20
ALIGNED = 256  # bytes; no kernel of cuBLAS asks for more
CONTEXT_BYTES = 600 << 20  # the driver takes about this much before free memory can be asked for
WIDE, WARP = 8, 32  # elements in a vector load, where alignment allows; threads
AMPERE = 80  # the first compute capability with bf16
MAX_PARTS = 3  # of a fused weight: Q, K and V
LEAST_TIMED = 1 << 20  # elements; on fewer, any kernel takes as long as a launch

# The relative error that rounding can put between two kernels for one matmul.
TOLERANCES = {dtypes.float32: 1e-4, dtypes.float16: 5e-3, dtypes.bfloat16: 2e-2}
CUBLAS = "cublas"  # its name among the tuned kernels


class Operand(NamedTuple):
    """A matrix that candidates read or write, as `geometry.as_rows` describes one."""

    address: int
    stride: int
    rows: int
    columns: int
    dtype: DType
    accumulate: bool

    @staticmethod
    def of(matrix: Array, accumulate: bool = False) -> Operand:
        return Operand(*geometry.as_rows(matrix), matrix.dtype, accumulate)

    @property
    def pitch(self) -> int:
        """The distance in bytes from one row to the next, or 0 if there are no gaps."""
        return self.stride * self.dtype.itemsize * (self.stride > self.columns)


class KernelLaunch(NamedTuple):
    """A launch of one of our own kernels, with its source, grid and arguments."""

    source: str
    name: str
    blocks: int
    threads: int
    arguments: tuple[Any, ...]  # NumPy values, passed as their bytes

    @staticmethod
    def of(source: str, name: str, blocks: int, threads: int, *values: Argument) -> KernelLaunch:
        """Convert arrays to Rows, ints and addresses to i64, floats to float, lists to structs."""
        return KernelLaunch(source, name, blocks, threads, tuple(map(_argument, values)))


class Matrix(NamedTuple):
    """A cuBLAS operand, in column-major order."""

    address: int
    type: int
    leading: int


class Gemm(NamedTuple):
    """A cuBLAS call that computes c = scale a b, or c += scale a b."""

    transpose_a: bool
    transpose_b: bool
    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    c: Matrix
    accumulate: bool
    scale: float
    algorithm: int | None = None  # None: the fastest; 0: cuBLAS's choice; or one of cuBLASLt's

    @property
    def canonical(self) -> Gemm:
        """This GEMM, reduced to what the choice of an algorithm needs."""
        a, b, c = (Matrix(x[0] % ALIGNED, *x[1:]) for x in (self.a, self.b, self.c))
        return Gemm(*self[:5], a, b, c, self.accumulate, 1.0)

    @property
    def size(self) -> int:
        """The number of elements in the largest of the three matrices."""
        return max(self.m * self.n, self.m * self.k, self.n * self.k)

    # The rest is as in `Alternatives`, whose candidates are here the algorithms.

    @property
    def kernel(self) -> str:
        return CUBLAS

    @property
    def key(self) -> str:
        return repr(self.canonical)

    @property
    def is_timed(self) -> bool:
        return True

    def alternatives(self, algorithms: int) -> Alternatives:
        candidates = [[self._replace(algorithm=i)] for i in range(algorithms)]
        address, dtype, stride = self.c
        output = Operand(address, stride, self.n, self.m, FROM_BLAS_TYPES[dtype], self.accumulate)
        tolerance = TOLERANCES[FROM_BLAS_TYPES[self.a.type]]
        return Alternatives(self.kernel, self.key, candidates, [output], tolerance)


class AttentionShape(NamedTuple):
    """The sizes and options that a cuDNN attention graph is built for."""

    dtype: DType
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    num_seqs: int
    max_seqlen: int
    row_strides: tuple[tuple[str, int], ...]  # of q, k, v and o, and of any gradients
    is_causal: bool = True
    # For the backward pass:
    max_rows: int = 0
    deterministic: bool = False


class AttentionLaunch(NamedTuple):
    """An execution of a cuDNN attention graph, with its operands' addresses."""

    shape: AttentionShape
    addresses: Mapping[str, int]  # operands, "<operand> starts", both lengths and "statistics"
    workspace: Array

    def require_room(self, nbytes: int) -> None:
        """Raise if a graph, once it is built, needs more workspace than was planned."""
        if nbytes > self.workspace.size:
            planned = f"{self.workspace.size:,} were planned"
            raise RunError(f"cuDNN asks for {nbytes:,} bytes of workspace, and {planned}")


class Alternatives(NamedTuple):
    """Candidates for one result, among which the autotuner chooses. The first is the plain one."""

    kernel: str  # the name under which a rejected candidate is reported
    key: str  # under which the choice is cached
    candidates: Sequence[Sequence[Work]]
    outputs: Sequence[Operand]
    tolerance: float  # for the relative error of each output
    is_timed: bool = True  # if not, the last that agrees is taken, from the first run on
    # Inputs whose real values could magnify rounding errors. For the comparison they are random,
    # or what `setup` then computes.
    randomized: Sequence[Operand] = ()
    setup: Sequence[Launch] = ()


Launch: TypeAlias = KernelLaunch | Gemm | AttentionLaunch
Work: TypeAlias = Launch | Alternatives
Argument: TypeAlias = Array | float | list[int] | None


def is_float(node: Node) -> bool:
    return node.inputs[0].dtype in BLAS_TYPES


@cache
def kernel_file(name: str) -> str:
    text = (Path(__file__).parent / "kernels" / name).read_text()
    return re.sub(r'#include "(.+)"', lambda included: kernel_file(included[1]), text)


@cache
def program(body: str, width: int, dtype: DType = dtypes.float32) -> str:
    """Return a translation unit for `body`, with the vector width N and the type T defined."""
    return f"#define N {width}\n{kernel_file('common.cuh')}\ntypedef {C_TYPES[dtype]} T;\n\n{body}"


def kernel_source(file: str, width: int = 1, dtype: DType = dtypes.float32) -> str:
    return program(kernel_file(file), width, dtype)


def words(values: Sequence[int]) -> Any:
    """Pack 64-bit integers as a struct: an array of one element, which CuPy passes by value."""
    return np.array(values, np.int64).view(_struct_of(len(values)))


@cache
def _struct_of(count: int) -> DType:
    return np.dtype([("words", np.int64, (count,))])


def _argument(value: Argument) -> Any:
    if isinstance(value, list):
        return words(value)
    if isinstance(value, Array) or value is None:
        return words((0, 0, 0, 0) if value is None else geometry.as_rows(value))
    return np.float32(value) if isinstance(value, float) else np.int64(operator.index(value))


def vector_width(counts: Iterable[int]) -> int:
    """Return how many elements a thread may load at once, given all offsets and lengths."""
    return WIDE if all(count % WIDE == 0 for count in counts) else 1


def aligned_width(arrays: Iterable[Array], *counts: int) -> int:
    """Return the vector width that the rows of these arrays, and any further counts, allow."""
    own = ((x.address // x.dtype.itemsize, *x.strides[:-1], x.shape[-1]) for x in arrays)
    return vector_width(chain(counts, *own))


def per_row(
    file: str,
    name: str,
    *values: Argument,
    unaligned: Sequence[Array] = (),
    columns: int = 0,
    head_dim: int = 0,
) -> KernelLaunch:
    """Return a launch with a block for each row of the first array, or each `columns` of a row.

    `unaligned` arrays follow `values` as arguments, and are not accessed by vector loads. No vector
    crosses a multiple of `head_dim`.
    """
    first, *_ = arrays = [value for value in values if isinstance(value, Array)]
    width = aligned_width(arrays, head_dim)
    columns = columns or first.shape[1]
    blocks, threads = first.size // columns, min(round_up(-(-columns // width), WARP), 512)
    source = kernel_source(file, width, first.dtype)
    return KernelLaunch.of(source, name, blocks, threads, *values, *unaligned)


def gemm(args: geometry.GemmArgs, scale: float = 1.0) -> Gemm:
    """Return the cuBLAS call for a row-major a @ b, which to cuBLAS is the column-major b' a'."""
    a, b, output, accumulate = args
    layouts = [geometry.blas_layout(x) for x in (b, a, output)]
    left, right, total = (
        Matrix(x.address, BLAS_TYPES[x.dtype], stride)
        for x, (_, stride) in zip((b, a, output), layouts, strict=True)
    )
    m, n, k = b.shape[1], a.shape[0], a.shape[1]
    return Gemm(layouts[0][0], layouts[1][0], m, n, k, left, right, total, accumulate, scale)
