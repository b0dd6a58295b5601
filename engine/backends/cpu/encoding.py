"""Encoding weights for storage: as 16-bit floats, and as ggml's tensor types on every core."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from engine.backends.cpu.machine_code import converts_float16
from engine.backends.cpu.native import KernelModule, Launch, NativeKernel
from engine.graph import dtypes
from engine.graph.array import Array, Memory
from engine.graph.dtypes import DType, HostArray
from engine.host.resources import worker_count

ggml, rounding = map(KernelModule, ("ggml", "rounding"))

Result = TypeVar("Result")

FLOATS = {"F32": dtypes.float32, "F16": dtypes.float16, "BF16": dtypes.bfloat16}
GROUP, K_BLOCK = 32, 256  # values


class FloatFormat(NamedTuple):
    """A type of float, as stochastic rounding from float32 needs to know it."""

    dropped_bits: int  # of float32's mantissa
    smallest_normal: float
    largest: float

    @staticmethod
    def of(dtype: DType) -> "FloatFormat":
        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        dropped_bits = np.finfo(np.float32).nmant - info.nmant
        return FloatFormat(dropped_bits, float(info.smallest_normal), float(info.max))


class Rows(NamedTuple):
    values: HostArray  # a matrix
    kind: str  # such as Q4_K
    row_bytes: int
    importance: HostArray | None = None  # float32: how much an error in each column matters
    grid: DType = dtypes.float32  # the type to which `noise` first rounds the values; see `narrow`
    noise: HostArray | None = None


class Encoded(NamedTuple):
    data: HostArray  # bytes, in rows
    squared_error: float
    squared_length: float  # of the values


def narrow(values: HostArray, dtype: DType, noise: HostArray | None) -> HostArray:
    """`values` in a 16-bit type: rounded stochastically by a uint16 for each, or else to nearest.

    Either way, a value that the type holds keeps its bits, and the same ones overflow.
    """
    matrix, held = values.reshape(-1, values.shape[-1]), dtype
    if not converts_float16():
        matrix, held = matrix.astype(np.float32), dtypes.float32
    output, sums = np.empty(matrix.shape, held), np.empty((len(matrix), 2), np.float32)
    _conversion(matrix, output, sums, dtype, noise).run()
    with np.errstate(over="ignore"):
        return output.astype(dtype, copy=False).reshape(values.shape)


def encode(pieces: Iterable[Rows]) -> Iterator[Encoded]:
    """Each piece as its tensor type's bytes."""
    return pipelined(_Job(piece).run for piece in pieces)


def pipelined(calls: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """The calls' results, in order. Each takes one core, while the caller reads and writes."""
    with ThreadPoolExecutor(worker_count(), thread_name_prefix="entrenar") as threads:
        pending: deque[Future[Result]] = deque()
        for call in calls:
            pending.append(threads.submit(call))
            if len(pending) > worker_count():
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class _Call(NamedTuple):
    """A kernel's launch, with the arrays that it points into. Making it compiles the kernel."""

    launch: Launch
    arguments: object

    @staticmethod
    def of(kernel: NativeKernel, items: int, *arguments: HostArray | float | None) -> "_Call":
        operands = [_lent(x) if isinstance(x, np.ndarray) else x for x in arguments]
        return _Call(kernel.launch(items, items, *operands), arguments)

    def run(self) -> None:
        self.launch.run()


def _conversion(
    values: HostArray, output: HostArray, sums: HostArray, dtype: DType, noise: HostArray | None
) -> _Call:
    """The call that rounds a matrix to `dtype`. Every weight that is narrowed passes through it."""
    values = np.ascontiguousarray(values)
    noise = None if noise is None else np.ascontiguousarray(noise).reshape(values.shape)
    return _Call.of(
        rounding.convert, len(values), values, output, sums, noise, *FloatFormat.of(dtype)
    )


class _Job:
    """The calls that encode one piece."""

    def __init__(self, piece: Rows):
        values, kind, row_bytes, self.importance, grid, noise = piece
        self.data = np.empty((len(values), row_bytes), np.uint8)
        sums = np.empty((len(values), 2), np.float32)
        self.errors, self.lengths = sums.T
        floats = self.data.view(FLOATS[kind]) if kind in FLOATS else np.empty(values.shape, "f")
        self.calls = [_conversion(values, floats, sums, grid, noise)]
        if kind not in FLOATS:
            self._quantize(floats, bits=int(kind[1]), variant=kind[3])

    def run(self) -> Encoded:
        while self.calls:
            self.calls.pop(0).run()
        return Encoded(self.data, *(x.sum(dtype=np.float64) for x in (self.errors, self.lengths)))

    def _quantize(self, x: HostArray, bits: int, variant: str) -> None:
        blocks = x.size // (K_BLOCK if variant == "K" else GROUP)
        self.errors, levels = np.empty(blocks, np.float32), np.empty(K_BLOCK, np.int32)
        results = (self.data.reshape(blocks, -1), self.errors)
        costs = np.ones(x.shape[1], np.float32) if self.importance is None else self.importance
        if variant == "K" and bits == 6:
            self._add(ggml.k_centred, blocks, x, costs, levels, *results, GROUP // 2)
        elif variant == "K":
            self._add(ggml.k_with_offsets, blocks, x, costs, levels, *results, GROUP, bits)
        else:
            # Uncalibrated, these types have one right encoding, which is llama.cpp's.
            grids, settings = np.empty((blocks, 2), np.float32), (GROUP, bits, int(variant))
            self._add(ggml.span, blocks, x, grids, *settings)
            if self.importance is not None:
                self._add(ggml.refine, blocks, x, costs, grids, *settings)
            if bits == 8:
                self._add(ggml.byte_blocks, blocks, x, grids, *results, GROUP)
            else:
                self._add(ggml.small_blocks, blocks, x, grids, levels, *results, *settings)

    def _add(self, kernel: NativeKernel, items: int, *arguments: HostArray | int) -> None:
        self.calls.append(_Call.of(kernel, items, *arguments))


def _lent(values: HostArray) -> Array:
    """A dense NumPy array as a kernel's operand. It belongs to no device."""
    memory = Memory(None, values.ctypes.data, values.nbytes, values)  # type: ignore[arg-type]
    return Array.dense(memory, 0, values.shape, values.dtype)
