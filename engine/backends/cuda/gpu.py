"""One GPU, through CuPy, cuBLAS, cuDNN and NCCL. All its work goes to one stream."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from nvmath.bindings import cublas

from engine.backends.cuda import dnn
from engine.backends.cuda.launches import (
    BLAS_WORKSPACE,
    CONTEXT_BYTES,
    AttentionLaunch,
    AttentionShape,
    Gemm,
    KernelLaunch,
    Launch,
)
from engine.cache import cache_folder
from engine.errors import InputError
from engine.graph.dtypes import HostArray

COMPUTE_32F, DEFAULT_ALGORITHM, OUT_OF_MEMORY = 68, -1, 2  # cuBLAS's and the runtime's constants
ZERO, ONE = np.zeros(1, np.float32), np.ones(1, np.float32)


class Gpu:
    def __init__(self, index: int):
        os.environ.setdefault("CUPY_CACHE_DIR", str(cache_folder("cuda")))
        self.index = index
        self.device = cupy.cuda.Device(index)
        self.device.use()
        self.capability = int(self.device.compute_capability)
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._free_at_start, self._total = runtime.memGetInfo()
        self._least_free = self._free_at_start
        # CuPy refuses its own cuBLAS calls during capture. These, with a fixed workspace, capture.
        self._blas = cublas.create()
        address, self._blas_workspace = self.allocate(BLAS_WORKSPACE)
        cublas.set_stream(self._blas, self.stream.ptr)
        cublas.set_workspace(self._blas, address, BLAS_WORKSPACE)
        self._dnn = dnn.create_handle(self.stream.ptr)
        self._graphs: dict[AttentionShape, tuple[dnn.AttentionGraph, int]] = {}
        self._workspaces: list[Any] = []  # growing; captured graphs still point at the older ones
        self._kernels: dict[tuple[str, str], Any] = {}

    def allocate(self, nbytes: int) -> tuple[int, Any]:
        """The address of new zeros, and the object that owns them. Nothing is pooled."""
        self.device.use()
        try:
            block = cupy.cuda.Memory(max(nbytes, 1))
        except runtime.CUDARuntimeError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            raise MemoryError(
                f"cuda:{self.index} has no room for {nbytes / 2**30:.2f} GiB more"
            ) from None
        runtime.memsetAsync(block.ptr, 0, nbytes, self.stream.ptr)
        self.peak_bytes()
        return block.ptr, block

    def peak_bytes(self) -> int:
        """The driver's figure for the card, so it includes the libraries and other processes."""
        self._least_free = min(self._least_free, runtime.memGetInfo()[0])
        return int(self._total - self._least_free)

    def available_bytes(self) -> int:
        return int(CONTEXT_BYTES + self._free_at_start)

    def bus_id(self) -> str:
        return str(self.device.pci_bus_id)

    def nccl(self) -> Any:
        """CuPy's bindings, which load the library. A communicator takes the current device."""
        from cupy.cuda import nccl

        if not nccl.available:
            raise InputError("several GPUs need NCCL, which the extras cuda12 and cuda13 install")
        self.device.use()
        return nccl

    def upload(self, address: int, values: HostArray) -> None:
        # From pageable memory the call returns once the bytes are staged, so `values` may then go.
        self.device.use()
        runtime.memcpyAsync(
            address, values.ctypes.data, values.nbytes, runtime.memcpyHostToDevice, self.stream.ptr
        )

    def download(self, address: int, values: HostArray) -> None:
        self.device.use()
        runtime.memcpyAsync(
            values.ctypes.data, address, values.nbytes, runtime.memcpyDeviceToHost, self.stream.ptr
        )
        self.stream.synchronize()

    def copy(self, address: int, source: int, nbytes: int) -> None:
        self.device.use()
        runtime.memcpyAsync(address, source, nbytes, runtime.memcpyDeviceToDevice, self.stream.ptr)

    def prepare(self, launch: Launch) -> Callable[[], None]:
        """Compile whatever the launch needs. The function returned only enqueues it."""
        self.device.use()
        match launch:
            case KernelLaunch(source, name, blocks, threads, arguments):
                if (source, name) not in self._kernels:
                    module = cupy.RawModule(code=source, options=("--std=c++17",))
                    self._kernels[source, name] = module.get_function(name)
                return partial(self._kernels[source, name], (blocks,), (threads,), arguments)
            case Gemm(transpose_a, transpose_b, m, n, k, a, b, c, accumulate):
                alpha, beta = ONE.ctypes.data, (ONE if accumulate else ZERO).ctypes.data
                product = (int(transpose_a), int(transpose_b), m, n, k, alpha, *a, *b, beta, *c)
                return partial(cublas.gemm_ex, self._blas, *product, COMPUTE_32F, DEFAULT_ALGORITHM)
            case AttentionLaunch(shape, addresses):
                if shape not in self._graphs:
                    graph = dnn.AttentionGraph(shape, self._dnn)
                    self._graphs[shape] = graph, self._workspace(graph.build())
                graph, workspace = self._graphs[shape]
                return partial(graph.execute, addresses, workspace)

    def run(self, calls: Sequence[Callable[[], None]]) -> None:
        with self.device, self.stream:
            for call in calls:
                call()

    def capture(self, calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """Record `calls` as a CUDA graph, without running them."""
        with self.device:
            self.stream.begin_capture()
            try:
                self.run(calls)
            finally:
                graph = self.stream.end_capture()
        return partial(self.run, [partial(graph.launch, self.stream)])

    def _workspace(self, nbytes: int) -> int:
        if not self._workspaces or self._workspaces[-1].size < nbytes:
            self._workspaces.append(self.allocate(nbytes)[1])
        return int(self._workspaces[-1].ptr)
