"""Fused LoRA: the adapters' matrices concatenated along the inner dimension of the base matmul.

    padded weight: [[W, B],      forward:  [x, x A'] @ [W, B]'
                    [A,  ]]      backward: [dy, dy B] @ [W; A]

Unfused, an adapter costs two more passes over each matmul's output. Only `passes/fused_lora.py`
makes the ops after `BaseView`, once gradients and recomputation are settled.
"""

from collections.abc import Sequence
from typing import TypeVar

from engine.graph.array import Array
from engine.graph.shapes import Shape, Sizes, Spec
from engine.graph.tensor import Gradients, Layout, Node, Op, Tensor
from engine.ops.matmul import Matmul
from engine.ops.views import View

# In elements. Tensor cores want the inner dimension (K) and the start of each row to be aligned.
K_ALIGN, ROW_ALIGN = 8, 64
MAX_FUSED_RANK = 512  # beyond it, multiplying the zeros around each B costs more than is saved

T = TypeVar("T")


def padded_shape(rows: int, columns: int, rank: int) -> tuple[int, int]:
    """Return the shape of a buffer for a weight, with aligned room for adapters of this rank."""
    width = rank + -rank % K_ALIGN
    return rows + width, columns + width + -(columns + width) % ROW_ALIGN


class BaseView(View):
    """A view of a frozen weight in its padded buffer, the rest of which is kernels' scratch."""

    rows: int
    columns: int

    def infer(self, padded_weight: Tensor) -> Sequence[Spec]:
        return [Spec((self.rows, self.columns), padded_weight.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [None]

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        return [array.narrow(0, 0, self.rows).narrow(1, 0, self.columns)]


class Padding(Op):
    """Columns that nothing reads or writes, which keep the start of the next row aligned."""

    shape: Shape

    layout = Layout.ANY

    def infer(self, like: Tensor) -> Sequence[Spec]:
        return [Spec(self.shape, like.dtype)]


class ScaledMatmul(Matmul):
    """A matmul whose result is multiplied by a constant."""

    scale: float


class FusedLoraMatmul(Op):
    """A base matmul and its adapters' matmuls as one op.

    Its inputs are the padded input, the LoRA matrices, and the padded weight or its parts in NF4.
    """

    rows: tuple[int, ...]  # of W's parts
    columns: int
    width: int  # the adapters' total rank, rounded up to K_ALIGN
    places: tuple[tuple[int, int], ...]  # each LoRA matrix's first row and column in the padding
    backward: bool

    kind = "matmul"

    def infer(self, padded_input: Tensor, *others: Tensor) -> Sequence[Spec]:
        outer = self.columns if self.backward else sum(self.rows)
        return [Spec((padded_input.shape[0], outer), padded_input.dtype)]

    def operands(self, inputs: Sequence[T]) -> tuple[T, Sequence[T], Sequence[T]]:
        count = 1 + len(self.places)
        return inputs[0], inputs[1:count], inputs[count:]
