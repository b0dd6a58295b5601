"""Launching kernels, which are named here and imported only if they have to be compiled.

Every kernel has one C signature, `entry(arguments, start, stop, worker)`: it reads its arguments
from 64-bit words at an address, and does items `start` to `stop` of its work.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from engine.backends.cpu.machine_code import entry_address
from engine.backends.geometry import as_rows
from engine.graph import dtypes
from engine.graph.array import Array

TASK_ELEMENTS = 1 << 14
_ENTRY_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)


class Matrix(NamedTuple):
    """An array argument, as `geometry.as_rows` gives it. An absent one has the address 0."""

    address: int
    stride: int
    rows: int
    columns: int


class Bfloat16Matrix(Matrix):
    pass


class Float16Matrix(Matrix):
    pass


MATRICES = {dtypes.bfloat16: Bfloat16Matrix, dtypes.float16: Float16Matrix}


class Task(NamedTuple):
    start: int
    stop: int
    worker: int


class Launch(NamedTuple):
    """A call of `entry` for `items` of work, in tasks of `chunk` items that may run in parallel."""

    entry: int
    words: Sequence[int]
    items: int
    chunk: int

    def run(self, worker: int = 0) -> None:
        """All the items, on this thread and without Python's lock."""
        self.prepared(worker)()

    def prepared(self, worker: int = 0) -> Callable[[], None]:
        """The same as a call that runs no Python, so that no signal can prevent it."""
        words = (ctypes.c_int64 * len(self.words))(*self.words)
        return partial(_ENTRY_TYPE(self.entry), words, 0, self.items, worker)


class NativeKernel(NamedTuple):
    """A function in `kernels`, of a Task and then of matrices, whole numbers and floats.

    It is compiled for each combination of float types that its matrices come in.
    """

    module: str
    function: str

    def launch(self, items: int, chunk: int, *arguments: Any) -> Launch:
        words: list[int] = []
        kinds: list[type] = []
        for argument in arguments:
            match argument:
                case Array():
                    words += as_rows(argument)
                    kinds.append(MATRICES.get(argument.dtype, Matrix))
                case None:
                    words += (0, 0, 0, 0)
                    kinds.append(kinds[0])
                case float():
                    words += struct.unpack("i", struct.pack("f", argument))
                    kinds.append(float)
                case _:
                    words.append(argument)
                    kinds.append(int)
        return Launch(_entry(self, tuple(kinds)), words, items, chunk)


class KernelModule:
    """Stands for a module of `kernels`: its attributes are that module's kernels."""

    def __init__(self, name: str):
        self._name = name

    def __getattr__(self, function: str) -> NativeKernel:
        return NativeKernel(self._name, function)


@cache
def _entry(kernel: NativeKernel, kinds: tuple[type, ...]) -> int:
    unpacked, used = [], 0
    for kind in kinds:
        count = len(Matrix._fields) if issubclass(kind, Matrix) else 1
        words = ", ".join(f"words[{used + i}]" for i in range(count))
        unpacked.append({float: "float_from_bits", int: ""}.get(kind, kind.__name__) + f"({words})")
        used += count
    return entry_address(
        f"from {__package__}.kernels.{kernel.module} import {kernel.function} as body\n"
        f"from {__name__} import Bfloat16Matrix, Float16Matrix, Matrix, Task",
        (f"body(Task(start, stop, worker), {', '.join(unpacked)})",),
    )


def over(kernel: NativeKernel, items: int, item_size: int, *arguments: Any) -> Launch:
    """A launch whose tasks each touch about TASK_ELEMENTS."""
    return kernel.launch(items, max(1, TASK_ELEMENTS // max(item_size, 1)), *arguments)
