"""Which kernel runs each op on a CPU, and how its work is cut into tasks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any, cast

from engine.backends import geometry, reference
from engine.backends.cpu import blas, maps
from engine.backends.cpu.kernels import attention, matmul, rows
from engine.backends.cpu.native import Launch, Matrix, NativeKernel
from engine.backends.cpu.pool import Schedule, worker_count
from engine.backends.geometry import Product
from engine.backends.protocol import Call, Kernel, round_up
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node, Op
from engine.ops.attention import Attention, AttentionBackward, AttentionOp
from engine.ops.elementwise import Map
from engine.ops.head import LabelLogProbs
from engine.ops.indexing import Gather, Scatter
from engine.ops.matmul import AddMatmul, Matmul
from engine.ops.norm import RmsNorm, RmsNormBackward
from engine.ops.reduce import Reduce
from engine.ops.rope import Rope

HEAD_ROWS = 256  # rows whose logits exist at once
FEW_ROWS = 4
SMALL_PRODUCT = 1 << 18  # multiplications that are not worth sharing out


def _over(kernel: NativeKernel, items: int, item_size: int, *arguments: Any) -> list[Launch]:
    """A launch whose tasks each touch about as many elements as a map's."""
    return [kernel.launch(items, max(1, maps.CHUNK // max(item_size, 1)), *arguments)]


def _per_row(kernel: NativeKernel, *arguments: Any) -> list[Launch]:
    """A launch with an item for each row of its first argument."""
    height, width = arguments[0].shape
    return _over(kernel, height, width, *arguments)


def _stored(matrix: Array) -> tuple[Matrix, int]:
    transposed, stride = geometry.blas_layout(matrix)
    shape = matrix.shape[::-1] if transposed else matrix.shape
    form = matmul.TRANSPOSED if transposed else matmul.AS_STORED
    return Matrix(matrix.address, stride, *shape), form


@cache
def _tile(height: int, width: int, tiles: int) -> tuple[int, int]:
    """The squarest of `tiles` equal tiles: each repacks a strip of both factors."""
    grids = [(down, tiles // down) for down in range(1, tiles + 1) if tiles % down == 0]
    down, across = min(grids, key=lambda grid: height / grid[0] + width / grid[1])
    return round_up(math.ceil(height / down), 4), round_up(math.ceil(width / across), 8)


def _multiply(product: Product) -> list[Launch]:
    (a, a_form), (b, b_form), (c, _) = map(_stored, product[:3])
    inner = product.a.shape[1]
    if c.rows <= FEW_ROWS and (a_form, b_form) == (matmul.AS_STORED, matmul.TRANSPOSED):
        return _over(matmul.few_rows_matmul, c.columns, inner, a, b, c, product.accumulate)
    small = c.rows * c.columns * inner < SMALL_PRODUCT
    height, width = _tile(c.rows, c.columns, 1 if small else worker_count())
    tiles = math.ceil(c.rows / height) * math.ceil(c.columns / width)
    arguments = (blas.sgemm_address(), a, a_form, b, b_form, c, product.accumulate, height, width)
    return [matmul.tiled_matmul.launch(tiles, 1, *arguments)]


def _matmul(op: Matmul | AddMatmul, call: Call) -> Iterator[Launch]:
    for product in geometry.products(op, call):
        yield from _multiply(product)


def _reduce(op: Reduce, call: Call) -> list[Launch]:
    (x,), (output,) = call.inputs, call.outputs
    _, length, inner = geometry.around_axis(x, op.axis)
    arguments = (x.address, output.address, length, inner, op.kind == "max")
    return _over(rows.reduce, output.size, length, *arguments)


def _gather(op: Gather, call: Call) -> list[Launch]:
    (output,) = call.outputs
    return _over(rows.gather, output.shape[0], output.shape[1], *call.inputs, output)


def _scatter(op: Scatter, call: Call) -> list[Launch]:
    width = call.outputs[0].shape[1]
    return [rows.scatter.launch(width, 256, *call.inputs, op.add)]


def _rms_norm(op: RmsNorm, call: Call) -> list[Launch]:
    return _per_row(rows.rms_norm, *call.operands(inputs=3, outputs=2), op.eps)


def _rms_norm_backward(op: RmsNormBackward, call: Call) -> list[Launch]:
    return _per_row(rows.rms_norm_backward, *call.operands(inputs=4, outputs=1), op.eps)


def _rope(op: Rope, call: Call) -> list[Launch]:
    return _per_row(rows.rope, *call.inputs, *call.outputs, -1.0 if op.inverse else 1.0)


def _scores_scratch(node: Node) -> list[Spec]:
    longest = cast(AttentionOp, node.op).longest
    return [Spec((worker_count(), attention.QUERY_BLOCK * longest), dtypes.float32)]


def _attention(op: Attention, call: Call) -> list[Launch]:
    arguments = (blas.sgemm_address(), *call.inputs, *call.outputs, *call.scratch, op.scale)
    return [attention.forward.launch(call.inputs[3].shape[0] * op.heads, 1, *arguments)]


def _attention_backward_scratch(node: Node) -> list[Spec]:
    q, k, *_ = node.inputs
    return [Spec((k.shape[0], q.shape[1]), dtypes.float32)] * 2 + _scores_scratch(node) * 2


def _attention_backward(op: AttentionBackward, call: Call) -> Iterator[Launch]:
    dq, *grouped = call.outputs
    arguments = (blas.sgemm_address(), *call.inputs, dq, *call.scratch, op.scale)
    yield attention.backward.launch(call.inputs[3].shape[0] * op.heads, 1, *arguments)
    for by_head, output in zip(call.scratch[:2], grouped, strict=True):
        yield from _per_row(attention.sum_groups, by_head, output, op.head_size)


def _logits_scratch(node: Node) -> list[Spec]:
    return [Spec((HEAD_ROWS, node.inputs[1].shape[0]), dtypes.float32)]


def _label_log_probs(op: LabelLogProbs, call: Call) -> Iterator[Launch]:
    for part in geometry.head_chunks(call):
        yield from (
            _multiply(part) if isinstance(part, Product) else _per_row(rows.softmax_rows, *part)
        )


def _is_float32(node: Node) -> bool:
    return node.inputs[0].dtype == dtypes.float32


def _primitive(kind: type[Op], bind: Callable[[Any, Call], Iterable[Launch]]) -> Kernel:
    """A kernel that leaves the types it was not written for to the reference."""

    def either(op: Op, call: Call) -> Iterable[Any]:
        if isinstance(op, Map):
            native = op.types_used(x.dtype for x in call.inputs) <= maps.TYPES.keys()
        else:
            native = call.inputs[-1 if op.in_place else 0].dtype == dtypes.float32
        return (bind if native else reference.KERNELS[kind].bind)(op, call)

    return Kernel(either)


KERNELS: dict[type[Op], Kernel] = {
    Map: _primitive(Map, maps.bind_map),
    Reduce: _primitive(Reduce, _reduce),
    Matmul: _primitive(Matmul, _matmul),
    AddMatmul: _primitive(AddMatmul, _matmul),
    Gather: _primitive(Gather, _gather),
    Scatter: _primitive(Scatter, _scatter),
    RmsNorm: Kernel(_rms_norm, _is_float32),
    RmsNormBackward: Kernel(_rms_norm_backward, _is_float32),
    Rope: Kernel(_rope, _is_float32),
    Attention: Kernel(_attention, _is_float32, _scores_scratch),
    AttentionBackward: Kernel(_attention_backward, _is_float32, _attention_backward_scratch),
    LabelLogProbs: Kernel(_label_log_probs, _is_float32, _logits_scratch),
}


class CpuBackend(reference.ReferenceBackend):
    name = "cpu"
    kernels = KERNELS
    precisions = (dtypes.float32,)
    micro_tokens = 640

    def record(self, launches: Sequence[Any]) -> Callable[[], None]:
        parts: list[Callable[[], None]] = []
        for native, group in groupby(launches, key=lambda launch: isinstance(launch, Launch)):
            run = list(group)
            parts += [Schedule(run)] if native else run
        return super().record(parts)
