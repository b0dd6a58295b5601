"""Matmul with a frozen weight that is stored in NF4, with double quantization.

The weight's values, row after row, form blocks of 64 with a scale each, and the blocks form groups.
A value is a level times its block's scale; that scale is a scale level times its group's scale,
plus an offset.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from engine.graph import dtypes
from engine.graph.shapes import Spec, static
from engine.graph.tensor import Tensor
from engine.ops.frozen_linear import FrozenLinear
from engine.ops.indexing import take_rows
from engine.ops.matmul import add_matmul
from engine.ops.views import concatenate, split

BLOCK = 64
SCALE_LEVELS, OFFSET, GROUP_SCALES = 16, 272, 273  # where each starts in `numbers`

T = TypeVar("T")


class Stored(NamedTuple, Generic[T]):
    """The three arrays of a matrix in NF4, padded to whole groups."""

    codes: T  # bytes: the first of two values is in the high half
    scale_codes: T  # bytes, (groups, blocks in a group)
    numbers: T  # float32: the 16 levels, the 256 scale levels, the offset, the groups' scales


def specs(values: int, group: int) -> Stored[Spec]:
    """Return the arrays' specs for a matrix of `values` elements, with `group` blocks a group."""
    groups = -(-values // (BLOCK * group))
    return Stored(
        Spec((groups * group * BLOCK // 2,), dtypes.uint8),
        Spec((groups, group), dtypes.uint8),
        Spec((GROUP_SCALES + groups,), dtypes.float32),
    )


def matrices(operands: Sequence[T]) -> list[Stored[T]]:
    """Group an op's flat operands, three at a time, into NF4 matrices."""
    return [Stored(*operands[start : start + 3]) for start in range(0, len(operands), 3)]


class Nf4Linear(FrozenLinear):
    """A frozen linear op on matrices in NF4."""

    def specs(self, rows: int, matrix: Sequence[Tensor]) -> Sequence[Spec]:
        return specs(rows * self.columns, static(Stored(*matrix).scale_codes.shape[-1]))

    def expand(self, acc: Tensor, x: Tensor, *stored: Tensor) -> Sequence[Tensor]:
        pairs = zip(matrices(stored), self.rows, strict=True)
        parts = [dequantize(matrix, rows, self.columns).to(x.dtype) for matrix, rows in pairs]
        weight = concatenate(parts)
        return [add_matmul(acc, x, weight if self.backward else weight.mT)]


def dequantize(matrix: Stored[Tensor], rows: int, columns: int) -> Tensor:
    groups, group = map(static, matrix.scale_codes.shape)
    blocks, size = groups * group, rows * columns
    numbers = matrix.numbers.reshape(GROUP_SCALES + groups, 1)
    levels, scale_levels, offset, group_scales = split(numbers, [16, 256, 1, groups], axis=0)
    scales = take_rows(scale_levels, matrix.scale_codes.reshape(blocks).to(dtypes.int32))
    scales = scales.reshape(groups, group) * group_scales + offset
    high = (matrix.codes / 16).to(dtypes.int32)
    pairs = concatenate([take_rows(levels, high), take_rows(levels, matrix.codes - 16 * high)], -1)
    values = (pairs.reshape(blocks, BLOCK) * scales.reshape(blocks, 1)).reshape(blocks * BLOCK)
    return split(values, [size, blocks * BLOCK - size])[0].reshape(rows, columns)
