"""A frozen weight with its adapters' factors beside it, so that one product does for them all.

    the frame: [[W, B],      forward:  [x, x A'] @ [W, B]'
                [A,  ]]      backward: [dy, dy B] @ [W; A]

Apart, an adapter costs two more passes over each product's output. Only `passes/borders.py` makes
the ops after `Corner`, once gradients and recomputation are settled.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from engine.graph.array import Array
from engine.graph.shapes import Shape, Sizes, Spec
from engine.graph.tensor import Gradients, Layout, Node, Op, Tensor
from engine.ops.products import Matmul
from engine.ops.views import View

# In elements. Tensor cores want an inner dimension of whole pieces, and rows that start on a line.
PIECE, LINE = 8, 64
WIDEST = 512  # beyond it, multiplying the zeros around each part's B costs more than is saved

T = TypeVar("T")


def frame_shape(rows: int, columns: int, rank: int) -> tuple[int, int]:
    width = rank + -rank % PIECE
    return rows + width, columns + width + -(columns + width) % LINE


@dataclass(frozen=True)
class Corner(View):
    """A frozen weight within its frame. The rest of that holds no value: it is kernels' scratch."""

    rows: int
    columns: int

    def infer(self, frame: Tensor) -> Sequence[Spec]:
        return [Spec((self.rows, self.columns), frame.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [None]

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        return [array.narrow(0, 0, self.rows).narrow(1, 0, self.columns)]


@dataclass(frozen=True)
class Gap(Op):
    """Columns that nothing reads or writes, which keep the next row aligned."""

    shape: Shape

    layout = Layout.ANY

    def infer(self, like: Tensor) -> Sequence[Spec]:
        return [Spec(self.shape, like.dtype)]


@dataclass(frozen=True)
class ScaledMatmul(Matmul):
    scale: float


@dataclass(frozen=True)
class BorderedProduct(Op):
    """Takes the joined input, the factors, and then the frame or else the weight's parts in NF4."""

    rows: tuple[int, ...]  # of W's parts
    columns: int
    width: int  # of the border
    places: tuple[tuple[int, int], ...]  # each factor's first row and column in the border
    backward: bool

    @property
    def kind(self) -> str:
        return "matmul"

    def infer(self, joined: Tensor, *others: Tensor) -> Sequence[Spec]:
        outer = self.columns if self.backward else sum(self.rows)
        return [Spec((joined.shape[0], outer), joined.dtype)]

    def operands(self, inputs: Sequence[T]) -> tuple[T, Sequence[T], Sequence[T]]:
        count = 1 + len(self.places)
        return inputs[0], inputs[1:count], inputs[count:]
