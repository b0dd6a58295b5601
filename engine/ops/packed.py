"""Matmul with a frozen weight that is packed for the CPU's micro-kernels.

A matrix W is stored as (panels, in features, PANEL). A panel is PANEL rows of W, transposed, so the
forward pass reads it from start to end. The last panel is padded with zeros.
"""

from collections.abc import Sequence

from engine.graph.dtypes import DType
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.ops.frozen_linear import FrozenLinear
from engine.ops.matmul import add_matmul
from engine.ops.views import concatenate, narrow, permute

PANEL = 64


def panels(rows: int) -> int:
    return -(-rows // PANEL)


def packed_spec(rows: int, columns: int, dtype: DType) -> Spec:
    return Spec((panels(rows), columns, PANEL), dtype)


def unpack(packed: Tensor, rows: int) -> Tensor:
    return narrow(permute(packed, 0, 2, 1).reshape(-1, packed.shape[1]), 0, 0, rows)


class PackedLinear(FrozenLinear):
    """A frozen linear op on packed matrices, whose dtype may be narrower than that of x."""

    def specs(self, rows: int, matrix: Sequence[Tensor]) -> Sequence[Spec]:
        return [packed_spec(rows, self.columns, matrix[0].dtype)]

    def expand(self, acc: Tensor, x: Tensor, *stored: Tensor) -> Sequence[Tensor]:
        weight = concatenate(list(map(unpack, stored, self.rows))).to(x.dtype)
        return [add_matmul(acc, x, weight if self.backward else weight.mT)]
