"""Grouped-query attention, causal or bidirectional, over packed sequences of varying length.

Queries, keys and values are matrices of (rows, heads * head size). `seq_offsets`, which does the
job of FlashAttention's `cu_seqlens`, has a row for each sequence: its first query, number of
queries, first key and number of keys. The last query lines up with the last key, so one op serves
training, prefill and decoding. The sequences must cover every query, and in training every key,
exactly once. A sequence may be empty. Under dropout, a fifth column has each one's random key.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import ClassVar

from engine.graph import dtypes
from engine.graph.shapes import Sizes, Spec, concrete, fixed, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.activations import soft_cap, soft_cap_grad, softplus
from engine.ops.constants import arange
from engine.ops.elementwise import NOISE_RANGE, apply, exp, where, wide
from engine.ops.indexing import take_rows
from engine.ops.reduce import logsumexp
from engine.ops.views import concatenate, permute, split


class AttentionOp(Op):
    """The settings and helpers that attention's forward and backward ops share."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_seqlen: int  # no sequence has more keys; kernels size their scratch by it
    scale: float  # of the scores
    window: int  # how many keys a query sees up to its own; at most `max_seqlen`
    softcap: float  # on the scores, if not 0; see `soft_cap`
    lookahead: int = 0  # how many keys it sees after its own
    dropout: float = 0.0  # of the attention weights
    site: int = 0  # which selects dropout's mask, as in `noise.Dropout`

    num_matmuls: ClassVar[int]  # for each head

    @property
    def dropped_below(self) -> int:
        """The noise below which a weight is dropped."""
        return round(self.dropout * NOISE_RANGE)

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        """Count the FLOPs as if every sequence had `max_seqlen` keys."""
        length = self.max_seqlen
        reaches = self.window, self.lookahead
        twice_mean_keys = sum(length - (length - reach) ** 2 // length for reach in reaches)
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
        first, own, end = _key_rows(seq_offsets, scores.shape[-2])
        key = arange(scores.shape[-1])
        is_near = (own - self.window < key) & (key <= own + self.lookahead)
        return where((first <= key) & (key < end) & is_near, scores, -math.inf)

    def apply_dropout(self, weights: Tensor, seq_offsets: Tensor) -> Tensor:
        """Drop weights by a hash of their sequence's key, the site, the head and both positions."""
        if not self.dropout:
            return weights
        *heads, rows, keys = weights.shape
        first, own, _ = (x.to(dtypes.int32) for x in _key_rows(seq_offsets, rows))
        random = for_each_query(fields(seq_offsets)[4], seq_offsets, rows).to(dtypes.int32)
        seed = apply("noise", random, self.site, arange(self.num_heads).reshape(*heads, 1, 1))
        noise = apply("noise", seed, own - first, arange(keys) - first)
        return where(noise < self.dropped_below, 0, weights / (1 - self.dropout))


def _key_rows(seq_offsets: Tensor, rows: int | str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows of the keys where each query's sequence starts, where it is, and the end."""
    first_query, queries, first_key, keys, *_ = fields(seq_offsets)
    values = first_key, first_key + keys - first_query - queries, first_key + keys
    first, diagonal, end = (for_each_query(x, seq_offsets, rows) for x in values)
    return first, diagonal + arange(rows).reshape(rows, 1), end


def fields(seq_offsets: Tensor) -> tuple[Tensor, ...]:
    return split(seq_offsets.to(dtypes.float32), [1] * static(seq_offsets.shape[1]))


def with_random_keys(seq_offsets: Tensor, dropout_keys: Tensor) -> Tensor:
    """Return the offsets with the column that dropout needs, from the key of each first token."""
    first, count, *_ = fields(seq_offsets)
    index = where(count > 0, first, 0).to(dtypes.int32).reshape(seq_offsets.shape[0])
    short = apply("noise", dropout_keys[:, None], 0, 0).to(dtypes.float32)  # of 24 bits, so exact
    return concatenate([seq_offsets, take_rows(short, index).to(dtypes.int32)], -1)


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
        row = (5 if self.dropout else 4,)
        require((seq_offsets.shape[1:], seq_offsets.dtype) == (row, dtypes.int32), "wrong offsets")
        return [q.spec, Spec((q.shape[0], self.num_heads), dtypes.widened(q.dtype))]

    def gradient(self, node: Node, grad: Tensor, _: None) -> Gradients:
        backward = AttentionBackward(*astuple(self))
        return [*backward(*node.inputs, *node.outputs, grad), None]

    def expand(self, q: Tensor, k: Tensor, v: Tensor, seq_offsets: Tensor) -> Sequence[Tensor]:
        scores = self.apply_mask(self.scores(q, k), seq_offsets)
        lse = logsumexp(scores, -1, keepdim=True)
        output = self.apply_dropout(exp(scores - lse), seq_offsets) @ self.split_heads(v)
        return [self.merge_heads(output).to(q.dtype), self.merge_heads(lse)]


class AttentionWithSinks(AttentionOp):
    """Attention in which each head's softmax has one more logit, its sink, which has no value.

    That only scales the output and raises the log-sum-exp. The backward op then serves as it is.
    """

    num_matmuls = 2
    kind = "attention"

    def infer(self, *inputs: Tensor) -> Sequence[Spec]:
        require(inputs[-1].shape == (self.num_heads,), "expected a sink for each head")
        return Attention(*astuple(self)).infer(*inputs[:-1])

    def gradient(self, node: Node, grad: Tensor, _: None) -> Gradients:
        (*inputs, sinks), (output, lse) = node.inputs, node.outputs
        mean = self._by_head(wide(grad) * output).sum(-1)
        dsinks = -(exp(sinks - lse) * mean).sum(0).to(sinks.dtype)
        return [*AttentionBackward(*astuple(self))(*inputs, output, lse, grad), None, dsinks]

    def expand(self, *inputs: Tensor) -> Sequence[Tensor]:
        output, lse = Attention(*astuple(self))(*inputs[:-1])
        growth = softplus(inputs[-1] - lse)
        scaled = self._by_head(output) * exp(-growth).reshape(*lse.shape, 1)
        return [scaled.to(output.dtype).reshape(output.shape), lse + growth]

    def _by_head(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.num_heads, self.head_dim)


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
        dweights = self.apply_dropout(grad @ self.split_heads(v).mT, seq_offsets)
        dscores = soft_cap_grad(weights * (dweights - mean) * self.scale, scores, self.softcap)
        dq = dscores @ self.split_heads(k)
        dk = (dscores.mT @ self.split_heads(q)).sum(1, keepdim=True)
        dv = (self.apply_dropout(weights, seq_offsets).mT @ grad).sum(1, keepdim=True)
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
    is_causal: bool = True,
    dropout: float = 0.0,
    site: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    num_heads, num_kv_heads = (static(x.shape[1]) // head_dim for x in (q, k))
    scale, window = scale or head_dim**-0.5, min(window or max_seqlen, max_seqlen)
    settings = scale, window, softcap, 0 if is_causal else window - 1, dropout, site
    op, extra = (Attention, []) if sinks is None else (AttentionWithSinks, [sinks])
    return op(num_heads, num_kv_heads, head_dim, max_seqlen, *settings)(
        q, k, v, seq_offsets, *extra
    )[0]
