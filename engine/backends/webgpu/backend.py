"""The WebGPU back end: the kernel for each op, and access to the device's memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from engine.backends import geometry, heads
from engine.backends.protocol import Backend, Call, Kernel, round_up
from engine.backends.webgpu import adapters, experts, maps, operations, recurrences
from engine.backends.webgpu.gpu import Gpu
from engine.backends.webgpu.shaders import TYPES
from engine.backends.webgpu.work import WORD, Launch
from engine.graph import dtypes
from engine.graph.array import Array, Memory
from engine.graph.dtypes import DType, HostArray
from engine.graph.graph import Graph
from engine.graph.shapes import Sizes
from engine.graph.tensor import Op
from engine.host import resources
from engine.ops.attention import Attention, AttentionBackward
from engine.ops.elementwise import Map
from engine.ops.indexing import Gather, Scatter
from engine.ops.matmul import AddMatmul, Matmul
from engine.ops.nf4 import Nf4Linear
from engine.ops.reduce import Reduce

NODE_BYTES = 512  # of a node's dispatch parameters, in each binding


def _kernels(backend: Backend, is_software: bool) -> dict[type[Op], Kernel]:
    attention_backward = partial(operations.attention_backward, is_software)
    accumulating: dict[type[Op], Kernel] = {
        Reduce: Kernel(operations.reduce),
        Matmul: Kernel(operations.matmul),
        AddMatmul: Kernel(operations.matmul),
        Attention: Kernel(partial(operations.attention, is_software)),
        AttentionBackward: Kernel(attention_backward, scratch=operations.attention_scratch),
        **dict.fromkeys(heads.OPS, Kernel(operations.head, scratch=operations.head_scratch)),
        Nf4Linear: Kernel(operations.nf4_linear, scratch=geometry.nf4_scratch),
        **experts.MATMUL_KERNELS,
    }
    # A split launch would round its partial sums in a 16-bit output.
    in_float32 = partial(geometry.in_float32, copy=maps.copy_launches, upcast_inputs=False)
    return {
        Map: Kernel(maps.bind_map),
        Gather: Kernel(operations.gather),
        Scatter: Kernel(partial(operations.scatter, backend)),
        **recurrences.KERNELS,
        **experts.ROUTING_KERNELS,
        **{op: in_float32(kernel) for op, kernel in accumulating.items()},
    }


class WebGpuBackend(Backend):
    """The back end for one wgpu device."""

    precisions = (dtypes.float32, *dtypes.HALVES)  # as stored; the arithmetic is in float32
    micro_tokens, min_micro_tokens = 1024, 256
    bindings_kept = 32
    needs_self_check = True

    def __init__(self, device: Any, name: str):
        self.name, self.gpu = name, Gpu(device)
        self.hardware = adapters.described(device.adapter)
        self.max_operands = self.gpu.max_bindings
        self._types = {dtype for dtype in TYPES if self.gpu.has_int64 or dtype != dtypes.int64}
        kernels = _kernels(self, adapters.is_software(device.adapter))
        self.kernels = {op: x._replace(bind=partial(self._checked, x)) for op, x in kernels.items()}

    def _checked(self, kernel: Kernel, op: Op, call: Call) -> Iterable[Launch]:
        used: set[DType] = {x.dtype for x in (*call.inputs, *call.outputs)}
        if unknown := (op.types_used(used) if isinstance(op, Map) else used) - self._types:
            feature = f" without the feature {adapters.INT64_FEATURE}"
            reason = f"{(dtype := unknown.pop())}{feature * (dtype == dtypes.int64)}"
            raise NotImplementedError(f"WebGPU cannot compute in {reason}")
        return kernel.bind(op, call)

    def bucket(self, size: int) -> int:
        """Round up to one of only 8 sizes per doubling, as each size needs its own bind groups."""
        if size <= 16:
            return 1 << (size - 1).bit_length()
        return round_up(size, max(16, 1 << (size.bit_length() - 4)))

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return self.gpu.record(launches)

    def versions(self) -> dict[str, str]:
        info = self.gpu.device.adapter.info
        library = f"wgpu {version('wgpu')}"
        return {"gpu": self.hardware, "driver": info["description"], "library": library}

    @contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.gpu.peak = self.gpu.allocated

    def allocate(self, nbytes: int) -> Memory:
        return Memory(self, 0, nbytes, self.gpu.allocate(nbytes))

    def write(self, array: Array, values: HostArray) -> None:
        if array.size:
            dense = np.ascontiguousarray(values, array.dtype).reshape(array.size)
            self.gpu.upload(array.memory.owner, array.offset, dense.view(np.uint8).data)

    def read(self, array: Array) -> HostArray:
        nbytes = array.size * array.dtype.itemsize
        data = self.gpu.download(array.memory.owner, array.offset, nbytes)
        return np.frombuffer(data, array.dtype).reshape(array.shape)

    def copy(self, array: Array, source: Array) -> None:
        """Copy an array, by a kernel unless it is whole words going from one buffer to another."""
        nbytes = array.size * array.dtype.itemsize
        unit = dtypes.uint8 if (nbytes | array.offset | source.offset) % WORD else dtypes.int32
        to, start = array.memory.owner, array.offset
        if unit == dtypes.int32 and to is not source.memory.owner:
            return self.gpu.copy(to, start, source.memory.owner, source.offset, nbytes)
        shape = (nbytes // unit.itemsize,)
        target, origin = (x._replace(dtype=unit).reshape(shape) for x in (array, source))
        self.record(maps.copy_launches(origin, target))()

    def peak_bytes(self) -> int:
        return self.gpu.peak

    def available_bytes(self) -> int | None:
        """Return the host's available memory, or None for a discrete GPU: WebGPU cannot tell."""
        is_discrete = self.gpu.device.adapter.info["adapter_type"] == "DiscreteGPU"
        return None if is_discrete else resources.available_bytes()

    def overhead(self, programs: Sequence[Graph], sizes: Sizes, host_bytes: int) -> int:
        nodes = sum(len(graph.nodes) for graph in programs)
        return nodes * NODE_BYTES * self.bindings_kept + 3 * self.gpu.staging_bytes
