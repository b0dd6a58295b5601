"""The WebGPU launches of the causal convolution and the gated delta rule.

A launch takes a few chunks of the table, in order, since a thread's loops must be short.
"""

from collections.abc import Iterator, Mapping
from typing import cast

from engine.backends.protocol import Call, Kernel
from engine.backends.webgpu.operations import FEW_THREADS, ROUNDS
from engine.backends.webgpu.work import Grid, Launch, Operand, Shader
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec
from engine.graph.tensor import Node, Op
from engine.ops.causal_conv import CausalConv, CausalConvBackward, CausalConvOp
from engine.ops.delta_rule import DeltaRule, DeltaRuleBackward, DeltaRuleOp
from engine.ops.recurrence import CHUNK_SIZE


def _read(**arrays: Array) -> dict[str, Operand]:
    return {name: Operand(x, "..") for name, x in arrays.items()}


def _written(**arrays: Array) -> dict[str, Operand]:
    return {name: Operand(x, "..", True) for name, x in arrays.items()}


def _in_order(
    shader: Shader, operands: Mapping[str, Operand], chunks: Array, threads: int, rounds: int
) -> list[Launch]:
    """Return launches of `threads` that loop over their chunks, with `rounds` for each token."""
    count, step = chunks.shape[0], max(ROUNDS // (rounds * CHUNK_SIZE), 1)
    parts = (chunks.narrow(0, start, min(step, count - start)) for start in range(0, count, step))
    grid = Grid("", threads)
    return [Launch(shader, {**operands, "chunks": Operand(x, "c.")}, grid) for x in parts]


def _causal_conv(op: CausalConvOp, call: Call) -> list[Launch]:
    (states, chunks, weight, x), (_, output), _ = call
    (taps, channels), backward = weight.shape, isinstance(op, CausalConvBackward)
    shader = Shader.of("causal_conv", FEW_THREADS, taps=taps, channels=channels, backward=backward)
    operands = _read(weight=weight, x=x) | _written(states=states, output=output)
    launches = _in_order(shader, operands, chunks, channels, 2 * taps)
    return launches[::-1] if backward else launches


def _shader(op: DeltaRuleOp, stage: str) -> Shader:
    sizes = {"heads": op.num_value_heads, "key_dim": op.key_dim, "value_dim": op.value_dim}
    return Shader.of("delta_rule", FEW_THREADS, stage=stage, key_group=op.group, **sizes)


def _by_column(
    op: DeltaRuleOp, stage: str, operands: Mapping[str, Operand], chunks: Array
) -> list[Launch]:
    columns = op.num_value_heads * op.value_dim
    return _in_order(_shader(op, stage), operands, chunks, columns, 2 * op.key_dim)


def _delta_rule(op: DeltaRule, call: Call) -> list[Launch]:
    (states, chunks, gates, q, k, v), (_, output), _ = call
    operands = _read(gates=gates, q=q, k=k, v=v) | _written(states=states, output=output)
    return _by_column(op, "forward", operands, chunks)


def _widths(op: DeltaRuleOp) -> list[int]:
    """Return the widths of the backward op's outputs, errors, dupdates, dq and dk by value head."""
    return [op.num_value_heads * size for size in (*[op.value_dim] * 3, *[op.key_dim] * 2)]


def _backward_scratch(node: Node) -> list[Spec]:
    """Return the states, and one matrix for all else, as a shader may have few bindings."""
    width = sum(_widths(cast(DeltaRuleOp, node.op)))
    return [node.inputs[0].spec, Spec((node.inputs[-1].shape[0], width), dtypes.float32)]


def _delta_rule_backward(op: DeltaRuleBackward, call: Call) -> Iterator[Launch]:
    (dstates, chunks, gates, q, k, v, grad), (_, dgates, dq, dk, dv), (states, scratch) = call
    names = ("output", "errors", "dupdates", "dq_by_head", "dk_by_head")
    parts = dict(zip(names, scratch.split(1, _widths(op)), strict=True))
    shared = _read(gates=gates, q=q, k=k) | _written(states=states, **parts)
    yield from _by_column(op, "recompute", shared | _read(v=v), chunks)
    shared |= _read(grad=grad) | _written(dstates=dstates)
    yield from reversed(_by_column(op, "dv", shared, chunks))
    rows = Grid("c", op.num_value_heads * op.key_dim)
    yield Launch(_shader(op, "dqdk"), {**shared, "chunks": Operand(chunks, "c.")}, rows)
    sums = {name: Operand(x, "t.") for name, x in {"gates": gates, **parts}.items()}
    results = {"dgates": dgates, "dq": dq, "dk": dk, "dv": dv}
    sums |= {name: Operand(x, "t.", True) for name, x in results.items()}
    yield Launch(_shader(op, "sums"), sums, Grid("t", op.num_value_heads))


KERNELS: dict[type[Op], Kernel] = {
    CausalConv: Kernel(_causal_conv),
    CausalConvBackward: Kernel(_causal_conv),
    DeltaRule: Kernel(_delta_rule),
    DeltaRuleBackward: Kernel(_delta_rule_backward, scratch=_backward_scratch),
}
