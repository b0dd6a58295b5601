"""Matrix multiplication."""

import math
from collections.abc import Sequence
from dataclasses import field

from engine.graph import dtypes, shapes
from engine.graph.shapes import Shape, Sizes, Spec, concrete, require
from engine.graph.tensor import Gradients, Layout, Node, Op, Tensor
from engine.ops.public import public
from engine.ops.views import Permute, broadcast


class MatmulOp(Op):
    """The base of the ops that multiply their last two inputs as matrices.

    `transposed` is only set by the passes, after differentiation, to absorb transposes.
    """

    transposed: tuple[bool, bool] = field(default=(False, False), kw_only=True)

    layout = Layout.MATRIX
    kind = "matmul"

    @property
    def attributes(self) -> dict[str, tuple[bool, bool]]:
        return {"transposed": self.transposed} if any(self.transposed) else {}

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        a, b = self.operand_shapes(*inputs[-2:])
        return 2 * math.prod(concrete((*a, b[-1]), sizes))

    def operand_shapes(self, a: Tensor, b: Tensor) -> list[Shape]:
        """Return the operands' shapes after any transposition."""
        pairs = zip((a.shape, b.shape), self.transposed, strict=True)
        return [(*x[:-2], x[-1], x[-2]) if transposed else x for x, transposed in pairs]

    def output_spec(self, a: Tensor, b: Tensor) -> Spec:
        left, right = self.operand_shapes(a, b)
        require(left[-1] == right[-2], "the inner dimensions differ")
        types = (b.dtype, dtypes.widened(b.dtype)) if self.in_place else (b.dtype,)
        require(a.dtype in types and a.dtype in dtypes.FLOATS, "expected floats of one type")
        return Spec((*left[:-1], right[-1]), a.dtype)


class Matmul(MatmulOp):
    """The product a @ b over the last two axes. The batch axes of both must be equal."""

    def infer(self, a: Tensor, b: Tensor) -> Sequence[Spec]:
        return [self.output_spec(a, b)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return _operand_gradients(*node.inputs, grad=grad)


class AddMatmul(MatmulOp):
    """The matrix acc + a @ b, rounded once, like `torch.addmm`.

    `acc` may have a wider dtype than `a`. On a device that packs weights, `a` may have a wider
    dtype than `b`.
    """

    in_place = True

    def infer(self, acc: Tensor, a: Tensor, b: Tensor) -> Sequence[Spec]:
        require(acc.ndim == 2 and acc.shape == self.output_spec(a, b).shape, "the shapes differ")
        require(acc.dtype in (a.dtype, dtypes.widened(a.dtype)), "the types differ")
        return [acc.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        _, a, b = node.inputs
        return [grad, *_operand_gradients(a, b.to(a.dtype), grad=grad.to(a.dtype))]


def _operand_gradients(a: Tensor, b: Tensor, *, grad: Tensor) -> Gradients:
    # A transposed weight gets a transposed gradient, so that the two transposes cancel.
    transposed = b.node is not None and isinstance(b.node.op, Permute)
    return [grad @ b.mT, (grad.mT @ a).mT if transposed else a.mT @ grad]


@public
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Multiply over the last two axes, broadcasting the others. A vector is one row or column."""
    a, b = input, other
    require(a.ndim > 0 and b.ndim > 0, "an operand cannot be a scalar")
    if b.ndim == 1:
        return matmul(a, b.reshape(*b.shape, 1)).reshape(a.shape[:-1])
    if b.ndim == 2 and a.ndim != 2:
        rows = a.reshape(math.prod(shapes.fixed(a.shape[:-1])), a.shape[-1])
        return matmul(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    if a.ndim == 1:
        return matmul(a.reshape(1, *a.shape), b).reshape(*b.shape[:-2], b.shape[-1])
    batch = shapes.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return Matmul()(broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:]))[0]


def add_matmul(acc: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return AddMatmul()(acc, a, b)[0]


@public
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return input @ weight' + bias, for a weight of shape (out, in)."""
    require(weight.ndim == 2, "the weight must be a matrix")
    output = input @ weight.mT
    require(bias is None or shapes.broadcasts_to(bias.shape, output.shape), "the bias does not fit")
    return output if bias is None else output + bias
