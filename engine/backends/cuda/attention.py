"""Which kernels compute attention, and the launches that describe our spans to cuDNN.

What cuDNN serves, the room that it asks for and its known faults are as its front end's source has
them. Each cuDNN graph is compared with our plain kernel once, and replaced by that if it differs,
is refused, or needs more room than was planned.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from engine.backends.cuda import maps, own_attention
from engine.backends.cuda.launches import (
    AMPERE,
    TOLERANCES,
    WIDE,
    Alternatives,
    AttentionLaunch,
    AttentionShape,
    KernelLaunch,
    Launch,
    Operand,
    Work,
    aligned_width,
    arguments,
    kernel_file,
    program,
    words,
)
from engine.backends.protocol import Backend, Call, Kernel, round_up
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import DType
from engine.graph.shapes import Scratch, Sizes, Spec, concrete
from engine.graph.tensor import Node
from engine.ops.attention import Attention, AttentionBackward, AttentionOp
from engine.ops.elementwise import Map

if TYPE_CHECKING:
    from engine.backends.cuda.gpu import Gpu

OPERANDS = ("q", "o", "dq", "k", "v", "dk", "dv")  # in the order that describe_spans expects
TILE = 64  # cuDNN's kernels want the longest sequence and the most rows to be multiples of it
THREADS = 256
HOPPER, DATA_CENTRE = 9, (9, 10)  # the first digits of compute capabilities
OLDEST_CUDNN = 91900
EMPTY_SPANS_SINCE = 92600  # before it, an empty sequence may crash cuDNN or leave rows unwritten
SPARE, SPARE_BYTES = 1.125, 8 << 20  # for what its kernels need besides
MOST_SCORE_BYTES = 3 << 30  # to be deterministic it stores all scores; for more, our kernel runs


class AttentionKernels:
    def __init__(self, backend: Backend, gpu: Gpu):
        self.backend, self.capability = backend, gpu.capability
        self.has_cudnn = gpu.capability >= AMPERE and gpu.cudnn_version >= OLDEST_CUDNN
        self.allows_empty_spans = not self.has_cudnn or gpu.cudnn_version >= EMPTY_SPANS_SINCE
        if gpu.capability >= AMPERE and not self.has_cudnn:
            backend.fallbacks["attention"] = "cuDNN is older than 9.19"
        accepts = own_attention.accepts
        self.forward_kernel = Kernel(
            self._forward, accepts, self._forward_scratch, own_attention.FORWARD
        )
        self.backward_kernel = Kernel(
            self._backward, accepts, self._backward_scratch, own_attention.BACKWARD
        )

    def _forward_scratch(self, node: Node) -> list[Spec]:
        descriptions = self._descriptions(node)
        return [*descriptions, Spec((SPARE_BYTES,), dtypes.uint8)] if descriptions else []

    def _descriptions(self, node: Node) -> list[Spec]:
        """The table of spans and the statistics, in cuDNN's layouts, if it serves this node."""
        op, spans = cast(AttentionOp, node.op), node.inputs[3].shape[0]
        if not self._cudnn_serves(op, node.inputs[0].dtype):
            return []
        # A row of the table needs one entry more than there are spans, and 16-byte alignment.
        table = Spec((2 + len(OPERANDS), spans, 2), dtypes.int64)
        return [table, Spec((spans, op.heads, round_up(op.longest, TILE)), dtypes.float32)]

    def _forward(self, op: Attention, call: Call) -> Sequence[Work]:
        (q, k, v, spans), (o, logsumexp), scratch = call
        plain = own_attention.forward(op, call)
        if few := own_attention.for_few(op, call):
            key = f"{q.shape} queries in {q.dtype}, {k.shape[1]} wide keys, heads of {op.head_size}"
            return [_once_compared(op, key, plain, few, call)]
        if not scratch or aligned_width([q, k, v, o]) != WIDE:
            return plain
        table, statistics, workspace = scratch
        operands = {"q": q, "k": k, "v": v, "o": o}
        describe, attend = _launches(op, spans, table, statistics, workspace, operands)
        tuned = [describe, attend, _move_statistics(spans, logsumexp, statistics, to_padded=False)]
        return [_once_compared(op, repr(attend.shape), plain, tuned, call)]

    def _backward_scratch(self, node: Node) -> list[Scratch]:
        """The plain kernel's, and for cuDNN dense copies of its operands and a workspace."""
        op, (q, k, _, spans, o, *_) = cast(AttentionOp, node.op), node.inputs
        plain = own_attention.backward_scratch(node)
        if not (descriptions := self._descriptions(node)):
            return [*plain]

        def most_rows(sizes: Sizes) -> int:
            return round_up(max(concrete((q.shape[0], k.shape[0]), sizes)), TILE)

        def workspace(sizes: Sizes) -> Spec:
            nbytes = self._workspace_bytes(op, most_rows(sizes), concrete(spans.shape, sizes)[0])
            most = MOST_SCORE_BYTES if self.backend.deterministic else nbytes
            return Spec((min(nbytes, most),), dtypes.uint8)

        def longest_dq(sizes: Sizes) -> Spec:
            """As a graph takes seconds to build, each serves all sizes up to these rows."""
            return Spec((most_rows(sizes), q.shape[1]), q.dtype)

        return [*plain, *descriptions, o.spec, longest_dq, k.spec, k.spec, workspace]

    def _backward(self, op: AttentionBackward, call: Call) -> Sequence[Work]:
        (q, k, v, spans, o, logsumexp, do), gradients, (_, *scratch) = call
        plain = own_attention.backward(op, call)
        if not scratch or aligned_width([q, k, v, o, do, *gradients]) != WIDE:
            return plain
        table, statistics, copy, *rooms, workspace = scratch
        most_rows, deterministic = rooms[0].shape[0], self.backend.deterministic
        if workspace.size < self._workspace_bytes(op, most_rows, spans.shape[0]):
            return plain
        # Its Ampere kernels, which any card may be given, silently compute wrong gradients unless
        # the output and its gradient have one row stride.
        before: list[Launch] = []
        if o.strides != do.strides == copy.strides:
            before, o = _copying(o, copy), copy
        elif do.strides != o.strides == copy.strides:
            before, do = _copying(do, copy), copy
        elif o.strides != do.strides:
            return plain
        # Its sums take a multiple of the gradients' row strides, so those must have no gaps.
        dq, dk, dv = dense = [
            x if x.strides[0] == x.shape[1] else room.narrow(0, 0, x.shape[0])
            for x, room in zip(gradients, rooms, strict=True)
        ]
        operands = {"q": q, "k": k, "v": v, "o": o, "do": do, "dq": dq, "dk": dk, "dv": dv}
        describe, attend = _launches(op, spans, table, statistics, workspace, operands)
        shape = attend.shape._replace(most_rows=most_rows, deterministic=deterministic)
        tuned = [
            *before,
            describe,
            _move_statistics(spans, logsumexp, statistics, to_padded=True),
            attend._replace(shape=shape),
        ]
        for source, x in zip(dense, gradients, strict=True):
            tuned += [] if source is x else _copying(source, x)
        either = _once_compared(op, f"{shape} in {workspace.size} bytes", plain, tuned, call)
        return [_on_random_inputs(either, op, call)]

    def _cudnn_serves(self, op: AttentionOp, dtype: DType) -> bool:
        generation = self.capability // 10
        fits = op.head_size % 8 == 0 and op.head_size <= (256 if generation == HOPPER else 128)
        must_repeat = self.backend.deterministic and isinstance(op, AttentionBackward)
        can = self.has_cudnn and (generation in DATA_CENTRE or not must_repeat)
        return fits and can and not op.cap and dtype in dtypes.HALVES

    def _workspace_bytes(self, op: AttentionOp, rows: int, spans: int) -> int:
        """Sums for dq and, if heads share keys, each head's own dk and dv. All are float32.

        For the scores, the front end gives only a lower bound.
        """
        padded = spans * round_up(op.longest, TILE)
        is_data_centre = self.capability // 10 in DATA_CENTRE
        is_packed = is_data_centre and op.head_size % 16 == 0
        # Other cards ask for nearly twice dq's sums even where no keys are shared.
        copies = 3 if op.heads > op.kv_heads else 1 if is_data_centre else 2
        sums = copies * (rows if is_packed else padded) * op.head_size
        scores = 2 * padded * round_up(op.longest, 2 * TILE) * self.backend.deterministic
        return int(SPARE * op.heads * (4 * (sums + padded) + scores)) + SPARE_BYTES


