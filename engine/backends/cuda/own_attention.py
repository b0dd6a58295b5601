"""Attention by our own kernels: one for decoding, and the plain ones, which serve any case."""

from typing import cast

from engine.backends.cuda.launches import (
    BLAS_TYPES,
    WIDE,
    KernelLaunch,
    Launch,
    aligned_width,
    arguments,
    kernel_file,
    program,
    words,
)
from engine.backends.protocol import Call, Kernel
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node
from engine.ops.attention import Attention, AttentionBackward, AttentionOp

TILE, THREADS = 32, 256
LARGEST_HEAD = 256  # a thread's share of two such tiles stays in registers


def accepts(node: Node) -> bool:
    return (
        cast(AttentionOp, node.op).head_size <= LARGEST_HEAD and node.inputs[0].dtype in BLAS_TYPES
    )


def for_few(op: Attention, call: Call) -> list[Launch]:
    """Nothing, unless there is at most a query for each span."""
    q, k, v, spans = call.inputs
    if q.shape[0] > spans.shape[0] or aligned_width([q, k, v], op.head_size) != WIDE:
        return []
    lanes = 1 << (op.head_size // WIDE - 1).bit_length()
    layout = words([op.heads, op.heads // op.kv_heads, op.head_size, lanes, op.window])
    settings = arguments(float(op.scale), float(op.cap))
    values = (*arguments(*call.inputs, *call.outputs), layout, *settings)
    source = program(kernel_file("decode.cu"), WIDE, q.dtype)
    return [KernelLaunch(source, "attend_few", q.shape[0] * op.heads, THREADS, values)]


def forward(op: AttentionOp, call: Call) -> list[Launch]:
    return [_launch("attend", op, op.heads, *call.inputs, *call.outputs)]


def backward_scratch(node: Node) -> list[Spec]:
    """For each query's mean, which is shaped like its log-sum-exp."""
    return [node.inputs[5].spec]


def backward(op: AttentionBackward, call: Call) -> list[Launch]:
    (q, k, v, spans, _, logsumexp, grad), (dq, dk, dv), (means, *_) = call
    return [
        _launch("query_gradients", op, op.heads, *call.inputs, means, dq),
        _launch("key_gradients", op, op.kv_heads, q, k, v, spans, logsumexp, grad, means, dk, dv),
    ]


def _launch(name: str, op: AttentionOp, heads: int, *operands: Array) -> Launch:
    """A block for each tile that a head of a span could have. Those past its end return at once."""
    q, _, _, spans, *_ = operands
    tiles, chunks = (-(-size // TILE) for size in (op.longest, op.head_size))
    layout = words([op.heads, op.heads // op.kv_heads, op.head_size, tiles, op.window])
    values = (*arguments(*operands), layout, *arguments(float(op.scale), float(op.cap)))
    source = program(kernel_file("attention.cu"), chunks, q.dtype)
    return KernelLaunch(source, name, spans.shape[0] * heads * tiles, THREADS, values)


FORWARD, BACKWARD = Kernel(forward, accepts), Kernel(backward, accepts, backward_scratch)
