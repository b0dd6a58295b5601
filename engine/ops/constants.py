"""Values that come from no input, and so belong to no device."""

from collections.abc import Sequence
from dataclasses import field

import numpy as np

from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray
from engine.graph.shapes import Dim, Spec
from engine.graph.tensor import Op, Tensor


class Constant(Op):
    """A scalar constant. Fusion inlines it into the kernels that use it."""

    literal: str  # as text, so that 0.0 and -0.0 are different ops
    dtype: DType

    @property
    def value(self) -> float:
        return parsed(self.literal, self.dtype)

    @property
    def attributes(self) -> dict[str, float]:
        return {"value": self.value}

    def infer(self) -> Sequence[Spec]:
        return [Spec((), self.dtype)]


class Arange(Op):
    """The integers from 0 to `length` - 1, in int32."""

    length: Dim

    def infer(self) -> Sequence[Spec]:
        return [Spec((self.length,), dtypes.int32)]


class Literal(Op):
    """An array that was computed while tracing. Each program has a copy on its device."""

    shape: tuple[int, ...] = field(repr=False)
    dtype: DType = field(repr=False)
    content: bytes = field(repr=False)

    @property
    def values(self) -> HostArray:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)

    def infer(self) -> Sequence[Spec]:
        return [Spec(self.shape, self.dtype)]


def parsed(literal: str, dtype: DType) -> float:
    return float(literal) if dtype in dtypes.FLOATS else int(literal)


def literal(values: HostArray) -> Tensor:
    return Literal(values.shape, values.dtype, values.tobytes())()[0]


def constant(value: float, dtype: DType) -> Tensor:
    return Constant(repr(float(value) if dtype in dtypes.FLOATS else int(value)), dtype)()[0]


def arange(length: Dim) -> Tensor:
    return Arange(length)()[0]
