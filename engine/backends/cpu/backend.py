"""The CPU back end: the kernel for each op, and how its work is split into tasks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, cast

from engine.backends import geometry, reference
from engine.backends.cpu import blas, maps, matmul
from engine.backends.cpu.machine_code import converts_float16
from engine.backends.cpu.native import KernelModule, Launch, NativeKernel, chunked
from engine.backends.cpu.pool import CommandList
from engine.backends.geometry import Dequantize, GemmArgs, Nf4Gemv
from engine.backends.protocol import Call, Kernel
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.graph import Graph
from engine.graph.shapes import Sizes, Spec
from engine.graph.tensor import Node, Op
from engine.host.resources import worker_count
from engine.ops.attention import Attention, AttentionBackward, AttentionOp
from engine.ops.elementwise import Map
from engine.ops.indexing import Gather, Scatter
from engine.ops.linear_cross_entropy import LinearCrossEntropy, LinearCrossEntropyGrad
from engine.ops.matmul import AddMatmul, Matmul
from engine.ops.nf4 import BLOCK, Nf4Linear
from engine.ops.norm import RmsNorm, RmsNormBackward
from engine.ops.reduce import Reduce
from engine.ops.rotary import Rope, turns_whole_heads

attention, nf4, rows = map(KernelModule, ("attention", "nf4", "rows"))

LOGIT_ROWS = 256  # rows whose logits exist at once
FLOATS = (dtypes.float32, dtypes.bfloat16, *[dtypes.float16] * converts_float16())

# Memory that a run holds besides its arrays; `tests/benchmarks/memory.py` checks these.
COMPILER_BYTES = 125 << 20  # Numba and LLVM, if they have to compile a run's kernels
HALVES_BYTES = 20 << 20  # for the extra kernels of a 16-bit precision
WORKER_BYTES = 3 << 20  # the BLAS's packing buffer
NODE_BYTES = 5 << 10  # a node's Python objects, and its launches in every binding


def _per_row(kernel: NativeKernel, *arguments: Any) -> Launch:
    """Return a launch with one work item for each row of its first argument."""
    height, width = arguments[0].shape
    return chunked(kernel, height, width, *arguments)


def _gemm(op: Matmul | AddMatmul, call: Call) -> Iterator[Launch]:
    return (matmul.launch(gemm, call.scratch) for gemm in geometry.gemms(op, call))


def _reduce(op: Reduce, call: Call) -> list[Launch]:
    (x,), (output,) = call.inputs, call.outputs
    _, length, inner = geometry.sizes_around(x, op.axis)
    arguments = (x.reshape((x.size,)), output.reshape((output.size,)), length, inner)
    return [chunked(rows.reduce, output.size, length, *arguments, op.kind == "max")]


def _gather(op: Gather, call: Call) -> list[Launch]:
    (output,) = call.outputs
    return [chunked(rows.gather, output.shape[0], output.shape[1], *call.inputs, output)]


def _scatter(op: Scatter, call: Call) -> list[Launch]:
    width = call.outputs[0].shape[1]
    return [rows.scatter.launch(width, 256, *call.inputs, op.add)]


def _rms_norm(op: RmsNorm, call: Call) -> list[Launch]:
    return [_per_row(rows.rms_norm, *call.operands(inputs=3, outputs=2), op.eps, op.offset)]


def _rms_norm_backward(op: RmsNormBackward, call: Call) -> list[Launch]:
    operands = call.operands(inputs=4, outputs=1)
    return [_per_row(rows.rms_norm_backward, *operands, op.eps, op.offset)]


def _rope(op: Rope, call: Call) -> list[Launch]:
    return [_per_row(rows.rope, *call.inputs, *call.outputs, -1.0 if op.inverse else 1.0)]


def _scores_scratch(node: Node) -> list[Spec]:
    op = cast(AttentionOp, node.op)
    return [Spec((worker_count(), matmul.QUERY_BLOCK * op.max_seqlen), dtypes.float32)]


def _per_head(kernel: NativeKernel, op: AttentionOp, call: Call, *arguments: Any) -> Launch:
    items = call.inputs[3].shape[0] * op.num_heads
    return kernel.launch(items, 1, *arguments, op.scale, op.window, op.softcap)


def _attention(op: Attention, call: Call) -> list[Launch]:
    arguments = (blas.sgemm_address(), *call.inputs, *call.outputs, *call.scratch)
    return [_per_head(attention.forward, op, call, *arguments)]


def _attention_backward_scratch(node: Node) -> list[Spec]:
    q, k, *_ = node.inputs
    return [Spec((k.shape[0], q.shape[1]), dtypes.float32)] * 2 + _scores_scratch(node) * 2


def _attention_backward(op: AttentionBackward, call: Call) -> Iterator[Launch]:
    dq, *grouped = call.outputs
    arguments = (blas.sgemm_address(), *call.inputs, dq, *call.scratch)
    yield _per_head(attention.backward, op, call, *arguments)
    for by_head, output in zip(call.scratch[:2], grouped, strict=True):
        yield _per_row(attention.sum_groups, by_head, output, op.head_dim)


def _logits_scratch(node: Node) -> list[Spec]:
    return [*geometry.head_scratch(node, LOGIT_ROWS, dtypes.float32), *matmul.scratch(node)]


def _head(op: LinearCrossEntropy | LinearCrossEntropyGrad, call: Call) -> Iterator[Launch]:
    for part in geometry.head_chunks(op, call):
        if isinstance(part, GemmArgs):
            yield matmul.launch(part, call.scratch[3:])
        else:
            yield _per_row(rows.cross_entropy, *part)


def _nf4_scratch(node: Node) -> list[Spec]:
    return [*geometry.nf4_scratch(node), *matmul.scratch(node)]


def _nf4_linear(op: Nf4Linear, call: Call) -> Iterator[Launch]:
    for part in geometry.nf4_work(op, call, matmul.GEMV_ROWS):
        match part:
            case Dequantize(matrix, target):
                flat = target.reshape((target.size,))
                yield chunked(nf4.dequantize, -(-flat.size // BLOCK), BLOCK, *matrix, flat)
            case Nf4Gemv(matrix, x, output):
                yield chunked(nf4.gemv, output.shape[1], x.size, *matrix, x, output)
            case GemmArgs():
                yield matmul.launch(part, call.scratch[1:])


def _is_native(node: Node) -> bool:
    return node.inputs[0].dtype in FLOATS


def _primitive(kernel: Kernel) -> Kernel:
    """Wrap `kernel` so that dtypes which it does not support fall back to the reference."""

    def bind(op: Op, call: Call) -> Iterable[Any]:
        if isinstance(op, Map):
            used = op.types_used(x.dtype for x in call.inputs)
            native = all(dtype in FLOATS for dtype in used if dtype in dtypes.FLOATS)
        else:
            native = call.inputs[-1 if op.in_place else 0].dtype in FLOATS
        return (kernel if native else reference.KERNELS[type(op)]).bind(op, call)

    return kernel._replace(bind=bind)


def _convert(source: Array, target: Array) -> list[Launch]:
    return [_per_row(rows.convert, source, target)]


def _in_float32(
    bind: Callable[..., Iterable[Launch]], scratch: Callable[[Node], list[Spec]]
) -> Kernel:
    """Return a kernel that calls the BLAS, and so runs on float32 copies of 16-bit operands."""
    return geometry.in_float32(Kernel(bind, _is_native, scratch), _convert, upcast_inputs=True)


KERNELS: dict[type[Op], Kernel] = {
    Map: _primitive(Kernel(maps.bind_map)),
    Reduce: _primitive(Kernel(_reduce)),
    Matmul: _primitive(Kernel(_gemm, scratch=matmul.scratch)),
    AddMatmul: _primitive(Kernel(_gemm, scratch=matmul.scratch)),
    Gather: _primitive(Kernel(_gather)),
    Scatter: _primitive(Kernel(_scatter)),
    RmsNorm: Kernel(_rms_norm, _is_native),
    RmsNormBackward: Kernel(_rms_norm_backward, _is_native),
    Rope: Kernel(_rope, lambda node: _is_native(node) and turns_whole_heads(node)),
    Attention: _in_float32(_attention, _scores_scratch),
    AttentionBackward: _in_float32(_attention_backward, _attention_backward_scratch),
    LinearCrossEntropy: Kernel(_head, _is_native, _logits_scratch),
    LinearCrossEntropyGrad: Kernel(_head, _is_native, _logits_scratch),
    Nf4Linear: Kernel(_nf4_linear, _is_native, _nf4_scratch),
}


class CpuBackend(reference.ReferenceBackend):
    """The back end that runs compiled kernels on a thread pool, in host memory."""

    name = "cpu"
    kernels = KERNELS
    precisions = FLOATS
    micro_tokens = 640
    bindings_kept = 32

    def record(self, launches: Sequence[Any]) -> Callable[[], None]:
        parts: list[Callable[[], None]] = []
        for native, group in groupby(launches, key=lambda launch: isinstance(launch, Launch)):
            run = list(group)
            parts += [CommandList(run)] if native else run
        return super().record(parts)

    def overhead(self, programs: Sequence[Graph], sizes: Sizes, host_bytes: int) -> int:
        libraries = reference.INTERPRETER_BYTES + COMPILER_BYTES + worker_count() * WORKER_BYTES
        nodes = [node for graph in programs for node in graph.nodes]
        if any(node.outputs[0].dtype in dtypes.HALVES for node in nodes):
            libraries += HALVES_BYTES
        return libraries + host_bytes + len(nodes) * NODE_BYTES
