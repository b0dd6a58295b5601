"""The choice of CUDA attention kernels, and the launches that describe a batch to cuDNN.

cuDNN's supported cases, workspace sizes and known bugs are taken from its front end's source. Each
cuDNN graph is compared with our plain kernel once, and replaced by that if it differs, is refused,
or needs more workspace than was planned.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from engine.backends.cuda import launches, maps, own_attention
from engine.backends.cuda.launches import Alternatives, KernelLaunch, Launch, Operand, Work
from engine.backends.protocol import Backend, Call, Kernel, round_up
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import DType
from engine.graph.shapes import Scratch, Sizes, Spec, concrete
from engine.graph.tensor import Node, Op
from engine.ops.attention import Attention, AttentionBackward, AttentionOp
from engine.ops.elementwise import Map

if TYPE_CHECKING:
    from engine.backends.cuda.gpu import Gpu

OPERANDS = ("q", "o", "dq", "k", "v", "dk", "dv")  # in the order that build_seq_table expects
TILE = 64  # cuDNN's kernels need max_seqlen and the total rows to be multiples of it
THREADS = 256
HOPPER, DATA_CENTER = 9, (9, 10)  # the first digits of compute capabilities
MIN_CUDNN = 91900
EMPTY_SEQS_SINCE = 92600  # before it, an empty sequence may crash cuDNN or leave rows unwritten
MARGIN, MARGIN_BYTES = 1.125, 8 << 20  # added to the estimate of cuDNN's workspace
MAX_SCORE_BYTES = 3 << 30  # deterministic cuDNN stores all scores; above this, ours runs


class AttentionKernels:
    """The forward and backward attention kernels of one GPU: cuDNN where it can run, or ours."""

    def __init__(self, backend: Backend, gpu: Gpu):
        self.backend, self.capability = backend, gpu.capability
        self.has_cudnn = gpu.capability >= launches.AMPERE and gpu.cudnn_version >= MIN_CUDNN
        self.allows_empty_seqs = not self.has_cudnn or gpu.cudnn_version >= EMPTY_SEQS_SINCE
        if gpu.capability >= launches.AMPERE and not self.has_cudnn:
            backend.fallbacks["attention"] = "cuDNN is older than 9.19"
        forward, backward = own_attention.FORWARD, own_attention.BACKWARD
        accepts = own_attention.accepts
        self.kernels: dict[type[Op], Kernel] = {
            Attention: Kernel(self._forward, accepts, self._forward_scratch, forward),
            AttentionBackward: Kernel(self._backward, accepts, self._backward_scratch, backward),
        }

    def _forward_scratch(self, node: Node) -> list[Spec]:
        extra = self._cudnn_scratch(node)
        return [*extra, Spec((MARGIN_BYTES,), dtypes.uint8)] if extra else []

    def _cudnn_scratch(self, node: Node) -> list[Spec]:
        """Return scratch for cuDNN's sequence table and softmax statistics, if it can run this."""
        op, num_seqs = cast(AttentionOp, node.op), node.inputs[3].shape[0]
        if not self._cudnn_supports(op, node.inputs[0].dtype):
            return []
        # A row of the table needs one entry more than there are sequences, and 16-byte alignment.
        table = Spec((2 + len(OPERANDS), num_seqs, 2), dtypes.int64)
        statistics = Spec((num_seqs, op.num_heads, round_up(op.max_seqlen, TILE)), dtypes.float32)
        return [table, statistics]

    def _forward(self, op: Attention, call: Call) -> Sequence[Work]:
        (q, k, v, offsets), (o, logsumexp), scratch = call
        plain = own_attention.forward(op, call)
        if decode := own_attention.decode(op, call):
            key = f"{q.shape} queries in {q.dtype}, {k.shape[1]} wide keys, heads of {op.head_dim}"
            return [_verified(op, key, plain, decode, call)]
        if not scratch or launches.aligned_width([q, k, v, o]) != launches.WIDE:
            return plain
        _, statistics, _ = scratch
        prepare, attend = _cudnn_launches(op, offsets, scratch, {"q": q, "k": k, "v": v, "o": o})
        tuned = [prepare, attend, _move_statistics(offsets, logsumexp, statistics, to_padded=False)]
        return [_verified(op, repr(attend.shape), plain, tuned, call)]

    def _backward_scratch(self, node: Node) -> list[Scratch]:
        """Return the plain kernel's scratch, and cuDNN's dense operand copies and workspace."""
        op, (q, k, _, offsets, o, *_) = cast(AttentionOp, node.op), node.inputs
        plain = own_attention.backward_scratch(node)
        if not (extra := self._cudnn_scratch(node)):
            return [*plain]

        def max_rows(sizes: Sizes) -> int:
            return round_up(max(concrete((q.shape[0], k.shape[0]), sizes)), TILE)

        def workspace(sizes: Sizes) -> Spec:
            nbytes = self._workspace_bytes(op, max_rows(sizes), concrete(offsets.shape, sizes)[0])
            limit = MAX_SCORE_BYTES if self.backend.deterministic else nbytes
            return Spec((min(nbytes, limit),), dtypes.uint8)

        def largest_dq(sizes: Sizes) -> Spec:
            """Size dq for the most rows: a graph takes seconds to build, so it serves many."""
            return Spec((max_rows(sizes), q.shape[1]), q.dtype)

        return [*plain, *extra, o.spec, largest_dq, k.spec, k.spec, workspace]

    def _backward(self, op: AttentionBackward, call: Call) -> Sequence[Work]:
        (q, k, v, offsets, o, logsumexp, do), gradients, (_, *scratch) = call
        plain = own_attention.backward(op, call)
        if not scratch or launches.aligned_width([q, k, v, o, do, *gradients]) != launches.WIDE:
            return plain
        table, statistics, copy, *buffers, workspace = scratch
        rows, deterministic = buffers[0].shape[0], self.backend.deterministic
        if workspace.size < self._workspace_bytes(op, rows, offsets.shape[0]):
            return plain
        # cuDNN's Ampere kernels, which any GPU may get, silently compute wrong gradients unless
        # the output and its gradient have one row stride.
        before: list[Launch] = []
        if o.strides != do.strides == copy.strides:
            before, o = _copy(o, copy), copy
        elif do.strides != o.strides == copy.strides:
            before, do = _copy(do, copy), copy
        elif o.strides != do.strides:
            return plain
        # cuDNN's accumulators grow with the gradients' row strides, so those must be dense.
        dq, dk, dv = dense = [
            x if x.strides[0] == x.shape[1] else buffer.narrow(0, 0, x.shape[0])
            for x, buffer in zip(gradients, buffers, strict=True)
        ]
        operands = {"q": q, "k": k, "v": v, "o": o, "do": do, "dq": dq, "dk": dk, "dv": dv}
        prepare, attend = _cudnn_launches(op, offsets, [table, statistics, workspace], operands)
        shape = attend.shape._replace(max_rows=rows, deterministic=deterministic)
        pad = _move_statistics(offsets, logsumexp, statistics, to_padded=True)
        tuned = [*before, prepare, pad, attend._replace(shape=shape)]
        for source, x in zip(dense, gradients, strict=True):
            tuned += [] if source is x else _copy(source, x)
        alternatives = _verified(op, f"{shape} in {workspace.size} bytes", plain, tuned, call)
        return [_on_random_inputs(alternatives, op, call)]

    def _cudnn_supports(self, op: AttentionOp, dtype: DType) -> bool:
        generation = self.capability // 10
        fits = op.head_dim % 8 == 0 and op.head_dim <= (256 if generation == HOPPER else 128)
        deterministic = self.backend.deterministic and isinstance(op, AttentionBackward)
        usable = self.has_cudnn and (generation in DATA_CENTER or not deterministic)
        has_mask = op.lookahead in (0, op.max_seqlen - 1)  # causal, or none at all
        is_plain = not (op.softcap or op.dropout)  # cuDNN's dropout would draw other masks
        return fits and usable and has_mask and is_plain and dtype in dtypes.HALVES

    def _workspace_bytes(self, op: AttentionOp, rows: int, num_seqs: int) -> int:
        """Estimate cuDNN's backward workspace: float32 dq, and per-head dk and dv under GQA.

        For the scores that determinism stores, the front end gives only a lower bound.
        """
        padded = num_seqs * round_up(op.max_seqlen, TILE)
        is_data_center = self.capability // 10 in DATA_CENTER
        is_packed = is_data_center and op.head_dim % 16 == 0
        # Other GPUs ask for nearly twice dq's sums even where no keys are shared.
        copies = 3 if op.num_heads > op.num_kv_heads else 1 if is_data_center else 2
        sums = copies * (rows if is_packed else padded) * op.head_dim
        scores = 2 * padded * round_up(op.max_seqlen, 2 * TILE) * self.backend.deterministic
        return int(MARGIN * op.num_heads * (4 * (sums + padded) + scores)) + MARGIN_BYTES