def _once_compared(
    op: AttentionOp, key: str, plain: Sequence[Launch], tuned: Sequence[Launch], call: Call
) -> Alternatives:
    outputs, tolerance = list(map(Operand.of, call.outputs)), TOLERANCES[call.inputs[0].dtype]
    return Alternatives(op.kind, key, [plain, tuned], outputs, tolerance, is_timed=False)


def _on_random_inputs(either: Alternatives, op: AttentionOp, call: Call) -> Alternatives:
    """Have the backward kernels compared on random inputs, in place of the real ones.

    A trained model's keys have much in common, so rounding alone can move dq by over 10%.
    """
    q, k, v, spans, o, logsumexp, do = call.inputs
    forward = own_attention.forward(op, Call([q, k, v, spans], [o, logsumexp], []))
    randomized = [Operand.of(x) for x in (q, k, v, o, logsumexp, do)]
    return either._replace(randomized=randomized, set_up=forward)


def _copying(source: Array, target: Array) -> list[Launch]:
    return [
        *maps.bind_map(Map.copying(Spec(target.shape, target.dtype)), Call([source], [target], []))
    ]


def _launches(
    op: AttentionOp,
    spans: Array,
    room: Array,
    statistics: Array,
    workspace: Array,
    operands: dict[str, Array],
) -> tuple[Launch, AttentionLaunch]:
    table = room.reshape((room.shape[0], room.shape[1] * room.shape[2]))
    strides = {name: x.strides[0] for name, x in operands.items()}
    values = (*arguments(spans, table), words([strides.get(name, 0) for name in OPERANDS]))
    describe = KernelLaunch(_source(), "describe_spans", len(OPERANDS), THREADS, values)

    rows = ("query lengths", "key lengths", *(f"{name} starts" for name in OPERANDS))
    addresses = {name: table.select(row).address for row, name in enumerate(rows)}
    addresses |= {name: x.address for name, x in {**operands, "statistics": statistics}.items()}
    shape = AttentionShape(
        operands["q"].dtype,
        op.heads,
        op.kv_heads,
        op.head_size,
        float(op.scale),
        op.window if op.window < op.longest else None,
        spans.shape[0],
        statistics.shape[2],
        tuple(strides.items()),
    )
    return describe, AttentionLaunch(shape, addresses, workspace)


def _move_statistics(spans: Array, packed: Array, padded: Array, *, to_padded: bool) -> Launch:
    count, heads, longest = padded.shape
    values = arguments(spans, packed, padded.address, longest, to_padded)
    return KernelLaunch(_source(), "move_statistics", count * heads, THREADS, values)


def _source() -> str:
    return program(kernel_file("spans.cu"), 1)
