"""Turning Python functions into machine code that the pool can call, cached on disk.

Every kernel has one C signature, `entry(arguments, start, stop, worker)`: it reads its arguments
from 64-bit words at an address, and does items `start` to `stop` of its work.
"""

import hashlib
import inspect
import os
import struct
import sys
import types
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba

from engine.backends.cpu.halves import BFLOAT16, FLOAT16
from engine.backends.geometry import as_rows
from engine.backends.kernel_cache import cache_folder
from engine.graph import dtypes
from engine.graph.array import Array

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
TASK_ELEMENTS = 1 << 14


class Matrix(NamedTuple):
    """An array argument, as `geometry.as_rows` gives it. An absent one has the address 0."""

    address: int
    stride: int
    rows: int
    columns: int


class Bfloat16Matrix(Matrix):
    pointer = BFLOAT16


class Float16Matrix(Matrix):
    pointer = FLOAT16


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


def helper(function: Function) -> Function:
    """Makes a function callable from kernels."""
    compiler = numba.njit(
        no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **OPTIONS
    )
    return cast(Function, compiler(function))


class NativeKernel:
    """A function of a Task and then of parameters annotated as Matrix, int or float.

    It is compiled for each combination of float types that its matrices come in.
    """

    def __init__(self, function: Callable[..., None]):
        self.function = function
        self.body = numba.njit(inline="always")(function)
        self.kinds = [p.annotation for p in inspect.signature(function).parameters.values()][1:]
        self._entries: dict[tuple[type, ...], int] = {}

    def launch(self, items: int, chunk: int, *arguments: Any) -> Launch:
        words: list[int] = []
        kinds: list[type] = []
        for kind, argument in zip(self.kinds, arguments, strict=True):
            if isinstance(argument, Array):
                words += as_rows(argument)
                kind = MATRICES.get(argument.dtype, Matrix)
            elif argument is None:
                words += (0, 0, 0, 0)
                kind = kinds[0]
            elif kind is float:
                words += struct.unpack("i", struct.pack("f", argument))
            else:
                words += argument if kind is Matrix else [argument]
            kinds.append(kind)
        if (signature := tuple(kinds)) not in self._entries:
            self._entries[signature] = self._compile(signature)
        return Launch(self._entries[signature], words, items, chunk)

    def _compile(self, kinds: Sequence[type]) -> int:
        unpacked, used = [], 0
        for kind in kinds:
            count = len(Matrix._fields) if issubclass(kind, Matrix) else 1
            words = ", ".join(f"words[{used + i}]" for i in range(count))
            unpacked.append(
                {float: "float_from_bits", int: ""}.get(kind, kind.__name__) + f"({words})"
            )
            used += count
        return compile_entry(
            f"from {self.function.__module__} import {self.function.__name__} as kernel\n"
            f"from {__name__} import Bfloat16Matrix, Float16Matrix, Matrix, Task\n"
            "body = kernel.body",
            [f"body(Task(start, stop, worker), {', '.join(unpacked)})"],
        )


def over(kernel: NativeKernel, items: int, item_size: int, *arguments: Any) -> Launch:
    """A launch whose tasks each touch about TASK_ELEMENTS."""
    return kernel.launch(items, max(1, TASK_ELEMENTS // max(item_size, 1)), *arguments)


_loaded: list[Any] = []  # machine code lives as long as its Python object


def compile_entry(imports: str, statements: Sequence[str]) -> int:
    """The address of a kernel with this body, in which `words` points at the arguments."""
    body = "".join(f"    {line}\n" for line in ["words = int64_at(arguments, 0)", *statements])
    source = (
        f"from engine.backends.cpu.intrinsics import *\n{imports}\n\n"
        f"def entry(arguments, start, stop, worker):\n{body}"
    )
    # Numba caches only functions that have a source file, and keeps the code beside it.
    name = f"entrenar_kernel_{_digest(source.encode())}"
    path = _folder() / f"{name}.py"
    if not path.exists() or path.read_text() != source:
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(source)
        draft.replace(path)
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, path, "exec"), module.__dict__)
    function = numba.cfunc("void(int64, int64, int64, int64)", cache=True, **OPTIONS)(module.entry)
    _loaded.append(function)
    return int(function.address)


@cache
def _folder() -> Path:
    # Numba does not notice a change in a function that a kernel calls, so any change counts.
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return cache_folder("cpu", _digest(b"".join(path.read_bytes() for path in sources)))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
