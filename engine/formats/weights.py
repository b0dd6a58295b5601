"""Named tensors that are read a few rows at a time, wherever they come from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.errors import InputError, RunError
from engine.graph.array import Array
from engine.graph.dtypes import DType, HostArray
from engine.nn.component import Slot
from engine.ops.nf4 import BLOCK

PIECE = 1 << 20  # values read at once, where a whole tensor need not be


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Weights(ABC):
    forms: Mapping[str, Form]  # as stored; values that have to be computed come in float32

    @abstractmethod
    def rows(self, name: str, start: int, stop: int) -> HostArray:
        """Part of a tensor, along its first axis."""

    def read(self, name: str) -> HostArray:
        return self.rows(name, 0, self.forms[name].shape[0])

    def pieces(self, name: str) -> Iterator[HostArray]:
        return (self.rows(name, *span) for span in spans(self.forms[name].shape))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: form.shape for name, form in self.forms.items()}


class InMemory(Weights):
    def __init__(self, tensors: Mapping[str, HostArray]):
        self.tensors = tensors
        self.forms = {name: Form(x.shape, x.dtype) for name, x in tensors.items()}

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        return self.tensors[name][start:stop]


class OnDevice(Weights):
    def __init__(self, arrays: Mapping[str, Array]):
        self.arrays = arrays
        self.forms = {name: Form(x.shape, x.dtype) for name, x in arrays.items()}

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        array = self.arrays[name]
        return array.device.read(array.narrow(0, start, stop - start))


class Counterpart(NamedTuple):
    """A tensor of some weights, and what makes it another."""

    weights: Weights
    name: str
    transposed: bool = False
    shuffle: tuple[int, int] | None = None  # each run of rows, seen as such a matrix, is transposed
    offset: float = 0.0  # is added


class Translated(Weights):
    """Tensors under other names, or arranged otherwise."""

    def __init__(self, counterparts: Mapping[str, Counterpart]):
        self.counterparts = counterparts
        self.forms: dict[str, Form] = {}
        for name, (weights, original, transposed, *_) in counterparts.items():
            shape, dtype = weights.forms[original]
            self.forms[name] = Form(shape[::-1] if transposed else shape, dtype)

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        weights, original, transposed, shuffle, offset = self.counterparts[name]
        run = math.prod(shuffle or ())
        first, last = start - start % run, stop + -stop % run
        if transposed:
            values = np.ascontiguousarray(weights.read(original).T[first:last])
        else:
            values = weights.rows(original, first, last)
        if shuffle:
            shuffled = values.reshape(-1, *shuffle, *values.shape[1:]).swapaxes(1, 2)
            values = shuffled.reshape(values.shape)[start - first : stop - first]
        return values.astype(np.float32) + offset if offset else values


def joined(*parts: Weights) -> Translated:
    """Of tensors with one name, the last counts."""
    return Translated({name: Counterpart(part, name) for part in parts for name in part.forms})


def reoriented(weights: Weights, slots: Mapping[str, Slot]) -> Translated:
    """From a checkpoint's orientation to that of `slots`, or back."""
    turned = {name for name, slot in slots.items() if slot.transposed}
    return Translated({x: Counterpart(weights, x, x in turned) for x in weights.forms})


def spans(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Runs of rows of about PIECE values. None ends within one of NF4's blocks."""
    height, width = shape[0], max(1, math.prod(shape[1:]))
    unit = BLOCK // math.gcd(width, BLOCK)
    step = max(1, PIECE // width // unit) * unit
    return ((start, min(start + step, height)) for start in range(0, height, step))


class NotFiniteError(RunError):
    """A weight that is to be saved is infinite or not a number."""


def finite(name: str, pieces: Iterable[HostArray]) -> Iterator[HostArray]:
    """Passes the pieces on, or stops. NumPy's own test is many times slower on 16-bit floats."""
    for piece in pieces:
        bits = np.dtype(f"u{piece.itemsize}")
        magnitudes = piece.view(bits) & bits.type(np.iinfo(bits).max >> 1)
        if magnitudes.max(initial=0) >= np.array(np.inf, piece.dtype).view(bits):
            raise NotFiniteError(
                f"the weight {name} is not finite in {piece.dtype}: "
                "an input is damaged, or the result is too large for that type"
            )
        yield piece


def check_shapes(
    found: Mapping[str, tuple[int, ...]], expected: Mapping[str, tuple[int, ...]], place: Path
) -> None:
    """Stop unless a checkpoint has exactly the weights that its configuration describes."""
    for problem, names in (
        ("is missing", [name for name in expected if name not in found]),
        ("would not be used", [name for name in found if name not in expected]),
    ):
        if names:
            others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            raise InputError(f"the weight {names[0]} {problem}{others}", place)
    for name, shape in expected.items():
        if found[name] != shape:
            message = f"the weight {name} has the shape {list(found[name])}; expected {list(shape)}"
            raise InputError(message, place)
