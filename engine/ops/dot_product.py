"""PyTorch's `scaled_dot_product_attention`, on tensors of (..., heads, tokens, head size)."""

import math

import numpy as np

from engine.graph import dtypes
from engine.graph.shapes import broadcasts_to, fixed, require
from engine.graph.tensor import Tensor
from engine.ops.attention import attention
from engine.ops.constants import arange, literal
from engine.ops.elementwise import exp, where, wide
from engine.ops.noise import dropout
from engine.ops.public import public
from engine.ops.reduce import subtract_max
from engine.ops.views import broadcast


@public
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute attention. With `enable_gqa`, a group of query heads shares each key-value head."""
    require(min(query.ndim, key.ndim, value.ndim) >= 2 + enable_gqa, "there are too few axes")
    require(query.dtype == key.dtype == value.dtype in dtypes.FLOATS, "expected floats of one type")
    require(query.shape[-1] == key.shape[-1] != 0, "the queries and keys differ in size")
    require(key.shape[-2] == value.shape[-2], "expected a value for each key")
    if is_causal and attn_mask is not None:
        raise ValueError("expected either attn_mask or is_causal")
    (queries, size), (keys, _) = fixed(query.shape[-2:]), fixed(key.shape[-2:])
    scale = size**-0.5 if scale is None else scale
    if enable_gqa:
        heads, kv_heads = fixed((query.shape[-3], key.shape[-3]))
        require(kv_heads > 0 and heads % kv_heads == 0, "the heads do not form whole groups")
        require(value.shape[-3] == kv_heads, "the keys and values differ in their heads")
    kv_shape = (*query.shape[:-3], kv_heads, queries, size) if enable_gqa else query.shape
    is_plain = key.shape == value.shape == kv_shape and 0 not in query.shape
    if is_causal and is_plain and scale > 0 and not dropout_p:
        return _causal(query, key, value, scale)
    if enable_gqa:
        key, value = (_repeat_kv(x, heads // kv_heads) for x in (key, value))
    if is_causal:
        attn_mask = arange(keys) <= arange(queries).reshape(queries, 1)
    weights = _masked_softmax(wide(query) @ wide(key).mT * scale, attn_mask)
    return (dropout(weights, dropout_p) @ wide(value)).to(query.dtype)


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Run causal attention on the tuned kernels, as one sequence with the whole batch's heads."""
    tokens, size = fixed(query.shape[-2:])
    q, k, v = (x.reshape(-1, tokens, size).transpose(0, 1).flatten(1) for x in (query, key, value))
    seq_offsets = literal(np.array([[0, tokens, 0, tokens]], np.int32))
    output = attention(q, k, v, seq_offsets, head_dim=size, max_seqlen=tokens, scale=scale)
    return output.reshape(tokens, -1, size).transpose(0, 1).reshape(query.shape)


def _repeat_kv(x: Tensor, times: int) -> Tensor:
    *batch, heads, tokens, size = fixed(x.shape)
    copies = broadcast(x[..., None, :, :], (*batch, heads, times, tokens, size))
    return copies.flatten(-4, -3)


def _masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Return the softmax of the masked scores, with zeros for a query that may see no key."""
    if mask is not None:
        require(broadcasts_to(mask.shape, scores.shape), "the mask must broadcast to the scores")
        require(mask.dtype not in dtypes.INTEGERS, "a mask is of booleans, or of floats to add")
        scores = where(mask, scores, -math.inf) if mask.dtype == dtypes.boolean else scores + mask
    weights = exp(subtract_max(scores, -1)[0])
    total = weights.sum(-1, keepdim=True)
    return weights / where(total == 0, 1, total)
