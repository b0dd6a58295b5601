"""Causal attention with grouped heads over packed sequences.

Queries, keys and values are matrices of (rows, heads * head size). `spans` has a row for each
sequence: its first query, number of queries, first key and number of keys. The last query lines
up with the last key, so the one op serves training, prompts and decoding. The spans must cover
every query, and in training every key, exactly once. A span may be empty.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import ClassVar

from engine.graph import dtypes
from engine.graph.shapes import Sizes, Spec, concrete, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.activations import soft_cap, through_cap
from engine.ops.constants import arange
from engine.ops.elementwise import exp, where, wide
from engine.ops.reduce import logsumexp
from engine.ops.views import permute, split


@dataclass(frozen=True)
class AttentionOp(Op):
    heads: int
    kv_heads: int
    head_size: int
    longest: int  # no span has more keys; kernels size their scratch by it
    scale: float  # of the scores
    window: int  # the keys that a query sees, its own among them; at most `longest`
    cap: float  # on the scores, if not 0; see `soft_cap`

    products: ClassVar[int]  # of matrices, for each head

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        """If every span is of the longest."""
        twice_seen = self.longest - (self.longest - self.window) ** 2 // self.longest
        return self.products * math.prod(concrete(inputs[0].shape, sizes)) * twice_seen

    def by_head(self, x: Tensor, size: int | None = None) -> Tensor:
        """(rows, heads * size) as (kv heads, heads in a group, rows, size), in the wide type."""
        size = size or self.head_size
        group = static(x.shape[1]) // (size * self.kv_heads)
        x = wide(x).reshape(x.shape[0], self.kv_heads, group, size)
        return permute(x, 1, 2, 0, 3)

    def by_row(self, x: Tensor) -> Tensor:
        kv_heads, group, rows, size = x.shape
        return permute(x, 2, 0, 1, 3).reshape(rows, static(kv_heads) * static(group) * static(size))

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        """Every query against every key."""
        return soft_cap(self.by_head(q) @ self.by_head(k).mT * self.scale, self.cap)

    def masked(self, scores: Tensor, spans: Tensor) -> Tensor:
        """With minus infinity for the keys that a query may not see."""
        first_query, queries, first_key, keys = fields(spans)
        rows, key = scores.shape[-2], arange(scores.shape[-1])
        first = for_each_query(first_key, spans, rows)
        last = for_each_query(first_key + keys - first_query - queries, spans, rows)
        last = last + arange(rows).reshape(rows, 1)
        return where((first <= key) & (last - self.window < key) & (key <= last), scores, -math.inf)


def fields(spans: Tensor) -> tuple[Tensor, ...]:
    return split(spans.to(dtypes.float32), [1] * 4)


def for_each_query(values: Tensor, spans: Tensor, rows: int | str) -> Tensor:
    """From a column with a value for each span, to one with each query's."""
    (first, count, *_), query = fields(spans), arange(rows)
    return where((first <= query) & (query < first + count), values, 0).sum(0).reshape(rows, 1)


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
        backward = AttentionBackward(*astuple(self))
        return [*backward(*node.inputs, *node.outputs, grad), None]

    def expand(self, q: Tensor, k: Tensor, v: Tensor, spans: Tensor) -> Sequence[Tensor]:
        scores = self.masked(self.scores(q, k), spans)
        totals = logsumexp(scores, -1, keepdim=True)
        output = exp(scores - totals) @ self.by_head(v)
        return [self.by_row(output).to(q.dtype), self.by_row(totals)]


@dataclass(frozen=True)
class AttentionBackward(AttentionOp):
    products = 5

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Sequence[Spec]:
        return [q.spec, k.spec, v.spec]

    def expand(self, *inputs: Tensor) -> Sequence[Tensor]:
        q, k, v, spans, output, totals, grad = inputs
        scores = self.scores(q, k)
        weights = exp(self.masked(scores, spans) - self.by_head(totals, size=1))
        grad = self.by_head(grad)
        mean = (grad * self.by_head(output)).sum(-1, keepdim=True)
        dscores = weights * (grad @ self.by_head(v).mT - mean) * self.scale
        dscores = through_cap(dscores, scores, self.cap)
        dq = dscores @ self.by_head(k)
        dk = (dscores.mT @ self.by_head(q)).sum(1, keepdim=True)
        dv = (weights.mT @ grad).sum(1, keepdim=True)
        return [self.by_row(x).to(q.dtype) for x in (dq, dk, dv)]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    *,
    head_size: int,
    longest: int,
    scale: float | None = None,
    window: int | None = None,
    cap: float = 0.0,
) -> Tensor:
    heads, kv_heads = (static(x.shape[1]) // head_size for x in (q, k))
    scale, window = scale or head_size**-0.5, min(window or longest, longest)
    return Attention(heads, kv_heads, head_size, longest, scale, window, cap)(q, k, v, spans)[0]
