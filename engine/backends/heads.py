"""The fused heads as matmuls and row-wise kernels, on chunks of rows, for every back end."""

from collections.abc import Iterator
from typing import NamedTuple

from engine.backends.geometry import GemmArgs
from engine.backends.protocol import Call
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import DType
from engine.graph.shapes import Spec
from engine.graph.tensor import Node
from engine.ops.linear_cross_entropy import (
    LinearCrossEntropy,
    LinearCrossEntropyGrad,
    LinearCrossEntropyOp,
)
from engine.ops.linear_divergence import LinearDivergence, LinearDivergenceGrad, LinearDivergenceOp

HeadOp = LinearCrossEntropyOp | LinearDivergenceOp
OPS = (LinearCrossEntropy, LinearCrossEntropyGrad, LinearDivergence, LinearDivergenceGrad)
SCRATCH_ARRAYS = 3  # that each of them needs


class CrossEntropyArgs(NamedTuple):
    """The operands of a kernel that fills `log_probs` and `argmax` from rows of logits.

    If `with_grad`, it overwrites `logits` with the gradient of `log_probs`.
    """

    logits: Array
    labels: Array
    log_probs: Array
    argmax: Array
    with_grad: bool
    softcap: float


def _cross_entropy_scratch(node: Node, rows: int, dtype: DType) -> list[Spec]:
    """Return scratch for `rows` rows of logits, and for outputs that the head's gradient drops."""
    vectors = [Spec((rows,), kind) for kind in (dtypes.float32, dtypes.int32)]
    return [Spec((rows, node.inputs[1].shape[0]), dtype), *vectors]


def _cross_entropy_steps(
    op: LinearCrossEntropyOp, call: Call
) -> Iterator[GemmArgs | CrossEntropyArgs]:
    """Yield the steps of a linear cross-entropy op, in chunks of rows that fit its scratch."""
    (hidden, head, labels, *scaled_hidden), outputs, (buffer, *spare) = call
    for start in range(0, hidden.shape[0], buffer.shape[0]):
        count = min(buffer.shape[0], hidden.shape[0] - start)
        rows, targets = hidden.narrow(0, start, count), labels.narrow(0, start, count)
        logits = buffer.narrow(0, 0, count)
        yield GemmArgs(rows, head.permute((1, 0)), logits)
        if scaled_hidden:
            yield CrossEntropyArgs(logits, targets, spare[0], spare[1], True, op.softcap)
            scaled = scaled_hidden[0].narrow(0, start, count)
            yield GemmArgs(logits.permute((1, 0)), scaled, outputs[0], accumulate=start > 0)
        else:
            log_probs, argmax, *grad = (x.narrow(0, start, count) for x in outputs)
            yield CrossEntropyArgs(logits, targets, log_probs, argmax, bool(grad), op.softcap)
            yield from (GemmArgs(logits, head, x) for x in grad)


class DivergenceArgs(NamedTuple):
    """The operands of a kernel that fills `losses` from the rows of two arrays of logits.

    It may overwrite both. If `with_grad`, `logits` then holds the gradient of `losses`.
    """

    logits: Array
    teacher_logits: Array
    losses: Array
    with_grad: bool
    beta: float
    softcap: float
    teacher_softcap: float


def _divergence_scratch(node: Node, rows: int, dtype: DType) -> list[Spec]:
    """Return scratch for `rows` rows of logits in all, and for losses that a gradient drops."""
    logits = [Spec((rows // 2, head.shape[0]), dtype) for head in node.inputs[1:4:2]]
    return [*logits, Spec((rows // 2,), dtypes.float32)]


def _divergence_steps(op: LinearDivergenceOp, call: Call) -> Iterator[GemmArgs | DivergenceArgs]:
    """Yield the steps of a linear divergence op, in chunks of rows that fit its scratch."""
    (hidden, head, teacher_hidden, teacher_head, *scaled_hidden), outputs, buffers = call
    settings, size = (op.beta, op.softcap, op.teacher_softcap), buffers[0].shape[0]
    for start in range(0, hidden.shape[0], size):
        count = min(size, hidden.shape[0] - start)
        logits, theirs, spare = (x.narrow(0, 0, count) for x in buffers[:SCRATCH_ARRAYS])
        yield GemmArgs(hidden.narrow(0, start, count), head.permute((1, 0)), logits)
        yield GemmArgs(teacher_hidden.narrow(0, start, count), teacher_head.permute((1, 0)), theirs)
        if scaled_hidden:
            yield DivergenceArgs(logits, theirs, spare, True, *settings)
            scaled = scaled_hidden[0].narrow(0, start, count)
            yield GemmArgs(logits.permute((1, 0)), scaled, outputs[0], accumulate=start > 0)
        else:
            losses, *grad = (x.narrow(0, start, count) for x in outputs)
            yield DivergenceArgs(logits, theirs, losses, bool(grad), *settings)
            yield from (GemmArgs(logits, head, x) for x in grad)


def scratch(node: Node, rows: int, dtype: DType) -> list[Spec]:
    is_divergence = isinstance(node.op, LinearDivergenceOp)
    return (_divergence_scratch if is_divergence else _cross_entropy_scratch)(node, rows, dtype)


def steps(op: HeadOp, call: Call) -> Iterator[GemmArgs | CrossEntropyArgs | DivergenceArgs]:
    if isinstance(op, LinearDivergenceOp):
        return _divergence_steps(op, call)
    return _cross_entropy_steps(op, call)
