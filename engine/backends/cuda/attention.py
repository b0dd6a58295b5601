"""Which kernels compute attention, and the launches that describe our spans to cuDNN.

What cuDNN serves, and the room that it asks for, are as its front end's source has them.
"""

from typing import cast

from engine.backends.cuda import maps, own_attention
from engine.backends.cuda.launches import (
    AMPERE,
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
from engine.graph.shapes import Scratch, Sizes, Spec, concrete
from engine.graph.tensor import Node
from engine.ops.attention import Attention, AttentionBackward, AttentionOp
from engine.ops.elementwise import Map

OPERANDS = ("q", "o", "dq", "do", "k", "v", "dk", "dv")  # in the order that describe_spans expects
TILE = 64  # cuDNN's kernels want the longest sequence to be a multiple of it
THREADS = 256
HOPPER, DATA_CENTRE = 9, (9, 10)  # the first digits of compute capabilities
SPARE, SPARE_BYTES = 1.125, 1 << 20  # for what its kernels need besides
MOST_SCORE_BYTES = 3 << 30  # to be deterministic it stores all scores; for more, our kernel runs


class AttentionKernels:
    def __init__(self, backend: Backend, capability: int):
        self.backend, self.capability = backend, capability

    def forward_scratch(self, node: Node) -> list[Spec]:
        op, spans = cast(AttentionOp, node.op), node.inputs[3].shape[0]
        if not self._cudnn_serves(op, node.inputs[0].dtype):
            return []
        # A row of the table needs one entry more than there are spans, and 16-byte alignment.
        table = Spec((2 + len(OPERANDS), spans, 2), dtypes.int64)
        return [table, Spec((spans, op.heads, round_up(op.longest, TILE)), dtypes.float32)]

    def forward(self, op: Attention, call: Call) -> list[Launch]:
        (q, k, v, spans), (o, logsumexp), scratch = call
        if few := own_attention.for_few(op, call):
            return few
        if not scratch:
            return own_attention.forward(op, call)
        table, statistics = scratch
        describe, attend = _launches(op, spans, table, statistics, {"q": q, "k": k, "v": v, "o": o})
        return [describe, attend, _move_statistics(spans, logsumexp, statistics, to_padded=False)]

    def backward_scratch(self, node: Node) -> list[Scratch]:
        """Our own kernel's; and for cuDNN that of the forward pass, gradients and a workspace."""
        op, (q, k, _, spans, _, logsumexp, _) = cast(AttentionOp, node.op), node.inputs
        if not (described := self.forward_scratch(node)):
            return [logsumexp.spec]

        def most_rows(sizes: Sizes) -> int:
            return max(concrete((q.shape[0], k.shape[0]), sizes))

        def workspace(sizes: Sizes) -> Spec:
            nbytes = self._workspace_bytes(op, most_rows(sizes), concrete(spans.shape, sizes)[0])
            most = MOST_SCORE_BYTES if self.backend.deterministic else nbytes
            return Spec((min(nbytes, most),), dtypes.uint8)

        def longest_dq(sizes: Sizes) -> Spec:
            """As a graph takes seconds to build, each serves all sizes up to these rows."""
            return Spec((most_rows(sizes), q.shape[1]), q.dtype)

        return [logsumexp.spec, *described, longest_dq, k.spec, k.spec, workspace]

    def backward(self, op: AttentionBackward, call: Call) -> list[Launch]:
        (q, k, v, spans, o, logsumexp, do), gradients, (means, *scratch) = call
        if not scratch:
            return own_attention.backward(op, call, means)
        table, statistics, *rooms, workspace = scratch
        most_rows, deterministic = rooms[0].shape[0], self.backend.deterministic
        if workspace.size < self._workspace_bytes(op, most_rows, spans.shape[0]):
            return own_attention.backward(op, call, means)
        # Its sums take a multiple of the gradients' row strides, so those must have no gaps.
        dq, dk, dv = dense = [
            x if x.strides[0] == x.shape[1] else room.narrow(0, 0, x.shape[0])
            for x, room in zip(gradients, rooms, strict=True)
        ]
        operands = {"q": q, "k": k, "v": v, "o": o, "do": do, "dq": dq, "dk": dk, "dv": dv}
        describe, attend = _launches(op, spans, table, statistics, operands)
        shape = attend.shape._replace(most_rows=most_rows, deterministic=deterministic)
        launches: list[Launch] = [
            describe,
            _move_statistics(spans, logsumexp, statistics, to_padded=True),
            AttentionLaunch(shape, attend.addresses, (workspace.address, workspace.size)),
        ]
        for source, x in zip(dense, gradients, strict=True):
            if source is not x:
                launches += maps.bind_map(
                    Map.copying(Spec(x.shape, x.dtype)), Call([source], [x], [])
                )
        return launches

    def _cudnn_serves(self, op: AttentionOp, dtype: DType) -> bool:
        generation = self.capability // 10
        fits = op.head_size % 8 == 0 and op.head_size <= (256 if generation == HOPPER else 128)
        must_repeat = self.backend.deterministic and isinstance(op, AttentionBackward)
        can = generation in DATA_CENTRE if must_repeat else self.capability >= AMPERE
        return fits and can and not op.cap and dtype in dtypes.HALVES

    def _workspace_bytes(self, op: AttentionOp, rows: int, spans: int) -> int:
        """Sums for dq and, if heads share keys, each head's own dk and dv. All are float32."""
        padded = spans * (longest := round_up(op.longest, TILE))
        is_data_centre = self.capability // 10 in DATA_CENTRE
        is_packed = is_data_centre and op.head_size % 16 == 0
        # Other cards ask for nearly twice dq's sums even where no keys are shared.
        copies = 3 if op.heads > op.kv_heads else 1 if is_data_centre else 2
        sums = copies * (rows if is_packed else padded) * op.head_size
        scores = 2 * padded * longest * self.backend.deterministic
        return int(SPARE * op.heads * (4 * (sums + padded) + scores)) + SPARE_BYTES


def _launches(
    op: AttentionOp, spans: Array, room: Array, statistics: Array, operands: dict[str, Array]
) -> tuple[KernelLaunch, AttentionLaunch]:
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
        op.scale,
        op.window if op.window < op.longest else None,
        spans.shape[0],
        statistics.shape[2],
        tuple(strides.items()),
    )
    return describe, AttentionLaunch(shape, addresses)


def _move_statistics(spans: Array, packed: Array, padded: Array, *, to_padded: bool) -> Launch:
    count, heads, longest = padded.shape
    values = arguments(spans, packed, padded.address, longest, to_padded)
    return KernelLaunch(_source(), "move_statistics", count * heads, THREADS, values)


def _source() -> str:
    return program(kernel_file("spans.cu"), 1)
