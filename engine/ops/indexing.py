"""Reading and writing a matrix's rows by index. Kernels trust the indices to be in range."""

from collections.abc import Sequence

from engine.graph import dtypes
from engine.graph.shapes import Spec, require
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.elementwise import wide
from engine.ops.views import zeros, zeros_like


class Gather(Op):
    """The rows of `table` that `index` selects."""

    def infer(self, table: Tensor, index: Tensor) -> Sequence[Spec]:
        require(table.ndim == 2, "the table must be a matrix")
        require(index.ndim == 1 and index.dtype == dtypes.int32, "expected a vector of int32")
        return [Spec((index.shape[0], table.shape[1]), table.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        table, index = node.inputs
        grad = wide(grad)  # in bf16, a frequent row's sum would stall at 256 terms
        (sums,) = Scatter(add=True)(zeros(table.shape, grad.dtype), index, grad)
        return [sums.to(table.dtype), None]


class Scatter(Op):
    """A write of `rows` to the indexed rows of `table`: added, or stored (no index twice)."""

    add: bool

    in_place = True

    def infer(self, table: Tensor, index: Tensor, rows: Tensor) -> Sequence[Spec]:
        require([rows.spec] == Gather().infer(table, index), "expected one row for each index")
        return [table.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        _, index, rows = node.inputs
        kept = grad if self.add else put_rows(grad, index, zeros_like(rows))
        return [kept, None, take_rows(grad, index)]


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    return Gather()(table, index)[0]


def put_rows(table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return Scatter(add=False)(table, index, rows)[0]
