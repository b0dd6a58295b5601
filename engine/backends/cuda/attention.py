"""Attention through cuDNN: the launches that describe our spans to it, and its own."""

from typing import cast

from engine.backends.cuda.launches import (
    AttentionLaunch,
    AttentionShape,
    KernelLaunch,
    Launch,
    arguments,
    kernel_file,
    program,
    words,
)
from engine.backends.protocol import Backend, Call, round_up
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import DType
from engine.graph.shapes import Sizes, Spec, concrete
from engine.graph.tensor import Node, Op
from engine.ops.attention import Attention, AttentionBackward, AttentionOp

OPERANDS = ("q", "o", "dq", "do", "k", "v", "dk", "dv")  # in the order that describe_spans expects
TILE = 64  # cuDNN's kernels want the longest sequence to be a multiple of it
THREADS = 256
DETERMINISTIC_WORKSPACE = 10  # times the usual
AMPERE, HOPPER = 80, 90  # compute capabilities


def serves(capability: int, op: Op, dtype: DType) -> bool:
    op, largest = cast(AttentionOp, op), 256 if capability >= HOPPER else 128
    fits = op.head_size % 8 == 0 and op.head_size <= largest and not op.cap
    return fits and capability >= AMPERE and dtype in dtypes.HALVES


def workspace_bytes(node: Node, sizes: Sizes) -> int:
    """A bound on what cuDNN asks for: float32 sums for dq, and dk and dv for every query head."""
    (queries, width), (keys, _) = (concrete(x.shape, sizes) for x in node.inputs[:2])
    return _most_rows(max(queries, keys)) * width * (4 + 2 * 2 + 1)


def _most_rows(rows: int) -> int:
    """A graph takes seconds to build, so each serves all sizes up to a power of two."""
    return 1 << (rows - 1).bit_length()


def scratch(node: Node) -> list[Spec]:
    op, spans = cast(AttentionOp, node.op), node.inputs[3].shape[0]
    # A row of the table needs one entry more than there are spans, and 16-byte alignment.
    table = Spec((2 + len(OPERANDS), spans, 2), dtypes.int64)
    return [table, Spec((spans, op.heads, round_up(op.longest, TILE)), dtypes.float32)]


def bind_forward(op: Attention, call: Call) -> list[Launch]:
    (q, k, v, spans), (o, logsumexp), _ = call
    describe, attend = _launches(op, call, {"q": q, "k": k, "v": v, "o": o})
    return [describe, attend, _move_statistics(spans, logsumexp, call.scratch[1], to_padded=False)]


def bind_backward(backend: Backend, op: AttentionBackward, call: Call) -> list[Launch]:
    (q, k, v, spans, o, logsumexp, do), (dq, dk, dv), _ = call
    operands = {"q": q, "k": k, "v": v, "o": o, "do": do, "dq": dq, "dk": dk, "dv": dv}
    describe, attend = _launches(op, call, operands, backend.deterministic)
    return [describe, _move_statistics(spans, logsumexp, call.scratch[1], to_padded=True), attend]


def _launches(
    op: AttentionOp, call: Call, operands: dict[str, Array], deterministic: bool = False
) -> tuple[Launch, Launch]:
    spans, (room, statistics) = call.inputs[3], call.scratch
    table = room.reshape((room.shape[0], room.shape[1] * room.shape[2]))
    strides = {name: x.strides[0] for name, x in operands.items()}
    values = (
        *arguments(spans, table),
        words([strides.get(name, 0) for name in OPERANDS]),
    )
    describe = KernelLaunch(_source(), "describe_spans", len(OPERANDS), THREADS, values)

    rows = ("query lengths", "key lengths", *(f"{name} starts" for name in OPERANDS))
    addresses = {name: table.select(row).address for row, name in enumerate(rows)}
    addresses |= {name: x.address for name, x in {**operands, "statistics": statistics}.items()}
    most_rows = _most_rows(max(operands["q"].shape[0], operands["k"].shape[0]))
    shape = AttentionShape(
        operands["q"].dtype,
        op.heads,
        op.kv_heads,
        op.head_size,
        op.scale,
        op.window if op.window < op.longest else None,
        spans.shape[0],
        statistics.shape[2],
        most_rows if "do" in operands else 0,
        tuple(strides.items()),
        deterministic,
    )
    return describe, AttentionLaunch(shape, addresses)


def _move_statistics(spans: Array, packed: Array, padded: Array, *, to_padded: bool) -> Launch:
    count, heads, longest = padded.shape
    values = arguments(spans, packed, padded.address, longest, to_padded)
    return KernelLaunch(_source(), "move_statistics", count * heads, THREADS, values)


def _source() -> str:
    return program(kernel_file("spans.cu"), 1)
