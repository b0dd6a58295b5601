"""The CPU's kernels for matmuls with packed and int8 weights: one product for each matrix."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from engine.backends.cpu import blas_matmul, matmul
from engine.backends.cpu.machine_code import generated_address
from engine.backends.cpu.matmul import Undecided
from engine.backends.cpu.native import TASK_ELEMENTS, Launch, Together, as_words
from engine.backends.cpu.products import Int8Scales, Lora, Operand, Product
from engine.backends.protocol import Call
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Spec, static
from engine.graph.tensor import Node
from engine.host.resources import worker_count
from engine.ops.frozen_linear import FrozenLinear, FrozenLinearWithLora
from engine.ops.int8 import ACTIVATION_LEVELS, Int8Linear, QuantizeRows, padded_length

Work: TypeAlias = Iterator[Launch | Undecided | Together]


def scratch(node: Node) -> list[Spec]:
    """Return the BLAS's scratch and, for int8, room for the codes and the scales of x's rows."""
    op = node.op.base if isinstance(node.op, FrozenLinearWithLora) else node.op
    if not isinstance(op, Int8Linear):
        return [blas_matmul.scratch()]
    tokens, longest = node.outputs[0].shape[0], max(op.rows) if op.backward else op.columns
    codes, scales = (
        Spec((tokens, padded_length(longest)), dtypes.uint8),
        Spec((tokens, 2), dtypes.float32),
    )
    return [blas_matmul.scratch(), codes, scales, _rotated_rows(longest)]


def bind(op: FrozenLinear, call: Call) -> Work:
    _, x, *stored = call.inputs
    return _work(op, x, stored, {}, call, accumulate=True)


def bind_with_lora(op: FrozenLinearWithLora, call: Call) -> Work:
    x, pairs, stored = op.operands(call.inputs)
    factors = {i: Operand(factor, not op.base.backward) for i, (_, factor) in pairs.items()}
    adapters = {i: Lora(activation, factors[i]) for i, (activation, _) in pairs.items()}
    return _work(op.base, x, stored, adapters, call, accumulate=False)


def _work(
    op: FrozenLinear,
    x: Array,
    stored: Sequence[Array],
    adapters: Mapping[int, Lora],
    call: Call,
    accumulate: bool,
) -> Work:
    """Yield the forward products together, as each has its own columns, or the backward in turn."""
    (output,), (buffer, *int8_scratch) = call.outputs, call.scratch

    def prepare(x: Array) -> Iterator[Launch]:
        if isinstance(op, Int8Linear):
            codes, scales, rotated = int8_scratch
            operands = x, _codes_of(x, codes), scales, rotated
            yield _quantize(operands, ACTIVATION_LEVELS, weight_zero_point=op.levels + 1)

    def product(i: int, x: Array, c: Array, adds: bool) -> Sequence[Launch | Undecided]:
        scales = None
        if isinstance(op, Int8Linear):
            weight = op.operands(stored)[i]
            x, b = _codes_of(x, int8_scratch[0]), Operand.packed(weight.codes, c.shape[1], False)
            scales = Int8Scales(int8_scratch[1], weight.scales, op.levels + 1)
        else:
            b = Operand.packed(stored[i], op.rows[i], op.backward)
        return matmul.work(Product(Operand.dense(x), b, c, adds, adapters.get(i), scales), [buffer])

    if op.backward:
        for i, part in enumerate(x.split(1, op.rows)):
            yield from prepare(part)
            yield from product(i, part, output, accumulate or i > 0)
    else:
        yield from prepare(x)
        parts = enumerate(output.split(1, op.rows))
        yield Together([product(i, x, part, accumulate) for i, part in parts])


def _codes_of(x: Array, room: Array) -> Array:
    return room.narrow(1, 0, padded_length(x.shape[1]))


def quantize_scratch(node: Node) -> list[Spec]:
    return [_rotated_rows(static(node.outputs[0].shape[1]))]


def bind_quantize(op: QuantizeRows, call: Call) -> list[Launch]:
    operands = *call.inputs, *call.outputs, *call.scratch
    return [_quantize(operands, op.levels, zero_point=op.levels + 1)]


def _rotated_rows(length: int) -> Spec:
    return Spec((worker_count(), padded_length(length)), dtypes.float32)


def _quantize(
    operands: Sequence[Array], levels: int, zero_point: int = 0, weight_zero_point: int = 0
) -> Launch:
    """Return the launch that quantizes rows. Its operands are they, codes, scales and scratch."""
    rows, length = operands[0].shape
    words = as_words(*operands, levels, zero_point, weight_zero_point)
    return Launch(generated_address("int8.quantize"), words, rows, max(1, TASK_ELEMENTS // length))
