"""The CUDA back end: the kernel for each op, and the recording of programs as CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from engine.backends import geometry, heads
from engine.backends.cuda import experts, launches, maps, matmul, recurrences, skinny_gemm
from engine.backends.cuda.attention import AttentionKernels
from engine.backends.cuda.autotune import Autotuner, Choice
from engine.backends.cuda.launches import CUBLAS, KernelLaunch, Launch, Work, is_float, per_row
from engine.backends.cuda.nccl import NCCL_BYTES, Nccl
from engine.backends.protocol import FUSED_LORA, Backend, Call, Kernel, round_up
from engine.distributed.process_group import ProcessGroup
from engine.errors import SelfCheckError
from engine.graph import dtypes
from engine.graph.array import Array, Memory
from engine.graph.dtypes import HostArray
from engine.graph.graph import Graph
from engine.graph.shapes import Sizes, Spec, static
from engine.graph.tensor import Node, Op
from engine.host.cache import cache_folder, cache_key
from engine.ops.elementwise import Map
from engine.ops.fused_lora import FusedLoraMatmul, Padding, ScaledMatmul
from engine.ops.indexing import Gather, Scatter
from engine.ops.matmul import AddMatmul, Matmul
from engine.ops.nf4 import Nf4Linear
from engine.ops.norm import RmsNorm, RmsNormBackward, RmsOp
from engine.ops.reduce import Reduce
from engine.ops.rotary import Rope
from engine.ops.skinny_gemm import SkinnyGemmGroup

if TYPE_CHECKING:
    from engine.backends.cuda.gpu import Gpu

CUDA_GRAPH = "cuda_graph"
LOGIT_ROWS = 2048  # rows whose logits exist at once
WIDE_MODEL = 4096  # from this hidden size on, half as many rows still fill every SM
# Estimates of the memory that a run holds besides its arrays.
LIBRARY_BYTES = 300 << 20  # the kernels that cuBLAS and cuDNN load
NODE_BYTES = 32 << 10  # in the captured graphs
PAGE = 2 << 20  # a large allocation is rounded up to it


def _reduce(op: Reduce, call: Call) -> list[Launch]:
    (x,), (output,), _ = call
    _outer, length, inner = geometry.sizes_around(x, op.axis)
    source = launches.kernel_source("reduce.cu", dtype=x.dtype)
    threads = 256 if length > 256 else 32
    values = (x.address, output.address, length, inner)
    return [KernelLaunch.of(source, f"reduce_{op.kind}", output.size, threads, *values)]


def _gather(op: Gather, call: Call) -> list[Launch]:
    (table, index), (output,), _ = call
    return [per_row("gather.cu", "gather", output, table, unaligned=[index])]


def _scatter(backend: Backend, op: Scatter, call: Call) -> list[Launch]:
    table, index, rows = call.inputs
    add_kernel = "scatter_add_in_order" if backend.deterministic else "scatter_add"
    name = add_kernel if op.add else "scatter_put"
    return [per_row("scatter.cu", name, rows, table, unaligned=[index])] if rows.size else []


def _rms_norm(op: RmsNorm, call: Call) -> list[Launch]:
    return [_per_head("rms_norm", op, call.operands(inputs=3, outputs=2), call.inputs[1])]


def _rms_norm_backward(op: RmsNormBackward, call: Call) -> list[Launch]:
    return [_per_head("rms_norm_backward", op, call.operands(inputs=4, outputs=1), call.inputs[2])]


def _per_head(name: str, op: RmsOp, operands: Sequence[Array | None], gain: Array) -> Launch:
    return per_row("norm.cu", name, *operands, float(op.eps), float(op.offset), columns=gain.size)


def _rope(op: Rope, call: Call) -> list[Launch]:
    arrays, sign = (*call.inputs, *call.outputs), -1.0 if op.inverse else 1.0
    return [per_row("rope.cu", "rope", *arrays, op.size, sign, head_dim=op.size)]


def _logits_scratch(node: Node) -> list[Spec]:
    head = node.inputs[1]
    rows = LOGIT_ROWS // 2 if static(head.shape[1]) >= WIDE_MODEL else LOGIT_ROWS
    return heads.scratch(node, rows, head.dtype)


def _head(op: heads.HeadOp, call: Call) -> Iterator[Launch]:
    for part in heads.steps(op, call):
        if isinstance(part, geometry.GemmArgs):
            yield launches.gemm(part)
        elif isinstance(part, heads.DivergenceArgs):
            arrays = part.logits, part.teacher_logits, part.losses.address
            numbers = map(float, (part.beta, part.softcap, part.teacher_softcap))
            yield per_row("divergence.cu", "divergence", *arrays, part.with_grad, *numbers)
        else:
            vectors = (x.address for x in (part.labels, part.log_probs, part.argmax))
            settings = part.with_grad, float(part.softcap)
            yield per_row("cross_entropy.cu", "cross_entropy", part.logits, *vectors, *settings)


def _pitch(array: Array) -> int:
    return launches.Operand.of(array).pitch if len(array.shape) == 2 and array.size else 0


def _has_c_type(node: Node) -> bool:
    return node.inputs[0].dtype in launches.C_TYPES


KERNELS: dict[type[Op], Kernel] = {
    Map: Kernel(maps.bind_map),
    Reduce: Kernel(_reduce, _has_c_type),
    Matmul: Kernel(matmul.matmul, is_float),
    AddMatmul: Kernel(matmul.matmul, is_float),
    ScaledMatmul: Kernel(matmul.matmul, is_float),
    Padding: Kernel(lambda op, call: ()),
    Gather: Kernel(_gather, _has_c_type),
    RmsNorm: Kernel(_rms_norm, is_float),
    RmsNormBackward: Kernel(_rms_norm_backward, is_float),
    Rope: Kernel(_rope, is_float),
    **dict.fromkeys(heads.OPS, Kernel(_head, is_float, _logits_scratch)),
    **recurrences.KERNELS,
    **experts.KERNELS,
}


class Replay:
    """A program's launches for one size of its inputs. Calling it runs them.

    The first run is eager, which spares a size seen only once any timing or capture, and lets the
    libraries do the setup that capture forbids. So is any run in which the autotuner chooses.
    """

    def __init__(self, autotuner: Autotuner, work: Sequence[Work], captures: bool):
        self._autotuner, self._work, self._captures = autotuner, work, captures
        self._has_run = False
        self._graph: Callable[[], None] | None = None
        self._prepare()

    def __call__(self) -> None:
        autotuner, gpu = self._autotuner, self._autotuner.gpu
        timing = self._awaits_timing and self._has_run and autotuner.has_time()
        if timing or self._awaits_comparison:
            autotuner.run(self._work, timing)
            self._prepare()
        elif self._has_run and self._captures:
            self._graph = self._graph or gpu.capture(self._calls)
            self._graph()
        else:
            gpu.run(self._calls)
        self._has_run = True

    def _prepare(self) -> None:
        are_timed = {item.is_timed for item in self._autotuner.undecided(self._work)}
        self._awaits_timing, self._awaits_comparison = True in are_timed, False in are_timed
        self._calls = self._autotuner.prepared(self._work)
        self._graph = None


class CudaBackend(Backend):
    """The back end for one NVIDIA GPU."""

    micro_tokens, min_micro_tokens = 8192, 2048
    bindings_kept = 64
    has_own_memory = reads_host_memory = needs_self_check = True
    optimizations = (CUBLAS, FUSED_LORA, CUDA_GRAPH)
    collectives_bytes = NCCL_BYTES

    def __init__(self, gpu: Gpu):
        self.gpu = gpu
        self.name = f"cuda:{gpu.index}"
        self._autotuners = cache(self._new_autotuner)
        self._is_checking = False
        attention, has_mma = AttentionKernels(self, gpu), gpu.capability >= launches.AMPERE
        self.allows_empty_seqs = attention.allows_empty_seqs
        fused_lora, skinny = partial(matmul.fused_lora, has_mma), partial(skinny_gemm.bind, has_mma)
        self.kernels = KERNELS | {
            Nf4Linear: Kernel(partial(matmul.nf4_linear, has_mma), is_float, geometry.nf4_scratch),
            FusedLoraMatmul: Kernel(fused_lora, is_float, matmul.lora_scratch),
            SkinnyGemmGroup: Kernel(skinny, scratch=skinny_gemm.scratch),
            **attention.kernels,
            Scatter: Kernel(partial(_scatter, self), is_float),
        }
        self.precisions = (dtypes.bfloat16,) * has_mma + (dtypes.float16, dtypes.float32)

    def bucket(self, size: int) -> int:
        """Round up to one of 16 sizes per doubling, so large batches are at most 6% padding."""
        if size <= 16:
            return 1 << (size - 1).bit_length()
        return round_up(size, max(16, 1 << (size.bit_length() - 5)))

    def record(self, launches: Sequence[Work | matmul.LoraCopy]) -> Callable[[], None]:
        work = matmul.lora_copies_first(launches)
        work = matmul.without_cublas(work) if CUBLAS in self.disabled else work
        return Replay(self.autotuner, work, captures=CUDA_GRAPH not in self.disabled)

    @property
    def autotuner(self) -> Autotuner:
        if self._is_checking:
            return Autotuner(self.gpu, None, timed=False, report=self._report)
        return self._autotuners(not self.deterministic)

    def _new_autotuner(self, timed: bool) -> Autotuner:
        file = cache_folder("cuda") / f"choices-{cache_key(self.versions())}.jsonl"
        return Autotuner(self.gpu, file, timed, self._report)

    def _report(self, kernel: str, choice: Choice) -> None:
        """Record a rejected candidate as a fallback, or fail a self-check if it was wrong."""
        if self._is_checking and not choice.raised:
            raise SelfCheckError(f"in {kernel}, {choice.rejection}")
        self.fallbacks.setdefault(kernel, choice.rejection)

    def versions(self) -> dict[str, str]:
        return self.gpu.versions

    @contextmanager
    def checking(self) -> Iterator[None]:
        self._is_checking = True
        try:
            yield
        finally:
            self._is_checking = False
            self.gpu.reset_peak()

    def collectives(self, group: ProcessGroup) -> Nccl:
        return Nccl(self.gpu, group)

    def allocate(self, nbytes: int) -> Memory:
        address, owner = self.gpu.allocate(nbytes)
        return Memory(self, address, nbytes, owner)

    def allocate_on_host(self, nbytes: int) -> Memory:
        address, owner = self.gpu.allocate_on_host(nbytes)
        return Memory(self, address, nbytes, owner)

    def write(self, array: Array, values: HostArray) -> None:
        dense = np.ascontiguousarray(values, array.dtype).reshape(array.shape)
        self.gpu.upload(array.address, dense, _pitch(array))

    def read(self, array: Array) -> HostArray:
        values = np.empty(array.shape, array.dtype)
        self.gpu.download(array.address, values, _pitch(array))
        return values

    def copy(self, array: Array, source: Array) -> None:
        self.gpu.copy(array.address, source.address, array.size * array.dtype.itemsize)

    def peak_bytes(self) -> int:
        return self.gpu.peak_bytes()

    def available_bytes(self) -> int:
        return self.gpu.available_bytes()

    def overhead(self, programs: Sequence[Graph], sizes: Sizes, host_bytes: int) -> int:
        nodes = [node for graph in programs for node in graph.nodes]
        state = {x for graph in programs for x in graph.state()}
        nbytes = (x.spec.nbytes({}) for x in state)
        rounding = sum(-n % PAGE if n > PAGE // 2 else n for n in nbytes)
        libraries = launches.CONTEXT_BYTES + LIBRARY_BYTES + launches.BLAS_WORKSPACE
        return libraries + rounding + len(nodes) * NODE_BYTES