def _verified(
    op: AttentionOp, key: str, plain: Sequence[Launch], tuned: Sequence[Launch], call: Call
) -> Alternatives:
    outputs = list(map(Operand.of, call.outputs))
    tolerance = launches.TOLERANCES[call.inputs[0].dtype]
    return Alternatives(op.kind, key, [plain, tuned], outputs, tolerance, is_timed=False)


def _on_random_inputs(alternatives: Alternatives, op: AttentionOp, call: Call) -> Alternatives:
    """Make the autotuner compare the backward kernels on random inputs instead of real ones.

    A trained model's keys have much in common, so rounding alone can move dq by over 10%.
    """
    q, k, v, offsets, o, logsumexp, do = call.inputs
    forward = own_attention.forward(op, Call([q, k, v, offsets], [o, logsumexp], []))
    randomized = [Operand.of(x) for x in (q, k, v, o, logsumexp, do)]
    return alternatives._replace(randomized=randomized, setup=forward)


def _copy(source: Array, target: Array) -> list[Launch]:
    op = Map.copying(Spec(target.shape, target.dtype))
    return [*maps.bind_map(op, Call([source], [target], []))]


def _cudnn_launches(
    op: AttentionOp, offsets: Array, scratch: Sequence[Array], operands: dict[str, Array]
) -> tuple[Launch, launches.AttentionLaunch]:
    """Return the launch that fills cuDNN's sequence table, and cuDNN's own."""
    table, statistics, workspace = scratch
    table = table.reshape((table.shape[0], table.shape[1] * table.shape[2]))
    strides = {name: x.strides[0] for name, x in operands.items()}
    source = launches.kernel_source("cudnn_layout.cu")
    values = (offsets, table, [strides.get(name, 0) for name in OPERANDS])
    prepare = KernelLaunch.of(source, "build_seq_table", len(OPERANDS), THREADS, *values)

    rows = ("query lengths", "key lengths", *(f"{name} starts" for name in OPERANDS))
    addresses = {name: table.select(row).address for row, name in enumerate(rows)}
    addresses |= {name: x.address for name, x in {**operands, "statistics": statistics}.items()}
    shape = launches.AttentionShape(
        operands["q"].dtype,
        op.num_heads,
        op.num_kv_heads,
        op.head_dim,
        float(op.scale),
        op.window if op.window < op.max_seqlen else None,
        offsets.shape[0],
        statistics.shape[2],
        tuple(strides.items()),
        is_causal=not op.lookahead,
    )
    return prepare, launches.AttentionLaunch(shape, addresses, workspace)


def _move_statistics(offsets: Array, packed: Array, padded: Array, *, to_padded: bool) -> Launch:
    count, heads, max_seqlen = padded.shape
    source = launches.kernel_source("cudnn_layout.cu")
    values = (offsets, packed, padded.address, max_seqlen, to_padded)
    return KernelLaunch.of(source, "move_statistics", count * heads, THREADS, *values)
