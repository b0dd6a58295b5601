"""Launches of our own attention kernels: one for decoding, and plain ones for every case."""

from typing import cast

from engine.backends.cuda import launches
from engine.backends.cuda.launches import WARP, WIDE, Argument, KernelLaunch, Launch
from engine.backends.protocol import Call, Kernel
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node
from engine.ops.attention import Attention, AttentionBackward, AttentionOp

TILE, THREADS = 32, 256
MAX_HEAD_DIM = 512  # a thread's share of two such tiles stays in registers
MAX_DECODE_HEAD_DIM = WARP * WIDE  # a warp holds a whole head


def accepts(node: Node) -> bool:
    return cast(AttentionOp, node.op).head_dim <= MAX_HEAD_DIM and launches.is_float(node)


def decode(op: Attention, call: Call) -> list[Launch]:
    """Return the decode kernel's launch, or none if there are more queries than sequences."""
    q, k, v, offsets = call.inputs
    is_decoding = q.shape[0] <= offsets.shape[0] and op.head_dim <= MAX_DECODE_HEAD_DIM
    is_decoding &= not (op.lookahead or op.dropout)
    if not is_decoding or launches.aligned_width([q, k, v], op.head_dim) != WIDE:
        return []
    lanes = 1 << (op.head_dim // WIDE - 1).bit_length()
    values = (*call.inputs, *call.outputs, *_settings(op, lanes))
    source, blocks = launches.kernel_source("decode.cu", WIDE, q.dtype), q.shape[0] * op.num_heads
    return [KernelLaunch.of(source, "attention_decode", blocks, THREADS, *values)]


def forward(op: AttentionOp, call: Call) -> list[Launch]:
    return [_launch("attention_forward", op, op.num_heads, *call.inputs, *call.outputs)]


def backward_scratch(node: Node) -> list[Spec]:
    """Return scratch for each query's dot(o, do), which is shaped like the log-sum-exp."""
    return [node.inputs[5].spec]


def backward(op: AttentionBackward, call: Call) -> list[Launch]:
    (q, k, v, offsets, _, lse, grad), (dq, dk, dv), (delta, *_) = call
    return [
        _launch("attention_dq", op, op.num_heads, *call.inputs, delta, dq),
        _launch("attention_dkdv", op, op.num_kv_heads, q, k, v, offsets, lse, grad, delta, dk, dv),
    ]


def _launch(name: str, op: AttentionOp, heads: int, *operands: Array) -> Launch:
    """Return a launch with a block per possible tile of each head; surplus blocks exit at once."""
    q, _, _, offsets, *_ = operands
    tiles, chunks = (-(-size // TILE) for size in (op.max_seqlen, op.head_dim))
    source = launches.kernel_source("attention.cu", chunks, q.dtype)
    blocks = offsets.shape[0] * heads * tiles
    return KernelLaunch.of(source, name, blocks, THREADS, *operands, *_settings(op, tiles))


def _settings(op: AttentionOp, split: int) -> list[Argument]:
    """Return a kernel's last arguments. `split` is its Layout's count of tiles or of lanes."""
    layout = [op.num_heads, op.num_heads // op.num_kv_heads, op.head_dim, split, op.window]
    layout += [op.lookahead, op.dropped_below, op.site]
    return [layout, float(op.scale), float(op.softcap)]


FORWARD, BACKWARD = Kernel(forward, accepts), Kernel(backward, accepts, backward_scratch)
