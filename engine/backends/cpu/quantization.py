"""Weight conversion on all cores: rounding to 16-bit floats, and quantizing to ggml's types."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from engine.backends.cpu import mxfp4
from engine.backends.cpu.machine_code import converts_float16
from engine.backends.cpu.native import KernelModule, NativeKernel
from engine.graph import dtypes
from engine.graph.array import Array, Memory
from engine.graph.dtypes import DType, HostArray
from engine.host.resources import worker_count

ggml, rounding = map(KernelModule, ("ggml", "rounding"))

Result = TypeVar("Result")

FLOATS = {"F32": dtypes.float32, "F16": dtypes.float16, "BF16": dtypes.bfloat16}
GROUP, K_BLOCK = 32, 256  # values that share a scale; values in a K-quant's super-block


class FloatFormat(NamedTuple):
    """The limits of a floating-point type that stochastic rounding from float32 needs."""

    dropped_bits: int  # of float32's mantissa
    smallest_normal: float
    largest: float

    @staticmethod
    def of(dtype: DType) -> "FloatFormat":
        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        dropped_bits = np.finfo(np.float32).nmant - info.nmant
        return FloatFormat(dropped_bits, float(info.smallest_normal), float(info.max))


class Rows(NamedTuple):
    """Consecutive rows of a weight, with the ggml type to convert them to."""

    values: HostArray  # a matrix
    kind: str  # such as Q4_K
    row_bytes: int
    importance: HostArray | None = None  # float32: how much an error in each column matters
    round_to: DType = dtypes.float32  # to which `noise` first rounds the values; see `narrow`
    noise: HostArray | None = None


class Encoded(NamedTuple):
    """A chunk's stored bytes, with the sums that give its relative quantization error."""

    data: HostArray  # bytes, in rows
    squared_error: float
    squared_length: float  # of the values


def narrow(values: HostArray, dtype: DType, noise: HostArray | None) -> HostArray:
    """Round to a 16-bit dtype: stochastically if `noise` has a uint16 per value, else to nearest.

    Either way, a representable value keeps its bits, and the same values overflow.
    """
    matrix, storage = values.reshape(-1, values.shape[-1]), dtype
    if not converts_float16():
        matrix, storage = matrix.astype(np.float32), dtypes.float32
    output, sums = np.empty(matrix.shape, storage), np.empty((len(matrix), 2), np.float32)
    _conversion(matrix, output, sums, dtype, noise).run()
    with np.errstate(over="ignore"):
        return output.astype(dtype, copy=False).reshape(values.shape)


def encode(chunks: Iterable[Rows]) -> Iterator[Encoded]:
    """Convert each chunk to the bytes of its ggml type, in parallel, and yield them in order."""
    return pipelined(partial(_as_mxfp4, x) if x.kind == "MXFP4" else _Job(x).run for x in chunks)


def _as_mxfp4(chunk: Rows) -> Encoded:
    """Encode ggml's blocks: the scale, then bytes that pair the values of a block's two halves."""
    values = chunk.values.astype(np.float32)
    with np.errstate(all="ignore"):  # a value that is not finite shows in the sums
        stored = mxfp4.quantize(values, chunk.noise)
        errors = mxfp4.dequantize(stored).astype(np.float32) - values
    codes = np.stack([stored.codes & 15, stored.codes >> 4], axis=-1).reshape(-1, 2, GROUP // 2)
    data = np.hstack([stored.scales.reshape(-1, 1), codes[:, 0] | codes[:, 1] << 4])
    squares = (np.square(x).sum(dtype=np.float64) for x in (errors, values))
    return Encoded(data.reshape(len(values), -1), *squares)


def pipelined(calls: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Yield the calls' results in order. Each call takes one core, while the caller does I/O."""
    with ThreadPoolExecutor(worker_count(), thread_name_prefix="entrenar") as threads:
        pending: deque[Future[Result]] = deque()
        for call in calls:
            pending.append(threads.submit(call))
            if len(pending) > worker_count():
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class _Call:
    """A kernel launch that keeps its operands alive. Creating it compiles the kernel."""

    def __init__(self, kernel: NativeKernel, items: int, *arguments: HostArray | float | None):
        operands = [_as_operand(x) if isinstance(x, np.ndarray) else x for x in arguments]
        self._launch, self._arguments = kernel.launch(items, items, *operands), arguments

    def run(self) -> None:
        self._launch.run()


def _conversion(
    values: HostArray, output: HostArray, sums: HostArray, dtype: DType, noise: HostArray | None
) -> _Call:
    """Return the kernel call that rounds a matrix to `dtype`. Every downcast goes through it."""
    values = np.ascontiguousarray(values)
    noise = None if noise is None else np.ascontiguousarray(noise).reshape(values.shape)
    limits = FloatFormat.of(dtype)
    return _Call(rounding.convert, len(values), values, output, sums, noise, *limits)


class _Job:
    """The kernel calls that quantize one chunk."""

    def __init__(self, chunk: Rows):
        values, kind, row_bytes, self.importance, round_to, noise = chunk
        self.data = np.empty((len(values), row_bytes), np.uint8)
        sums = np.empty((len(values), 2), np.float32)
        self.errors, self.norms = sums.T
        floats = self.data.view(FLOATS[kind]) if kind in FLOATS else np.empty(values.shape, "f")
        self.calls = [_conversion(values, floats, sums, round_to, noise)]
        if kind not in FLOATS:
            self._quantize(floats, bits=int(kind[1]), variant=kind[3])

    def run(self) -> Encoded:
        while self.calls:
            self.calls.pop(0).run()
        return Encoded(self.data, *(x.sum(dtype=np.float64) for x in (self.errors, self.norms)))

    def _quantize(self, x: HostArray, bits: int, variant: str) -> None:
        blocks = x.size // (K_BLOCK if variant == "K" else GROUP)
        self.errors, levels = np.empty(blocks, np.float32), np.empty(K_BLOCK, np.int32)
        results = (self.data.reshape(blocks, -1), self.errors)
        importance = np.ones(x.shape[1], np.float32) if self.importance is None else self.importance
        if variant == "K" and bits == 6:
            self._add(ggml.quantize_q6_k, blocks, x, importance, levels, *results, GROUP // 2)
        elif variant == "K":
            self._add(ggml.quantize_q4_q5_k, blocks, x, importance, levels, *results, GROUP, bits)
        else:
            # Without an importance matrix, these types must match llama.cpp bit for bit.
            grids, settings = np.empty((blocks, 2), np.float32), (GROUP, bits, int(variant))
            self._add(ggml.init_grid, blocks, x, grids, *settings)
            if self.importance is not None:
                self._add(ggml.refine, blocks, x, importance, grids, *settings)
            if bits == 8:
                self._add(ggml.quantize_q8_0, blocks, x, grids, *results, GROUP)
            else:
                self._add(ggml.quantize_q4_q5, blocks, x, grids, levels, *results, *settings)

    def _add(self, kernel: NativeKernel, items: int, *arguments: HostArray | int) -> None:
        self.calls.append(_Call(kernel, items, *arguments))


def _as_operand(values: HostArray) -> Array:
    """Wrap a dense NumPy array as a kernel operand that belongs to no device."""
    memory = Memory(None, values.ctypes.data, values.nbytes, values)  # type: ignore[arg-type]
    return Array.dense(memory, 0, values.shape, values.dtype)
