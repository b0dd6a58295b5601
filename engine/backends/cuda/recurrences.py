"""Launches of the plain CUDA kernels for the causal convolution and the gated delta rule."""

from typing import cast

from engine.backends.cuda import launches
from engine.backends.cuda.launches import Argument, KernelLaunch, Launch
from engine.backends.protocol import Call, Kernel
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.graph.shapes import Spec
from engine.graph.tensor import Node, Op
from engine.ops.causal_conv import CausalConv, CausalConvBackward, CausalConvOp
from engine.ops.delta_rule import DeltaRule, DeltaRuleBackward, DeltaRuleOp

THREADS = 64  # few, as each holds a row or a column of a state in registers


def _launch(source: str, name: str, threads: int, *values: Argument) -> Launch:
    return KernelLaunch.of(source, name, -(-threads // THREADS), THREADS, *values)


def _causal_conv(op: CausalConvOp, call: Call) -> list[Launch]:
    (_, chunks, weight, x), (_, output) = call.inputs, call.outputs
    source = launches.kernel_source("causal_conv.cu", weight.shape[0], x.dtype)
    return [_launch(source, op.kind, chunks.shape[0] * x.shape[1], *call.inputs, output)]


def _delta_rule_launch(
    name: str, op: DeltaRuleOp, dtype: DType, threads: int, held: int, *arrays: Argument
) -> Launch:
    """Return a launch of `threads` for each value head, which each hold `held` values."""
    source = launches.kernel_source("delta_rule.cu", held, dtype)
    heads = [op.num_value_heads, op.group, op.key_dim, op.value_dim]
    return _launch(source, name, threads * op.num_value_heads, *arrays, heads)


def _delta_rule(op: DeltaRule, call: Call) -> list[Launch]:
    columns, output = call.inputs[1].shape[0] * op.value_dim, call.outputs[1]
    arrays = (*call.inputs, output, None, None)
    return [_delta_rule_launch("delta_rule", op, output.dtype, columns, op.key_dim, *arrays)]


def _backward_scratch(node: Node) -> list[Spec]:
    op, (dstates, *_, v) = cast(DeltaRuleOp, node.op), node.inputs
    by_key = Spec((v.shape[0], op.num_value_heads * op.key_dim), dtypes.float32)
    return [dstates.spec, *[Spec(v.shape, dtypes.float32)] * 3, by_key, by_key]


def _delta_rule_backward(op: DeltaRuleBackward, call: Call) -> list[Launch]:
    (dstates, chunks, gates, q, k, v, grad), (_, *results), scratch = call
    states, outputs, errors, dupdates, dq, dk = scratch
    columns, rows = (chunks.shape[0] * size for size in (op.value_dim, op.key_dim))
    inputs = (states, chunks, gates, q, k, v)
    stages: list[tuple[str, int, int, tuple[Argument, ...]]] = [
        ("", columns, op.key_dim, (*inputs, None, outputs, errors)),
        ("_dv", columns, op.key_dim, (*inputs, dstates, grad, outputs, dupdates)),
        ("_dqdk", rows, op.value_dim, (*inputs[:-1], dstates, grad, errors, dupdates, dq, dk)),
        ("_sums", v.shape[0], op.key_dim, (gates, *scratch[1:], *results)),
    ]
    return [
        _delta_rule_launch(f"delta_rule{name}", op, v.dtype, threads, held, *arrays)
        for name, threads, held, arrays in stages
    ]


KERNELS: dict[type[Op], Kernel] = {
    CausalConv: Kernel(_causal_conv, launches.is_float),
    CausalConvBackward: Kernel(_causal_conv, launches.is_float),
    DeltaRule: Kernel(_delta_rule, launches.is_float),
    DeltaRuleBackward: Kernel(_delta_rule_backward, launches.is_float, _backward_scratch),
}
