"""Matmul with a frozen weight, in which both operands are rounded to 8-bit integers (W8A8).

Each row of either operand is rotated by a Hadamard matrix in blocks of BLOCK values, which spreads
its outliers and leaves the product as it was. It is then rounded, with a scale of its own, so no
row's result depends on another row. The gradient of x is such a product too, with a second copy
of the weight that is rotated and rounded along its other axis.
"""

from collections.abc import Sequence
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec, require, static
from engine.graph.tensor import Op, Tensor
from engine.ops.constants import literal
from engine.ops.elementwise import where, wide
from engine.ops.frozen_linear import FrozenLinear
from engine.ops.packed import PANEL, panels
from engine.ops.views import broadcast, concatenate, narrow, permute, split, zeros

BLOCK = 64
GROUP = 4  # consecutive codes of a row that are stored together, as one instruction sums them
ACTIVATION_LEVELS = 127
MIN_MAGNITUDE = 1e-30  # of a row, which keeps its scale's reciprocal finite

T = TypeVar("T")


class Stored(NamedTuple, Generic[T]):
    """A matrix in int8, for the product in one direction. Its rows are padded to whole panels."""

    codes: T  # bytes, (panels, groups in a padded row, PANEL, GROUP); the zero point is levels + 1
    scales: T  # float32, one for each row


def padded_length(length: int) -> int:
    return length + -length % BLOCK


def stored_specs(rows: int, columns: int) -> Stored[Spec]:
    shape = (panels(rows), padded_length(columns) // GROUP, PANEL, GROUP)
    return Stored(Spec(shape, dtypes.uint8), Spec((panels(rows) * PANEL,), dtypes.float32))


class QuantizeRows(Op):
    """The op that rotates and rounds a weight's rows. It gives their unsigned codes and scales."""

    levels: int  # the largest magnitude of a code

    def infer(self, x: Tensor) -> Sequence[Spec]:
        require(x.ndim == 2 and x.dtype == dtypes.float32, "expected a float32 matrix")
        rows, length = x.shape[0], padded_length(static(x.shape[1]))
        return [Spec((rows, length), dtypes.uint8), Spec((rows, 1), dtypes.float32)]

    def expand(self, x: Tensor) -> Sequence[Tensor]:
        codes, scales = _quantize(x, self.levels)
        return [(codes + (self.levels + 1)).to(dtypes.uint8), scales]


class Int8Linear(FrozenLinear):
    """A frozen linear op in int8. Each matrix is stored for the forward, then the backward pass."""

    levels: int = 127  # the largest magnitude of a weight's code

    def specs(self, rows: int, matrix: Sequence[Tensor]) -> Sequence[Spec]:
        return [*stored_specs(rows, self.columns), *stored_specs(self.columns, rows)]

    def operands(self, stored: Sequence[T]) -> list[Stored[T]]:
        """Return the copy of each matrix that this direction multiplies by."""
        return [Stored(*(x[2:] if self.backward else x[:2])) for x in self.matrices(stored)]

    def expand(self, acc: Tensor, x: Tensor, *stored: Tensor) -> Sequence[Tensor]:
        matrices = self.operands(stored)
        if self.backward:
            pairs = zip(split(x, self.rows), matrices, strict=True)
            total = sum((self._product(*pair, self.columns) for pair in pairs), wide(acc))
        else:
            parts = [self._product(x, *pair) for pair in zip(matrices, self.rows, strict=True)]
            total = acc + concatenate(parts, -1)
        return [total.to(acc.dtype)]

    def _product(self, x: Tensor, matrix: Stored[Tensor], outputs: int) -> Tensor:
        codes, scales = _quantize(wide(x), ACTIVATION_LEVELS)
        weight = permute(matrix.codes, 0, 2, 1, 3).reshape(-1, codes.shape[1]).to(codes.dtype)
        product = codes @ (weight - (self.levels + 1)).mT * scales * matrix.scales
        return narrow(product, 1, 0, outputs)


@cache
def _hadamard() -> HostArray:
    """Return the orthogonal Hadamard matrix of Sylvester's construction."""
    index = np.arange(BLOCK)
    return np.asarray((-1.0) ** np.bitwise_count(index[:, None] & index) / BLOCK**0.5, np.float32)


def _quantize(x: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """Return the signed codes of rotated rows, as floats, and the column of their scales."""
    rows, length = x.shape[0], padded_length(static(x.shape[1]))
    if padding := length - static(x.shape[1]):
        x = concatenate([x, zeros((rows, padding), x.dtype)], -1)
    blocks = permute(x.reshape(rows, length // BLOCK, BLOCK), 1, 0, 2)
    rotation = broadcast(literal(_hadamard()), (length // BLOCK, BLOCK, BLOCK))
    rotated = permute(blocks @ rotation, 1, 0, 2).reshape(rows, length)
    magnitudes = abs(rotated).amax(-1, keepdim=True)
    scales = where(magnitudes < MIN_MAGNITUDE, MIN_MAGNITUDE, magnitudes) / levels
    shifted = (rotated / scales + (levels + 0.5)).to(dtypes.int32)  # a cast rounds towards zero
    return shifted.to(x.dtype) - levels, scales
