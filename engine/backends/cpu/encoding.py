"""Encoding matrices as ggml's tensor types, on every core."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from engine.backends.cpu.native import KernelModule, Launch, NativeKernel
from engine.backends.host import worker_count
from engine.graph import dtypes
from engine.graph.array import Array, Memory
from engine.graph.dtypes import HostArray

ggml = KernelModule("ggml")

FLOATS = {"F32": dtypes.float32, "F16": dtypes.float16, "BF16": dtypes.bfloat16}
GROUP, K_BLOCK = 32, 256  # values


class Rows(NamedTuple):
    values: HostArray  # a matrix
    kind: str  # such as Q4_K
    row_bytes: int
    importance: HostArray | None = None  # float32: how much an error in each column matters


class Encoded(NamedTuple):
    data: HostArray  # bytes, in rows
    squared_error: float
    squared_length: float  # of the values


def encode(pieces: Iterable[Rows]) -> Iterator[Encoded]:
    """Each piece takes one core, so that the caller reads and writes while others are encoded."""
    with ThreadPoolExecutor(worker_count(), thread_name_prefix="entrenar") as threads:
        pending: deque[Future[Encoded]] = deque()
        for piece in pieces:
            pending.append(threads.submit(_Job(*piece).run))
            if len(pending) > worker_count():
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class _Job:
    """The launches for one piece. Making it compiles any kernel that is missing."""

    def __init__(self, values: HostArray, kind: str, row_bytes: int, importance: HostArray | None):
        self.launches: list[tuple[Launch, object]] = []  # each with the arrays that it points into
        self.data, self.importance = np.empty((len(values), row_bytes), np.uint8), importance
        self.errors, self.lengths = np.empty((2, len(values)), np.float32)
        floats = self.data.view(FLOATS[kind]) if kind in FLOATS else np.empty(values.shape, "f")
        operands = (np.ascontiguousarray(values), floats, self.errors, self.lengths)
        self._add(ggml.convert, len(values), *operands)
        if kind not in FLOATS:
            self._quantize(floats, bits=int(kind[1]), variant=kind[3])

    def run(self) -> Encoded:
        while self.launches:
            launch, _arrays = self.launches.pop(0)
            launch.run()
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
        operands = [x if isinstance(x, int) else _lent(x) for x in arguments]
        self.launches.append((kernel.launch(items, items, *operands), arguments))


def _lent(values: HostArray) -> Array:
    """A dense NumPy array as a kernel's operand. It belongs to no device."""
    memory = Memory(None, values.ctypes.data, values.nbytes, values)  # type: ignore[arg-type]
    return Array.dense(memory, 0, values.shape, values.dtype)
