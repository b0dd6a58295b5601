"""Causal attention with grouped heads over packed sequences.

Queries, keys and values are matrices of (rows, heads * head size). `spans` has a row for each
sequence: its first query, number of queries, first key and number of keys. The last query lines
up with the last key, so the one op serves training, prompts and decoding. The spans must cover
every query, and in training every key, exactly once. A span may be empty.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from engine.graph import dtypes
from engine.graph.shapes import Sizes, Spec, concrete, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.constants import arange
from engine.ops.elementwise import exp, where
from engine.ops.reduce import row_logsumexp
from engine.ops.views import permute, split


@dataclass(frozen=True)
class AttentionOp(Op):
    heads: int
    kv_heads: int
    head_size: int
    longest: int  # no span has more keys; kernels size their scratch by it

    products: ClassVar[int]  # of matrices, for each head

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.head_size)

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        """If every span is of the longest, a query sees half as many keys on average."""
        return self.products * math.prod(concrete(inputs[0].shape, sizes)) * self.longest

    def by_head(self, x: Tensor, size: int | None = None) -> Tensor:
        """(rows, heads * size) as (kv heads, heads in a group, rows, size), in the wide type."""
        size = size or self.head_size
        group = static(x.shape[1]) // (size * self.kv_heads)
        x = x.to(dtypes.widened(x.dtype)).reshape(x.shape[0], self.kv_heads, group, size)
        return permute(x, 1, 2, 0, 3)

    def by_row(self, x: Tensor) -> Tensor:
        kv_heads, group, rows, size = x.shape
        return permute(x, 2, 0, 1, 3).reshape(rows, static(kv_heads) * static(group) * static(size))

    def scores(self, q: Tensor, k: Tensor, spans: Tensor) -> Tensor:
        """Every query against every key, with minus infinity for the keys it may not see."""
        first_query, queries, first_key, keys = split(spans.to(dtypes.float32), [1] * 4)
        query, key = arange(q.shape[0]), arange(k.shape[0])
        inside = (first_query <= query) & (query < first_query + queries)  # (spans, queries)
        first = where(inside, first_key, 0).sum(0)
        last = where(inside, first_key + keys - first_query - queries, 0).sum(0) + query
        visible = (first.reshape(q.shape[0], 1) <= key) & (key <= last.reshape(q.shape[0], 1))
        return where(visible, self.by_head(q) @ self.by_head(k).mT * self.scale, -math.inf)


@dataclass(frozen=True)
class Attention(AttentionOp):
    """Also gives the log-sum-exp of each query's scores, from which the gradient rebuilds them."""

    products = 2

    def infer(self, q: Tensor, k: Tensor, v: Tensor, spans: Tensor) -> Sequence[Spec]:
        require(self.heads % self.kv_heads == 0, "the heads do not form whole groups")
        require(q.shape[1:] == (self.heads * self.head_size,), "wrong width of queries")
        require(k.shape[1:] == (self.kv_heads * self.head_size,), "wrong width of keys")
        require(k.spec == v.spec and k.dtype == q.dtype, "keys and values differ")
        require(spans.shape[1:] == (4,) and spans.dtype == dtypes.int32, "wrong spans")
        return [q.spec, Spec((q.shape[0], self.heads), dtypes.widened(q.dtype))]

    def gradient(self, node: Node, grad: Tensor, _: None) -> Gradients:
        backward = AttentionBackward(self.heads, self.kv_heads, self.head_size, self.longest)
        return [*backward(*node.inputs, *node.outputs, grad), None]

    def expand(self, q: Tensor, k: Tensor, v: Tensor, spans: Tensor) -> Sequence[Tensor]:
        scores = self.scores(q, k, spans)
        logsumexp = row_logsumexp(scores)
        output = exp(scores - logsumexp) @ self.by_head(v)
        return [self.by_row(output).to(q.dtype), self.by_row(logsumexp)]


@dataclass(frozen=True)
class AttentionBackward(AttentionOp):
    products = 5

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Sequence[Spec]:
        return [q.spec, k.spec, v.spec]

    def expand(self, *inputs: Tensor) -> Sequence[Tensor]:
        q, k, v, spans, output, logsumexp, grad = inputs
        weights = exp(self.scores(q, k, spans) - self.by_head(logsumexp, size=1))
        grad = self.by_head(grad)
        mean = (grad * self.by_head(output)).sum(-1, keepdim=True)
        dscores = weights * (grad @ self.by_head(v).mT - mean) * self.scale
        dq = dscores @ self.by_head(k)
        dk = (dscores.mT @ self.by_head(q)).sum(1, keepdim=True)
        dv = (weights.mT @ grad).sum(1, keepdim=True)
        return [self.by_row(x).to(q.dtype) for x in (dq, dk, dv)]


def attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, *, head_size: int, longest: int
) -> Tensor:
    heads, kv_heads = (static(x.shape[1]) // head_size for x in (q, k))
    return Attention(heads, kv_heads, head_size, longest)(q, k, v, spans)[0]
