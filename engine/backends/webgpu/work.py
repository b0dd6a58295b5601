"""WebGPU launches as plain data, and their splitting into dispatches within an adapter's limits.

As in an einsum, each axis of an operand has a letter. Splitting an axis splits every operand that
has it, and a kernel is told where its part of each begins. So one rule splits any large tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from engine.errors import RunError
from engine.graph.array import Array, Memory

WHOLE = "."  # an axis that is never split
ALIGNMENT = 256  # bytes, of a binding's start
WORD = 4  # bytes; all of WebGPU's sizes and offsets are multiples of it
TILE = 64  # the side of a matmul's tile; a long axis is split at a multiple of it


class Shader(NamedTuple):
    """A WGSL template in `kernels`, with the values to render it with."""

    name: str
    threads: int  # in a workgroup
    values: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(name: str, threads: int, **values: Any) -> Shader:
        return Shader(name, threads, tuple(values.items()))


class Operand(NamedTuple):
    """An array that a launch reads or writes, with a letter for each of its axes."""

    array: Array
    axes: str
    is_written: bool = False

    @property
    def bounds(self) -> tuple[int, int]:
        """The range of bytes in the array's memory that a binding must cover."""
        array = self.array
        last = sum((n - 1) * step for n, step in zip(array.shape, array.strides, strict=True))
        end = array.offset + (last + 1) * array.dtype.itemsize
        return array.offset - array.offset % ALIGNMENT, end + -end % WORD


class Binding(NamedTuple):
    """A storage buffer binding. Overlapping operands share one, as writable ones cannot alias."""

    memory: Memory
    start: int
    stop: int
    names: tuple[str, ...]


class Grid(NamedTuple):
    """A launch's size: `threads` threads for each combination of indices along `axes`."""

    axes: str
    threads: int = 1
    tiled: str = ""  # the axes that count in whole tiles


class Launch(NamedTuple):
    """A shader with its operands and grid, which may be split into several dispatches."""

    shader: Shader
    operands: Mapping[str, Operand]
    grid: Grid
    scalars: Mapping[str, int | float] = MappingProxyType({})
    # The maximum lengths of some axes. A watchdog ends a dispatch that runs for seconds, and
    # Mesa's software driver silently leaves a thread's loops after 65,535 iterations in all.
    limits: Mapping[str, int] = MappingProxyType({})
    starts: Mapping[str, int] = MappingProxyType({})

    @property
    def lengths(self) -> dict[str, int]:
        pairs = (zip(x.axes, x.array.shape, strict=True) for x in self.operands.values())
        return {axis: n for pair in pairs for axis, n in pair if axis != WHOLE}

    @property
    def groups(self) -> int:
        (axes, threads, tiled), lengths = self.grid, self.lengths
        items = math.prod(-(-lengths[x] // (TILE if x in tiled else 1)) for x in axes)
        return -(-items * threads // self.shader.threads)

    def bindings(self) -> list[Binding]:
        """Return the bindings that cover the non-empty operands, sorted by their first names."""
        ranges = [
            Binding(x.array.memory, *x.bounds, (name,))
            for name, x in self.operands.items()
            if x.array.size
        ]
        bindings: list[Binding] = []
        for new in sorted(ranges, key=lambda x: (id(x.memory.owner), x.start)):
            old = bindings[-1] if bindings else None
            if old and old.memory.owner is new.memory.owner and new.start < old.stop:
                stop, names = max(old.stop, new.stop), old.names + new.names
                bindings[-1] = old._replace(stop=stop, names=names)
            else:
                bindings.append(new)
        return sorted(bindings, key=lambda binding: min(binding.names))

    def split(self, fits: Callable[[Binding], bool]) -> Iterator[tuple[Launch, list[Binding]]]:
        """Split into launches that fit, in order, so each can add to the previous one's output."""
        lengths, bindings = self.lengths, self.bindings()
        axis = next((x for x, limit in self.limits.items() if lengths[x] > limit), None)
        if axis is None and (binding := next((x for x in bindings if not fits(x)), None)):
            axis = self._widest_axis(binding)
        if axis is None:
            yield self, bindings
            return
        length = lengths[axis]
        half = length // 2 if length < 2 * TILE else length // 2 // TILE * TILE
        for start, stop in ((0, half), (half, length)):
            yield from self._narrowed(axis, start, stop - start).split(fits)

    def _widest_axis(self, binding: Binding) -> str:
        extents = [
            ((n - 1) * step * x.array.dtype.itemsize, axis)
            for x in map(self.operands.__getitem__, binding.names)
            for axis, n, step in zip(x.axes, x.array.shape, x.array.strides, strict=True)
            if axis != WHOLE and n > 1 and step
        ]
        if not extents:
            size = f"{binding.stop - binding.start:,} bytes"
            raise RunError(f"{self.shader.name} needs a binding of {size}, beyond this adapter")
        return max(extents)[1]

    def _narrowed(self, axis: str, start: int, length: int) -> Launch:
        operands = {
            name: x._replace(array=x.array.narrow(x.axes.index(axis), start, length))
            for name, x in self.operands.items()
            if axis in x.axes
        }
        starts = {**self.starts, axis: self.starts.get(axis, 0) + start}
        return self._replace(operands={**self.operands, **operands}, starts=starts)
