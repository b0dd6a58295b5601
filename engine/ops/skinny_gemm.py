"""LoRA's skinny GEMMs with one large matrix, run in one pass over it or while it is computed."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from engine.graph.shapes import Spec
from engine.graph.tensor import Op, Tensor
from engine.ops.elementwise import Map
from engine.ops.matmul import AddMatmul, Matmul

T = TypeVar("T")


class SkinnyGemm(NamedTuple):
    """One skinny GEMM. A Matmul sums along the large matrix's rows, an AddMatmul its columns."""

    op: Matmul | AddMatmul
    matrix: int  # the large matrix's index in the group
    side: int  # 0 if the matrix is the left operand, 1 if the right

    def factors(self, matrices: Sequence[T], other: T) -> tuple[T, T]:
        return (other, matrices[self.matrix]) if self.side else (matrices[self.matrix], other)


class Operands(NamedTuple, Generic[T]):
    """The inputs of a `SkinnyGemmGroup`, by role."""

    accumulators: Sequence[T]  # of the AddMatmuls
    others: Sequence[T]  # each GEMM's skinny operand
    sources: Sequence[T]  # the map's inputs, or else the one matrix


class SkinnyGemmGroup(Op):
    """Skinny GEMMs fused into one op, with any `Map` that computes their large matrices.

    It takes `Operands`, and returns the GEMMs' results, accumulating ones first, and then the
    map's. Only `passes/skinny_gemm.py` makes it.
    """

    gemms: tuple[SkinnyGemm, ...]
    map: Map | None

    kind = "matmul"

    @property
    def overwrites(self) -> int:
        return sum(gemm.op.in_place for gemm in self.gemms)

    def operands(self, inputs: Sequence[T]) -> Operands[T]:
        first, last = self.overwrites, self.overwrites + len(self.gemms)
        return Operands(inputs[:first], inputs[first:last], inputs[last:])

    def infer(self, *inputs: Tensor) -> Sequence[Spec]:
        accumulators, others, sources = self.operands(inputs)
        results = self.map.infer(*sources) if self.map else []
        matrices = [Tensor(*spec) for spec in results] or sources
        pairs = list(zip(self.gemms, others, strict=True))[len(accumulators) :]
        gemms = [x.op.output_spec(*x.factors(matrices, other)) for x, other in pairs]
        return [*(acc.spec for acc in accumulators), *gemms, *results]
