"""A kernel's work as plain data, and cutting it into dispatches that an adapter's limits allow.

As in an einsum, each axis of an operand has a letter. Cutting a letter cuts every operand that has
it, and a kernel is told where its part of each begins. So one rule splits any large tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from engine.errors import RunError
from engine.graph.array import Array, Memory

WHOLE = "."  # an axis that is never cut
ALIGNMENT = 256  # bytes, of a binding's start
WORD = 4  # bytes; all of WebGPU's sizes and offsets are multiples of it
TILE = 64  # the side of a product's tile; a long axis is cut at a multiple of it


class Shader(NamedTuple):
    """A file in `kernels`, with the values of its template."""

    name: str
    threads: int  # in a workgroup
    values: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(name: str, threads: int, **values: Any) -> Shader:
        return Shader(name, threads, tuple(values.items()))


class Operand(NamedTuple):
    array: Array
    axes: str
    is_written: bool = False

    @property
    def bounds(self) -> tuple[int, int]:
        """The bytes of its memory that a binding must cover."""
        array = self.array
        last = sum((n - 1) * step for n, step in zip(array.shape, array.strides, strict=True))
        end = array.offset + (last + 1) * array.dtype.itemsize
        return array.offset - array.offset % ALIGNMENT, end + -end % WORD


class Window(NamedTuple):
    """One binding. Operands that overlap share one, as two that are writable must not alias."""

    memory: Memory
    start: int
    stop: int
    names: tuple[str, ...]


class Grid(NamedTuple):
    """There are so many threads for each combination of these letters' values."""

    letters: str
    threads: int = 1
    tiled: str = ""  # those that count in whole tiles


class Work(NamedTuple):
    shader: Shader
    operands: Mapping[str, Operand]
    grid: Grid
    numbers: Mapping[str, int | float] = MappingProxyType({})
    # The longest that some letters may be. A watchdog ends a dispatch that runs for seconds, and
    # Mesa's software driver silently leaves a thread's loops after 65,535 rounds in all.
    most: Mapping[str, int] = MappingProxyType({})
    starts: Mapping[str, int] = MappingProxyType({})

    @property
    def lengths(self) -> dict[str, int]:
        pairs = (zip(x.axes, x.array.shape, strict=True) for x in self.operands.values())
        return {letter: n for pair in pairs for letter, n in pair if letter != WHOLE}

    @property
    def groups(self) -> int:
        (letters, threads, tiled), lengths = self.grid, self.lengths
        items = math.prod(-(-lengths[x] // (TILE if x in tiled else 1)) for x in letters)
        return -(-items * threads // self.shader.threads)

    def windows(self) -> list[Window]:
        """Of the operands that are not empty, in the order of their first names."""
        spans = [
            Window(x.array.memory, *x.bounds, (name,))
            for name, x in self.operands.items()
            if x.array.size
        ]
        windows: list[Window] = []
        for new in sorted(spans, key=lambda span: (id(span.memory.owner), span.start)):
            if (
                windows
                and (old := windows[-1]).memory.owner is new.memory.owner
                and new.start < old.stop
            ):
                windows[-1] = old._replace(
                    stop=max(old.stop, new.stop), names=old.names + new.names
                )
            else:
                windows.append(new)
        return sorted(windows, key=lambda window: min(window.names))

    def parts(self, fits: Callable[[Window], bool]) -> Iterator[tuple[Work, list[Window]]]:
        """In order, so that a kernel can add to what the part before it left."""
        lengths, windows = self.lengths, self.windows()
        letter = next((x for x, most in self.most.items() if lengths[x] > most), None)
        if letter is None and (window := next((x for x in windows if not fits(x)), None)):
            letter = self._widest(window)
        if letter is None:
            yield self, windows
            return
        length = lengths[letter]
        half = length // 2 if length < 2 * TILE else length // 2 // TILE * TILE
        for start, stop in ((0, half), (half, length)):
            yield from self._narrowed(letter, start, stop - start).parts(fits)

    def _widest(self, window: Window) -> str:
        reaches = [
            ((n - 1) * step * x.array.dtype.itemsize, letter)
            for x in map(self.operands.__getitem__, window.names)
            for letter, n, step in zip(x.axes, x.array.shape, x.array.strides, strict=True)
            if letter != WHOLE and n > 1 and step
        ]
        if not reaches:
            nbytes = window.stop - window.start
            raise RunError(
                f"{self.shader.name} needs a binding of {nbytes:,} bytes, beyond this adapter"
            )
        return max(reaches)[1]

    def _narrowed(self, letter: str, start: int, length: int) -> Work:
        operands = {
            name: x._replace(array=x.array.narrow(x.axes.index(letter), start, length))
            for name, x in self.operands.items()
            if letter in x.axes
        }
        starts = {**self.starts, letter: self.starts.get(letter, 0) + start}
        return self._replace(operands={**self.operands, **operands}, starts=starts)
