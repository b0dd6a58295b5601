"""Matmul with a frozen weight that is stored in a format of its own."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from engine.graph.dtypes import FLOATS
from engine.graph.shapes import Sizes, Spec, concrete, require
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.views import zeros_like

MAX_LORA_RANK = 256  # that `FrozenLinearWithLora` takes

T = TypeVar("T")


class FrozenLinear(Op):
    """The base of the ops acc + x @ W', or with `backward` acc + x @ W.

    W is several matrices, stacked. The inputs after `x` are the tensors that store each in turn.
    """

    rows: tuple[int, ...]  # of each matrix
    columns: int
    backward: bool = False

    in_place = True
    kind = "matmul"

    @property
    def in_features(self) -> int:
        return sum(self.rows) if self.backward else self.columns

    @property
    def out_features(self) -> int:
        return self.columns if self.backward else sum(self.rows)

    def specs(self, rows: int, matrix: Sequence[Tensor]) -> Sequence[Spec]:
        """Return the specs that the tensors of a matrix with this many rows must have."""
        raise NotImplementedError

    def matrices(self, stored: Sequence[T]) -> list[Sequence[T]]:
        """Group the inputs after `x` by the matrix that they store."""
        count = len(stored) // len(self.rows)
        return [stored[start : start + count] for start in range(0, len(stored), count)]

    def infer(self, acc: Tensor, x: Tensor, *stored: Tensor) -> Sequence[Spec]:
        require(x.shape[1:] == (self.in_features,), "the inner dimensions differ")
        require(x.dtype in FLOATS, "expected floats")
        expected = chain(*map(self.specs, self.rows, self.matrices(stored)))
        require([x.spec for x in stored] == [*expected], "the weight is not in this format")
        fits = acc.spec == ((x.shape[0], self.out_features), x.dtype)
        require(fits, "the accumulator does not fit")
        return [acc.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        _, x, *stored = node.inputs
        (dx,) = replace(self, backward=not self.backward)(zeros_like(x), grad, *stored)
        return [grad, dx, *[None] * len(stored)]

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        return 2 * concrete(outputs[0].shape, sizes)[0] * sum(self.rows) * self.columns


class FrozenLinearWithLora(Op):
    """A frozen linear op whose accumulator is replaced by LoRA's matmuls, or else by zeros.

    Its inputs are x, a low-rank activation and a factor for each matrix in `adapted`, and the
    weight. The factors are B in the forward pass; the backward pass has at most one, which is A.
    Only `passes/frozen_lora.py` makes this op, once the gradients are settled.
    """

    base: FrozenLinear
    adapted: tuple[int, ...]

    kind = "matmul"

    def infer(self, x: Tensor, *others: Tensor) -> Sequence[Spec]:
        return [Spec((x.shape[0], self.base.out_features), x.dtype)]

    def operands(self, inputs: Sequence[T]) -> tuple[T, dict[int, tuple[T, T]], Sequence[T]]:
        """Return x, the two operands of each adapter by its matrix, and the weight's tensors."""
        x, *others = inputs
        pairs = {part: (others[2 * i], others[2 * i + 1]) for i, part in enumerate(self.adapted)}
        return x, pairs, others[2 * len(pairs) :]

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        factors = (concrete(factor.shape, {}) for _, factor in self.operands(inputs)[1].values())
        per_token = 2 * sum(rows * columns for rows, columns in factors)
        tokens = concrete(outputs[0].shape, sizes)[0]
        return self.base.flops(inputs, outputs, sizes) + tokens * per_token
