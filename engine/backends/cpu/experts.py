"""Launches of the CPU's kernels for routing tokens to experts, and for grouped matmuls."""

from engine.backends.cpu import gemm
from engine.backends.cpu.gemm_variants import MAX_DEPTH, Variant, width_for
from engine.backends.cpu.native import KernelModule, Launch, chunked
from engine.backends.protocol import Call
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node
from engine.host.resources import worker_count
from engine.ops.grouped_matmul import GroupedMatmul, GroupedNf4Matmul, GroupedWeightGrad
from engine.ops.packed import PANEL, panels
from engine.ops.routing import SortByExpert, TopKMask

routing, grouped = KernelModule("routing"), KernelModule("grouped_matmul")


def top_k_mask(op: TopKMask, call: Call) -> list[Launch]:
    (scores,), (mask,) = call.inputs, call.outputs
    tokens, experts = scores.shape
    return [chunked(routing.top_k_mask, tokens, experts * experts, scores, mask, op.k)]


def sort_by_expert(op: SortByExpert, call: Call) -> list[Launch]:
    return [routing.sort_by_expert.launch(1, 1, *call.inputs, *call.outputs)]


def _split(offsets: Array, columns: int, depth: int, rows: int) -> tuple[int, int]:
    """Return the work items, which are each a panel of one group's output, and a task's share."""
    groups = offsets.shape[0] - 1
    size = max(rows // groups, 1) * min(columns, PANEL) * depth
    return groups * panels(columns), max(gemm.MIN_TASK_SIZE // size, 1)


def matmul(op: GroupedMatmul, call: Call) -> list[Launch]:
    """Multiply by a dense weight or a packed one, of which the GEMM reads a panel at a time."""
    (_, x, offsets, weight), (output,) = call.inputs, call.outputs
    stride, size = weight.strides[0], weight.dtype.itemsize
    if len(weight.shape) == 2:
        many = few = Variant(width_for(output.shape[1]), b_transposed=not op.backward)
        steps, strides = (op.rows * stride, PANEL * (1 if op.backward else stride)), (stride, PANEL)
    else:
        many = Variant(b_transposed=op.backward, b_dtype=weight.dtype)
        few = many._replace(reads_in_place=not op.backward)
        many = few if weight.dtype == dtypes.float32 else many
        steps = op.rows // PANEL * stride, PANEL * PANEL if op.backward else stride
        strides = PANEL, stride
    layout = (weight.address, *(size * step for step in steps), *strides)
    functions = map(gemm.function_address, (many, few))
    items = _split(offsets, output.shape[1], *x.shape[::-1])
    return [grouped.matmul.launch(*items, x, offsets, output, *functions, *layout)]


def tiles_scratch(node: Node) -> list[Spec]:
    """Return room for each worker to dequantize a part of a matrix."""
    return [Spec((worker_count(), MAX_DEPTH * PANEL), dtypes.float32)]


def quantized_matmul(op: GroupedMatmul, call: Call) -> list[Launch]:
    (_, x, offsets, *stored), (output,), (tiles,) = call
    kernel = grouped.nf4_matmul if isinstance(op, GroupedNf4Matmul) else grouped.mxfp4_matmul
    function = gemm.function_address(
        Variant(b_transposed=not op.backward, reads_in_place=op.backward)
    )
    items = _split(offsets, output.shape[1], *x.shape[::-1])
    return [kernel.launch(*items, x, offsets, output, tiles, function, op.backward, *stored)]


def weight_grad(op: GroupedWeightGrad, call: Call) -> list[Launch]:
    (a, b, offsets), (output,) = call.inputs, call.outputs
    function = gemm.function_address(Variant(width_for(b.shape[1]), a_transposed=True))
    items = _split(offsets, b.shape[1], *a.shape[::-1])
    return [grouped.weight_grad.launch(*items, a, b, offsets, output, function)]
