"""An adapter's thin products with a large matrix, in one pass over it or while it is computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from engine.graph.shapes import Spec
from engine.graph.tensor import Op, Tensor
from engine.ops.elementwise import Map
from engine.ops.products import AddMatmul, Matmul

T = TypeVar("T")


class Thin(NamedTuple):
    """A Matmul sums along the matrix's rows, and an AddMatmul down its columns."""

    op: Matmul | AddMatmul
    matrix: int  # which of them
    side: int  # 0 if the matrix is the left factor, 1 if the right

    def factors(self, matrices: Sequence[T], other: T) -> tuple[T, T]:
        return (other, matrices[self.matrix]) if self.side else (matrices[self.matrix], other)


class Operands(NamedTuple, Generic[T]):
    totals: Sequence[T]
    others: Sequence[T]  # each product's thin factor
    sources: Sequence[T]  # the map's inputs, or else the one matrix


@dataclass(frozen=True)
class ThinProducts(Op):
    """Takes `Operands`. Gives the products, of which those with totals come first, and then the
    map's results. Only `passes/thin.py` makes it."""

    products: tuple[Thin, ...]
    map: Map | None

    @property
    def kind(self) -> str:
        return "matmul"

    @property
    def overwrites(self) -> int:
        return sum(product.op.in_place for product in self.products)

    def operands(self, inputs: Sequence[T]) -> Operands[T]:
        first, last = self.overwrites, self.overwrites + len(self.products)
        return Operands(inputs[:first], inputs[first:last], inputs[last:])

    def infer(self, *inputs: Tensor) -> Sequence[Spec]:
        totals, others, sources = self.operands(inputs)
        results = self.map.infer(*sources) if self.map else []
        matrices = [Tensor(*spec) for spec in results] or sources
        pairs = list(zip(self.products, others, strict=True))[len(totals) :]
        products = [x.op.product(*x.factors(matrices, other)) for x, other in pairs]
        return [*(total.spec for total in totals), *products, *results]
