"""Causal grouped-query attention over packed sequences of varying length.

Queries, keys and values are matrices of (rows, heads * head size). `seq_offsets`, which does the
job of FlashAttention's `cu_seqlens`, has a row for each sequence: its first query, number of
queries, first key and number of keys. The last query lines up with the last key, so one op serves
training, prefill and decoding. The sequences must cover every query, and in training every key,
exactly once. A sequence may be empty.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import ClassVar

from engine.graph import dtypes
from engine.graph.shapes import Sizes, Spec, concrete, fixed, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.activations import soft_cap, soft_cap_grad
from engine.ops.constants import arange
from engine.ops.elementwise import exp, where, wide
from engine.ops.reduce import logsumexp
from engine.ops.views import permute, split


class AttentionOp(Op):
    """The settings and helpers that attention's forward and backward ops share."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_seqlen: int  # no sequence has more keys; kernels size their scratch by it
    scale: float  # of the scores
    window: int  # how many keys a query sees, including its own; at most `max_seqlen`
    softcap: float  # on the scores, if not 0; see `soft_cap`

    num_matmuls: ClassVar[int]  # for each head

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        """Count the FLOPs as if every sequence had `max_seqlen` keys."""
        length = self.max_seqlen
        twice_mean_keys = length - (length - self.window) ** 2 // length
        return self.num_matmuls * math.prod(concrete(inputs[0].shape, sizes)) * twice_mean_keys

    def split_heads(self, x: Tensor, size: int | None = None) -> Tensor:
        """Reshape (rows, heads * size) to (kv heads, group size, rows, size), and upcast."""
        size = size or self.head_dim
        group = static(x.shape[1]) // (size * self.num_kv_heads)
        x = wide(x).reshape(x.shape[0], self.num_kv_heads, group, size)
        return permute(x, 1, 2, 0, 3)

    def merge_heads(self, x: Tensor) -> Tensor:
        num_kv_heads, group, rows, size = x.shape
        return permute(x, 2, 0, 1, 3).reshape(rows, math.prod(fixed((num_kv_heads, group, size))))

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        """Return the scaled and soft-capped scores of every query against every key."""
        return soft_cap(self.split_heads(q) @ self.split_heads(k).mT * self.scale, self.softcap)

    def apply_mask(self, scores: Tensor, seq_offsets: Tensor) -> Tensor:
        """Set the scores to minus infinity for the keys that a query may not see."""
        first_query, queries, first_key, keys = fields(seq_offsets)
        rows, key = scores.shape[-2], arange(scores.shape[-1])
        first = for_each_query(first_key, seq_offsets, rows)
        last = for_each_query(first_key + keys - first_query - queries, seq_offsets, rows)
        last = last + arange(rows).reshape(rows, 1)
        return where((first <= key) & (last - self.window < key) & (key <= last), scores, -math.inf)


def fields(seq_offsets: Tensor) -> tuple[Tensor, ...]:
    return split(seq_offsets.to(dtypes.float32), [1] * 4)


def for_each_query(values: Tensor, seq_offsets: Tensor, rows: int | str) -> Tensor:
    """Expand a column with a value for each sequence to one with a value for each query."""
    (first, count, *_), query = fields(seq_offsets), arange(rows)
    return where((first <= query) & (query < first + count), values, 0).sum(0).reshape(rows, 1)


class Attention(AttentionOp):
    """The forward op. It also returns each query's log-sum-exp, which the backward op reads."""

    num_matmuls = 2

    def infer(self, q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor) -> Sequence[Spec]:
        require(self.num_heads % self.num_kv_heads == 0, "the heads do not form whole groups")
        require(q.shape[1:] == (self.num_heads * self.head_dim,), "wrong width of queries")
        require(k.shape[1:] == (self.num_kv_heads * self.head_dim,), "wrong width of keys")
        require(k.spec == v.spec and k.dtype == q.dtype, "keys and values differ")
        require((seq_offsets.shape[1:], seq_offsets.dtype) == ((4,), dtypes.int32), "wrong offsets")
        return [q.spec, Spec((q.shape[0], self.num_heads), dtypes.widened(q.dtype))]

    def gradient(self, node: Node, grad: Tensor, _: None) -> Gradients:
        backward = AttentionBackward(*astuple(self))
        return [*backward(*node.inputs, *node.outputs, grad), None]

    def expand(self, q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor) -> Sequence[Tensor]:
        scores = self.apply_mask(self.scores(q, k), seq_offsets)
        lse = logsumexp(scores, -1, keepdim=True)
        output = exp(scores - lse) @ self.split_heads(v)
        return [self.merge_heads(output).to(q.dtype), self.merge_heads(lse)]


class AttentionBackward(AttentionOp):
    """The gradients of attention's queries, keys and values. It recomputes the scores."""

    num_matmuls = 5

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Sequence[Spec]:
        return [q.spec, k.spec, v.spec]

    def expand(self, *inputs: Tensor) -> Sequence[Tensor]:
        q, k, v, seq_offsets, output, lse, grad = inputs
        scores = self.scores(q, k)
        weights = exp(self.apply_mask(scores, seq_offsets) - self.split_heads(lse, size=1))
        grad = self.split_heads(grad)
        mean = (grad * self.split_heads(output)).sum(-1, keepdim=True)
        dscores = weights * (grad @ self.split_heads(v).mT - mean) * self.scale
        dscores = soft_cap_grad(dscores, scores, self.softcap)
        dq = dscores @ self.split_heads(k)
        dk = (dscores.mT @ self.split_heads(q)).sum(1, keepdim=True)
        dv = (weights.mT @ grad).sum(1, keepdim=True)
        return [self.merge_heads(x).to(q.dtype) for x in (dq, dk, dv)]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offsets: Tensor,
    *,
    head_dim: int,
    max_seqlen: int,
    scale: float | None = None,
    window: int | None = None,
    softcap: float = 0.0,
) -> Tensor:
    num_heads, num_kv_heads = (static(x.shape[1]) // head_dim for x in (q, k))
    scale, window = scale or head_dim**-0.5, min(window or max_seqlen, max_seqlen)
    op = Attention(num_heads, num_kv_heads, head_dim, max_seqlen, scale, window, softcap)
    return op(q, k, v, seq_offsets)[0]
