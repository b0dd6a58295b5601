"""Values that come from no input. Fusion writes them into the kernels that use them."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.graph.shapes import Dim, Spec
from engine.graph.tensor import Op, Tensor


@dataclass(frozen=True)
class Constant(Op):
    literal: str  # as text, so that 0.0 and -0.0 are different ops
    dtype: DType

    def infer(self) -> Sequence[Spec]:
        return [Spec((), self.dtype)]


@dataclass(frozen=True)
class Arange(Op):
    length: Dim

    def infer(self) -> Sequence[Spec]:
        return [Spec((self.length,), dtypes.int32)]


def constant(value: float, dtype: DType) -> Tensor:
    return Constant(repr(float(value) if dtype in dtypes.FLOATS else int(value)), dtype)()[0]


def arange(length: Dim) -> Tensor:
    return Arange(length)()[0]
