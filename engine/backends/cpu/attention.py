"""Launches of the CPU's attention kernels."""

from collections.abc import Iterator
from typing import Any, cast

from engine.backends.cpu import gemm
from engine.backends.cpu.gemm_variants import Variant, width_for
from engine.backends.cpu.native import KernelModule, Launch, NativeKernel, per_row
from engine.backends.protocol import Call, round_up
from engine.graph import dtypes
from engine.graph.shapes import Spec
from engine.graph.tensor import Node
from engine.host.resources import worker_count
from engine.ops.attention import Attention, AttentionBackward, AttentionOp
from engine.ops.packed import PANEL

kernels = KernelModule("attention")

QUERY_BLOCK = PANEL  # rows of scores that exist at once; the diagonal then cuts only one panel


def forward_scratch(node: Node) -> list[Spec]:
    keys = round_up(cast(AttentionOp, node.op).max_seqlen, PANEL) + PANEL
    return [Spec((worker_count(), QUERY_BLOCK * keys), dtypes.float32)]


def backward_scratch(node: Node) -> list[Spec]:
    q, k, *_ = node.inputs
    return [Spec((k.shape[0], q.shape[1]), dtypes.float32)] * 2 + forward_scratch(node) * 2


def forward(op: Attention, call: Call) -> list[Launch]:
    arguments = (*_gemms(op), *call.inputs, *call.outputs, *call.scratch)
    return [_per_head(kernels.forward, op, call, *arguments)]


def backward(op: AttentionBackward, call: Call) -> Iterator[Launch]:
    dq, *grouped = call.outputs
    yield _per_head(kernels.backward, op, call, *_gemms(op), *call.inputs, dq, *call.scratch)
    for i, (by_head, output) in enumerate(zip(call.scratch[:2], grouped, strict=True)):
        yield per_row(kernels.sum_groups, by_head, output, op.head_dim)._replace(overlaps=i > 0)


def _gemms(op: AttentionOp) -> list[int]:
    """Return the addresses of the functions for q k', for weights v, and for weights' q."""
    width = width_for(op.head_dim)
    variants = Variant(b_transposed=True), Variant(width), Variant(width, a_transposed=True)
    return [gemm.function_address(x) for x in variants[: 2 + isinstance(op, AttentionBackward)]]


def _per_head(kernel: NativeKernel, op: AttentionOp, call: Call, *arguments: Any) -> Launch:
    items = call.inputs[3].shape[0] * op.num_heads
    settings = op.scale, op.window, op.lookahead, op.softcap, op.dropped_below, op.site
    return kernel.launch(items, 1, *arguments, *settings)
