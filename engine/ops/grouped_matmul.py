"""Grouped matmul: each group of consecutive rows is multiplied by a matrix of its own.

`offsets`, which is data, has the row where each group starts, and the number of rows. A group may
be empty. The groups' matrices are stacked, as one matrix of (groups * rows, columns).
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from engine.graph import dtypes
from engine.graph.shapes import Sizes, Spec, concrete, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops import mxfp4, nf4, packed
from engine.ops.views import zeros_like


class GroupedMatmul(Op):
    """The op acc + x @ W', or with `backward` acc + x @ W, where W is each row's group's matrix.

    Its inputs are acc, x, the offsets, and the tensors that store the stacked matrices. This class
    takes them as one dense tensor, and each subclass in a format for frozen weights.
    """

    rows: int  # of each matrix
    columns: int
    backward: bool = False

    in_place = True
    kind = "matmul"

    def specs(self, height: int, x: Tensor, stored: Sequence[Tensor]) -> Sequence[Spec]:
        """Return the specs that the tensors of a stack with this many rows must have."""
        return [Spec((height, self.columns), x.dtype)]

    def infer(self, acc: Tensor, x: Tensor, offsets: Tensor, *stored: Tensor) -> Sequence[Spec]:
        inner, outer = (self.rows, self.columns) if self.backward else (self.columns, self.rows)
        require(x.shape[1:] == (inner,) and x.dtype in dtypes.FLOATS, "the inner dimensions differ")
        require(acc.spec == ((x.shape[0], outer), x.dtype), "the accumulator does not fit")
        expected = self.specs(num_groups(offsets) * self.rows, x, stored)
        require([x.spec for x in stored] == [*expected], "the weight is not in this format")
        return [acc.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        _, x, offsets, *stored = node.inputs
        (dx,) = replace(self, backward=not self.backward)(zeros_like(x), grad, offsets, *stored)
        if not stored[0].requires_grad:
            return [grad, dx, *[None] * (1 + len(stored))]
        factors = (x, grad) if self.backward else (grad, x)
        return [grad, dx, None, *GroupedWeightGrad()(*factors, offsets)]

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        return 2 * concrete(outputs[0].shape, sizes)[0] * self.rows * self.columns


class GroupedWeightGrad(Op):
    """The stack of each group's a' @ b, which is zero for an empty group."""

    kind = "matmul"

    def infer(self, a: Tensor, b: Tensor, offsets: Tensor) -> Sequence[Spec]:
        require((a.shape[0], a.dtype) == (b.shape[0], b.dtype), "the operands differ")
        return [Spec((num_groups(offsets) * static(a.shape[1]), b.shape[1]), a.dtype)]

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        return 2 * math.prod(concrete((*inputs[0].shape, inputs[1].shape[1]), sizes))


class _FrozenGroupedMatmul(GroupedMatmul):
    """The base of the grouped matmuls that expand by making their weight dense."""

    def dense(self, height: int, stored: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def expand(self, acc: Tensor, x: Tensor, offsets: Tensor, *stored: Tensor) -> Sequence[Tensor]:
        weight = self.dense(num_groups(offsets) * self.rows, stored).to(x.dtype)
        return GroupedMatmul(self.rows, self.columns, self.backward)(acc, x, offsets, weight)


class GroupedPackedMatmul(_FrozenGroupedMatmul):
    """A grouped matmul on a packed weight, in which each matrix is whole panels."""

    def specs(self, height: int, x: Tensor, stored: Sequence[Tensor]) -> Sequence[Spec]:
        require(self.rows % packed.PANEL == 0, "a panel would span two matrices")
        return [packed.packed_spec(height, self.columns, stored[0].dtype)]

    def dense(self, height: int, stored: Sequence[Tensor]) -> Tensor:
        return packed.unpack(stored[0], height)


class GroupedNf4Matmul(_FrozenGroupedMatmul):
    """A grouped matmul on a weight in NF4."""

    def specs(self, height: int, x: Tensor, stored: Sequence[Tensor]) -> Sequence[Spec]:
        return nf4.specs(height * self.columns, static(nf4.Stored(*stored).scale_codes.shape[-1]))

    def dense(self, height: int, stored: Sequence[Tensor]) -> Tensor:
        return nf4.dequantize(nf4.Stored(*stored), height, self.columns)


class GroupedMxfp4Matmul(_FrozenGroupedMatmul):
    """A grouped matmul on a weight in MXFP4."""

    def specs(self, height: int, x: Tensor, stored: Sequence[Tensor]) -> Sequence[Spec]:
        return mxfp4.specs(height, self.columns)

    def dense(self, height: int, stored: Sequence[Tensor]) -> Tensor:
        return mxfp4.dequantize(mxfp4.Stored(*stored))


def num_groups(offsets: Tensor) -> int:
    require(offsets.ndim == 1 and offsets.dtype == dtypes.int32, "expected a vector of offsets")
    return static(offsets.shape[0]) - 1
