"""Collections of named tensors that are read a few rows at a time, from any source."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.errors import InputError, RunError
from engine.graph.array import Array
from engine.graph.dtypes import DType, HostArray
from engine.nn.layer import ParamSlice
from engine.ops.nf4 import BLOCK

CHUNK_SIZE = 1 << 20  # values read at once, where a whole tensor need not be


class TensorInfo(NamedTuple):
    """A tensor's shape and dtype, without its data."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Weights(ABC):
    """A collection of named tensors that can be read in chunks of rows."""

    infos: Mapping[str, TensorInfo]  # as stored; values that have to be computed come in float32

    @abstractmethod
    def rows(self, name: str, start: int, stop: int) -> HostArray:
        """Read `tensor[start:stop]`."""

    def read(self, name: str) -> HostArray:
        return self.rows(name, 0, self.infos[name].shape[0])

    def chunks(self, name: str) -> Iterator[HostArray]:
        return (self.rows(name, *bounds) for bounds in chunk_bounds(self.infos[name].shape))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: info.shape for name, info in self.infos.items()}


class InMemory(Weights):
    """Weights held in NumPy arrays."""

    def __init__(self, tensors: Mapping[str, HostArray]):
        self.tensors = tensors
        self.infos = {name: TensorInfo(x.shape, x.dtype) for name, x in tensors.items()}

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        return self.tensors[name][start:stop]


class OnDevice(Weights):
    """Weights held in a device's memory."""

    def __init__(self, arrays: Mapping[str, Array]):
        self.arrays = arrays
        self.infos = {name: TensorInfo(x.shape, x.dtype) for name, x in arrays.items()}

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        array = self.arrays[name]
        return array.device.read(array.narrow(0, start, stop - start))


class Counterpart(NamedTuple):
    """A reference to a tensor in other weights, which may be transposed on reading it."""

    weights: Weights
    name: str
    transposed: bool = False


class Translated(Weights):
    """A lazy view of other weights, with tensors renamed or transposed."""

    def __init__(self, counterparts: Mapping[str, Counterpart]):
        self.counterparts = counterparts
        self.infos: dict[str, TensorInfo] = {}
        for name, (weights, original, transposed) in counterparts.items():
            shape, dtype = weights.infos[original]
            self.infos[name] = TensorInfo(shape[::-1] if transposed else shape, dtype)

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        weights, original, transposed = self.counterparts[name]
        if transposed:
            return np.ascontiguousarray(weights.read(original).T[start:stop])
        return weights.rows(original, start, stop)


def joined(*parts: Weights) -> Translated:
    """Combine several collections of weights. If a name repeats, the last tensor wins."""
    return Translated({name: Counterpart(part, name) for part in parts for name in part.infos})


def selected(weights: Weights, names: Iterable[str]) -> Translated:
    """Return a view of only some of the tensors."""
    return Translated({name: Counterpart(weights, name) for name in names})


def reoriented(weights: Weights, slots: Mapping[str, ParamSlice]) -> Translated:
    """Transpose the weights that `slots` mark as transposed, from the files' layout or back."""
    transposed = {name for name, slot in slots.items() if slot.transposed}
    return Translated({x: Counterpart(weights, x, x in transposed) for x in weights.infos})


def chunk_bounds(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Split a tensor's rows into ranges of about CHUNK_SIZE values, at NF4 block boundaries."""
    height, width = shape[0], max(1, math.prod(shape[1:]))
    unit = BLOCK // math.gcd(width, BLOCK)
    step = max(1, CHUNK_SIZE // width // unit) * unit
    return ((start, min(start + step, height)) for start in range(0, height, step))


def regrouped(chunks: Iterable[HostArray], multiple: int) -> Iterator[HostArray]:
    """Regroup chunks into runs whose rows are a multiple of a number, and then any rest."""
    pending: list[HostArray] = []
    for chunk in chunks:
        pending.append(chunk)
        if (count := sum(map(len, pending))) >= multiple:
            rows = np.concatenate(pending) if len(pending) > 1 else chunk
            pending = [rows[-rest:]] if (rest := count % multiple) else []
            yield rows[: count - rest]
    if pending:
        yield np.concatenate(pending)


class NotFiniteError(RunError):
    """The error for a weight that is to be saved but holds an infinity or a NaN."""


def finite(name: str, chunks: Iterable[HostArray]) -> Iterator[HostArray]:
    """Yield the chunks, or raise NotFiniteError. np.isfinite is many times slower on 16 bits."""
    for chunk in chunks:
        bits = np.dtype(f"u{chunk.itemsize}")
        magnitudes = chunk.view(bits) & bits.type(np.iinfo(bits).max >> 1)
        if magnitudes.max(initial=0) >= np.array(np.inf, chunk.dtype).view(bits):
            causes = "an input is damaged, or the result is too large for that type"
            raise NotFiniteError(f"the weight {name} is not finite in {chunk.dtype}: {causes}")
        yield chunk


def check_shapes(
    found: Mapping[str, tuple[int, ...]], expected: Mapping[str, tuple[int, ...]], path: Path
) -> None:
    """Raise InputError unless the weights `found` have exactly the names and shapes `expected`."""
    missing = [name for name in expected if name not in found]
    unused = [name for name in found if name not in expected]
    for problem, names in (("is missing", missing), ("would not be used", unused)):
        if names:
            others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            raise InputError(f"the weight {names[0]} {problem}{others}", path)
    for name, shape in expected.items():
        if found[name] != shape:
            message = f"the weight {name} has the shape {list(found[name])}; expected {list(shape)}"
            raise InputError(message, path)
