"""Launches of native kernels, whose Python modules are imported only if they must be compiled.

Every kernel has one C signature, `entry(arguments, start, stop, worker)`: it reads its arguments
from 64-bit words at an address, and does items `start` to `stop` of its work.
"""

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from engine.backends.cpu.machine_code import entry_address
from engine.backends.geometry import as_rows
from engine.graph import dtypes
from engine.graph.array import Array

Words: TypeAlias = "array[int]"  # a kernel's arguments, of 64 bits each

TASK_ELEMENTS = 1 << 14
_ENTRY_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 3)


class Matrix(NamedTuple):
    """An array argument, as `geometry.as_rows` gives it. An absent argument has the address 0."""

    address: int
    stride: int
    rows: int
    columns: int


class Bfloat16Matrix(Matrix):
    """A matrix argument whose values are stored as bfloat16."""


class Float16Matrix(Matrix):
    """A matrix argument whose values are stored as float16."""


MATRICES = {dtypes.bfloat16: Bfloat16Matrix, dtypes.float16: Float16Matrix}


class Task(NamedTuple):
    """The range of work items that one kernel call computes, and the worker that runs it."""

    start: int
    stop: int
    worker: int


class Launch(NamedTuple):
    """A kernel call over `items` work items, in tasks of `chunk` that may run in parallel."""

    entry: int
    words: Words
    items: int
    chunk: int
    overlaps: bool = False  # it need not wait for the launch before it, only for what that did

    def run(self, worker: int = 0) -> None:
        """Run all the work items on this thread, with the GIL released."""
        self.prepared(worker)()

    def prepared(self, worker: int = 0) -> Callable[[], None]:
        """Return `run` as a callable that executes no Python, so that no signal can prevent it."""
        words = (ctypes.c_int64 * len(self.words)).from_buffer(self.words)
        return partial(_ENTRY_TYPE(self.entry), words, 0, self.items, worker)


class Together(NamedTuple):
    """Sequences of launches that are independent of each other, and so may overlap."""

    sequences: Sequence[Sequence[Any]]


def as_words(*arguments: Array | float | None) -> Words:
    """Return a kernel's arguments as it reads them."""
    words: list[int] = []
    for argument in arguments:
        match argument:
            case Array():
                words += as_rows(argument)
            case None:
                words += (0, 0, 0, 0)
            case float():
                words += struct.unpack("i", struct.pack("f", argument))
            case _:
                words.append(argument)
    return array("q", words)


class NativeKernel(NamedTuple):
    """A kernel in `kernels/`, by name. It takes its range of work items, then its operands."""

    module: str
    function: str

    def launch(self, items: int, chunk: int, *arguments: Any) -> Launch:
        kinds: list[type] = []
        for argument in arguments:
            if isinstance(argument, Array):
                kinds.append(MATRICES.get(argument.dtype, Matrix))
            else:
                kinds.append(
                    kinds[0] if argument is None else float if isinstance(argument, float) else int
                )
        return Launch(_entry(self, tuple(kinds)), as_words(*arguments), items, chunk)


class KernelModule:
    """A lazy proxy for a module of `kernels`: each attribute is a `NativeKernel` of that module."""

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


def chunked(kernel: NativeKernel, items: int, item_size: int, *arguments: Any) -> Launch:
    """Return a launch split into tasks that each touch about TASK_ELEMENTS elements."""
    return kernel.launch(items, max(1, TASK_ELEMENTS // max(item_size, 1)), *arguments)


def per_row(kernel: NativeKernel, *arguments: Any) -> Launch:
    """Return a launch with one work item for each row of its first argument."""
    height, width = arguments[0].shape
    return chunked(kernel, height, width, *arguments)
