"""Routing tokens to experts: the choice of each token's experts, and the sort by expert.

An assignment is a token with one of its experts. There are always `k` for each token, so the
shapes are static however the tokens are spread, and no token is dropped.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

from engine.graph import dtypes
from engine.graph.shapes import Dim, Spec, multiple, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.constants import arange
from engine.ops.elementwise import apply, detach, where
from engine.ops.indexing import take_rows


class TopKMask(Op):
    """A mask that is 1 at the `k` largest scores of each row. Ties go to the first; NaN is last."""

    k: int

    is_recomputable = False  # other rounding could flip a choice that the forward pass has made

    def infer(self, scores: Tensor) -> Sequence[Spec]:
        require(scores.ndim == 2 and self.k <= static(scores.shape[1]), "there are too few scores")
        require(scores.dtype == dtypes.widened(scores.dtype), "expected float32 or wider")
        return [scores.spec]

    def expand(self, scores: Tensor) -> Sequence[Tensor]:
        (rows, width), scores = scores.shape, where(scores == scores, scores, -math.inf)
        own, others = scores.reshape(rows, width, 1), scores.reshape(rows, 1, width)
        is_earlier = arange(width) < arange(width).reshape(width, 1)
        is_ahead = (others > own) | ((others == own) & is_earlier)
        return [(is_ahead.to(scores.dtype).sum(-1) < self.k).to(scores.dtype)]


class SortByExpert(Op):
    """The stable sort of the assignments in a `TopKMask`. `Routing` describes its outputs."""

    k: int

    def infer(self, mask: Tensor) -> Sequence[Spec]:
        each = Spec((multiple(mask.shape[0], self.k),), dtypes.int32)
        return [each, each, each, Spec((static(mask.shape[1]) + 1,), dtypes.int32)]


class _Exchange(Op):
    """The base of two ops that are each other's gradient, so that neither needs a scatter."""

    num_tokens: Dim
    k: int


class Dispatch(_Exchange):
    """Each token's row, once for each of its assignments, in their sorted order."""

    def infer(self, x: Tensor, tokens: Tensor, positions: Tensor) -> Sequence[Spec]:
        return [Spec((tokens.shape[0], x.shape[1]), x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [*Combine(*astuple(self))(grad, *node.inputs[1:]), None, None]

    def expand(self, x: Tensor, tokens: Tensor, positions: Tensor) -> Sequence[Tensor]:
        return [take_rows(x, tokens)]


class Combine(_Exchange):
    """The sum of the rows of each token's assignments."""

    def infer(self, x: Tensor, tokens: Tensor, positions: Tensor) -> Sequence[Spec]:
        return [Spec((self.num_tokens, x.shape[1]), x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [*Dispatch(*astuple(self))(grad, *node.inputs[1:]), None, None]

    def expand(self, x: Tensor, tokens: Tensor, positions: Tensor) -> Sequence[Tensor]:
        return [take_rows(x, positions).reshape(self.num_tokens, self.k, x.shape[1]).sum(1)]


class Routing(NamedTuple):
    """The assignments of tokens to experts, sorted by expert and then by token."""

    k: int
    mask: Tensor  # (tokens, experts): 1 for each assignment
    tokens: Tensor  # the token of each sorted assignment
    cells: Tensor  # its index in the flattened mask
    positions: Tensor  # for each token in turn, where its assignments are in the sorted order
    offsets: Tensor  # where each expert's assignments start, and where the last one's end

    @staticmethod
    def of(scores: Tensor, k: int) -> "Routing":
        """Assign each token to the `k` experts with its highest scores."""
        (mask,) = TopKMask(k)(detach(scores))
        return Routing(k, mask, *SortByExpert(k)(mask))

    def dispatch(self, x: Tensor) -> Tensor:
        return Dispatch(self.mask.shape[0], self.k)(x, self.tokens, self.positions)[0]

    def combine(self, x: Tensor) -> Tensor:
        return Combine(self.mask.shape[0], self.k)(x, self.tokens, self.positions)[0]

    def random_keys(self, keys: Tensor) -> Tensor:
        """Return a key for each assignment, from its token's key and its expert."""
        experts = self.cells - self.tokens * static(self.mask.shape[1])
        return apply(
            "noise", take_rows(keys[:, None], self.tokens).reshape(experts.shape), experts, 0
        )

    def select(self, values: Tensor) -> Tensor:
        """Return a column with each assignment's value, from a matrix of the mask's shape."""
        tokens, experts = values.shape
        return take_rows(values.reshape(multiple(tokens, static(experts)), 1), self.cells)
