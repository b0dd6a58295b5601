"""The CPU back end: the kernel for each op, and how its work is split into tasks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from engine.backends import geometry, heads, reference
from engine.backends.cpu import (
    attention,
    autotune,
    blas_matmul,
    experts,
    frozen_linear,
    gemm,
    maps,
    matmul,
    recurrences,
)
from engine.backends.cpu.instruction_sets import instruction_set
from engine.backends.cpu.machine_code import converts_float16
from engine.backends.cpu.matmul import Undecided
from engine.backends.cpu.native import KernelModule, Launch, Together, chunked, per_row
from engine.backends.cpu.pool import CommandList
from engine.backends.cpu.products import Product
from engine.backends.geometry import Dequantize, GemmArgs, Nf4Gemv
from engine.backends.protocol import Call, Kernel, round_up
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.graph import Graph
from engine.graph.shapes import Sizes, Spec
from engine.graph.tensor import Node, Op
from engine.host.resources import worker_count
from engine.ops.attention import Attention, AttentionBackward
from engine.ops.causal_conv import CausalConv, CausalConvBackward
from engine.ops.delta_rule import DeltaRule, DeltaRuleBackward
from engine.ops.elementwise import Map
from engine.ops.frozen_linear import FrozenLinearWithLora
from engine.ops.grouped_matmul import (
    GroupedMatmul,
    GroupedMxfp4Matmul,
    GroupedNf4Matmul,
    GroupedPackedMatmul,
    GroupedWeightGrad,
)
from engine.ops.indexing import Gather, Scatter
from engine.ops.int8 import Int8Linear, QuantizeRows
from engine.ops.matmul import AddMatmul, Matmul
from engine.ops.nf4 import BLOCK, Nf4Linear
from engine.ops.norm import RmsNorm, RmsNormBackward
from engine.ops.packed import PackedLinear
from engine.ops.reduce import Reduce
from engine.ops.rotary import Rope, turns_whole_heads
from engine.ops.routing import SortByExpert, TopKMask

divergence, nf4, rows = map(KernelModule, ("divergence", "nf4", "rows"))

Work: TypeAlias = Launch | Undecided | Together

COLUMNS_AT_ONCE = 128  # that a task sums
LOGIT_ROWS = 256  # rows whose logits exist at once
FLOATS = (dtypes.float32, dtypes.bfloat16, *[dtypes.float16] * converts_float16())

# Memory that a run holds besides its arrays; `tests/benchmarks/memory.py` checks these.
COMPILER_BYTES = 125 << 20  # Numba and LLVM, if they have to compile a run's kernels
HALVES_BYTES = 20 << 20  # for the extra kernels of a 16-bit precision
WORKER_BYTES = 3 << 20  # the BLAS's packing buffer
NODE_BYTES = 10 << 10  # a node's Python objects
LAUNCH_BYTES = 1 << 10  # a node's launches for one size, with their rows in command lists


def _gemm(op: Matmul | AddMatmul, call: Call) -> Iterator[Work]:
    for part in geometry.gemms(op, call):
        yield from matmul.work(Product.of(part), call.scratch)


def _reduce(op: Reduce, call: Call) -> list[Launch]:
    (x,), (output,) = call.inputs, call.outputs
    _, length, inner = geometry.sizes_around(x, op.axis)
    arguments = (x.reshape((x.size,)), output.reshape((output.size,)), length, inner)
    if op.kind != "max" and inner >= COLUMNS_AT_ONCE // 4:
        return [rows.sum_columns.launch(output.size, COLUMNS_AT_ONCE, *arguments)]
    return [chunked(rows.reduce, output.size, length, *arguments, op.kind == "max")]


def _gather(op: Gather, call: Call) -> list[Launch]:
    (output,) = call.outputs
    return [chunked(rows.gather, output.shape[0], output.shape[1], *call.inputs, output)]


def _scatter(op: Scatter, call: Call) -> list[Launch]:
    width = call.outputs[0].shape[1]
    return [rows.scatter.launch(width, 256, *call.inputs, op.add)]


def _rms_norm(op: RmsNorm, call: Call) -> list[Launch]:
    return [per_row(rows.rms_norm, *call.operands(inputs=3, outputs=2), op.eps, op.offset)]


def _rms_norm_backward(op: RmsNormBackward, call: Call) -> list[Launch]:
    operands = call.operands(inputs=4, outputs=1)
    return [per_row(rows.rms_norm_backward, *operands, op.eps, op.offset)]


def _rope(op: Rope, call: Call) -> list[Launch]:
    return [per_row(rows.rope, *call.inputs, *call.outputs, -1.0 if op.inverse else 1.0)]


def _logits_scratch(node: Node) -> list[Spec]:
    return [*heads.scratch(node, LOGIT_ROWS, dtypes.float32), *matmul.scratch(node)]


def _head(op: heads.HeadOp, call: Call) -> Iterator[Work]:
    for part in heads.steps(op, call):
        if isinstance(part, GemmArgs):
            yield from matmul.work(Product.of(part), call.scratch[heads.SCRATCH_ARRAYS :])
        else:
            is_divergence = isinstance(part, heads.DivergenceArgs)
            yield per_row(divergence.divergence if is_divergence else rows.cross_entropy, *part)


def _nf4_scratch(node: Node) -> list[Spec]:
    return [*geometry.nf4_scratch(node), *matmul.scratch(node)]


def _nf4_linear(op: Nf4Linear, call: Call) -> Iterator[Work]:
    for part in geometry.nf4_work(op, call, matmul.GEMV_ROWS):
        match part:
            case Dequantize(matrix, target):
                flat = target.reshape((target.size, 1))
                yield chunked(nf4.dequantize, -(-flat.size // BLOCK), BLOCK, *matrix, flat)
            case Nf4Gemv(matrix, x, output):
                yield chunked(nf4.gemv, output.shape[1], x.size, *matrix, x, output)
            case GemmArgs():
                yield from matmul.work(Product.of(part), call.scratch[1:])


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
    return [per_row(rows.convert, source, target)]


def _in_float32(
    bind: Callable[..., Iterable[Work]], scratch: Callable[[Node], list[Spec]] = lambda node: []
) -> Kernel:
    """Return a kernel that, like our GEMM, runs on float32 copies of 16-bit activations."""
    return geometry.in_float32(Kernel(bind, _is_native, scratch), _convert, upcast_inputs=True)


def _primitive_in_float32(
    bind: Callable[..., Iterable[Work]], scratch: Callable[[Node], list[Spec]] = lambda node: []
) -> Kernel:
    return _primitive(_in_float32(bind, scratch)._replace(accepts=lambda node: True))


KERNELS: dict[type[Op], Kernel] = {
    Map: _primitive(Kernel(maps.bind_map)),
    Reduce: _primitive(Kernel(_reduce)),
    Matmul: _primitive(Kernel(_gemm, scratch=matmul.scratch)),
    AddMatmul: _primitive(Kernel(_gemm, scratch=matmul.scratch)),
    Gather: _primitive(Kernel(_gather)),
    Scatter: _primitive(Kernel(_scatter)),
    CausalConv: _primitive_in_float32(recurrences.causal_conv),
    CausalConvBackward: _primitive_in_float32(recurrences.causal_conv),
    DeltaRule: _primitive_in_float32(recurrences.delta_rule, recurrences.delta_rule_scratch),
    DeltaRuleBackward: _primitive_in_float32(
        recurrences.delta_rule, recurrences.delta_rule_scratch
    ),
    SortByExpert: _primitive(Kernel(experts.sort_by_expert)),
    GroupedMatmul: _primitive_in_float32(experts.matmul),
    GroupedWeightGrad: _primitive_in_float32(experts.weight_grad),
    TopKMask: Kernel(experts.top_k_mask, _is_native),
    GroupedPackedMatmul: _in_float32(experts.matmul),
    GroupedNf4Matmul: _in_float32(experts.quantized_matmul, experts.tiles_scratch),
    GroupedMxfp4Matmul: _in_float32(experts.quantized_matmul, experts.tiles_scratch),
    RmsNorm: Kernel(_rms_norm, _is_native),
    RmsNormBackward: Kernel(_rms_norm_backward, _is_native),
    Rope: Kernel(_rope, lambda node: _is_native(node) and turns_whole_heads(node)),
    Attention: _in_float32(attention.forward, attention.forward_scratch),
    AttentionBackward: _in_float32(attention.backward, attention.backward_scratch),
    **dict.fromkeys(heads.OPS, Kernel(_head, _is_native, _logits_scratch)),
    Nf4Linear: Kernel(_nf4_linear, _is_native, _nf4_scratch),
    PackedLinear: _in_float32(frozen_linear.bind, frozen_linear.scratch),
    Int8Linear: _in_float32(frozen_linear.bind, frozen_linear.scratch),
    FrozenLinearWithLora: _in_float32(frozen_linear.bind_with_lora, frozen_linear.scratch),
    QuantizeRows: Kernel(frozen_linear.bind_quantize, scratch=frozen_linear.quantize_scratch),
}


class CpuBackend(reference.ReferenceBackend):
    """The back end that runs compiled kernels on a thread pool, in host memory."""

    name = "cpu"
    kernels = KERNELS
    precisions = FLOATS
    micro_tokens = 640
    bindings_kept = 64
    launches_kept = 16
    packs_weights = True

    def __init__(self) -> None:
        self.hardware, self.int8_levels = instruction_set().name, instruction_set().int8_levels

    def bucket(self, size: int) -> int:
        return round_up(size, 16) if size > 256 else super().bucket(size)

    def bind(self, op: Op, call: Call) -> list[Any]:
        return list(self._launches(super().bind(op, call)))

    def _launches(self, work: Iterable[Any]) -> Iterator[Any]:
        """Yield the launches of the work, with a kernel chosen for each undecided product."""
        for item in work:
            match item:
                case Undecided(product, buffers):
                    if self._choice(autotune.Shape.of(product)) == autotune.BLAS:
                        yield from blas_matmul.launches(product, buffers)
                    else:
                        yield from gemm.launches(product)
                case Together(sequences):
                    for number, sequence in enumerate(sequences):
                        first, *others = self._launches(sequence)
                        yield from (first._replace(overlaps=number > 0), *others)
                case _:
                    yield item

    def _choice(self, shape: autotune.Shape) -> str:
        if (name := shape.name) not in self.kernel_choices:
            is_timed = not self.deterministic
            self.kernel_choices[name] = autotune.fastest(shape) if is_timed else autotune.OURS
        return self.kernel_choices[name]

    def record(self, launches: Sequence[Any]) -> Callable[[], None]:
        parts: list[Callable[[], None]] = []
        for native, group in groupby(launches, key=lambda x: isinstance(x, Launch)):
            run = list(group)
            parts += [CommandList(run)] if native else run
        return super().record(parts)

    def cached_launches_bytes(self, program: Graph, calls: int) -> int:
        return len(program.nodes) * min(calls, self.launches_kept) * LAUNCH_BYTES

    def overhead(self, programs: Sequence[Graph], sizes: Sizes, host_bytes: int) -> int:
        libraries = reference.INTERPRETER_BYTES + COMPILER_BYTES + worker_count() * WORKER_BYTES
        nodes = [node for graph in programs for node in graph.nodes]
        if any(node.outputs[0].dtype in dtypes.HALVES for node in nodes):
            libraries += HALVES_BYTES
        return libraries + host_bytes + len(nodes) * NODE_BYTES
