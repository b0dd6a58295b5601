"""Access to one GPU through CuPy, cuBLAS, cuDNN and NCCL."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from importlib import import_module
from typing import Any

from engine.backends.cuda import driver, launches
from engine.backends.cuda.blas import Blas
from engine.backends.cuda.launches import AttentionLaunch, AttentionShape, Gemm, KernelLaunch
from engine.backends.cuda.wheels import import_cupy
from engine.errors import InputError
from engine.graph.dtypes import HostArray
from engine.host.cache import cache_folder

cupy = import_cupy()
runtime = cupy.cuda.runtime

OUT_OF_MEMORY = 2  # the runtime's status


class Gpu:
    """One CUDA device: its memory, compiled kernels and library handles, all on one stream."""

    def __init__(self, index: int):
        driver.require_suited(index, cuda=cupy.cuda.driver.get_build_version() // 1000)
        self.index, self.capability = index, driver.capability(index)
        # cuDNN's attention needs Ampere, and its newer releases do not even start on Volta.
        self._dnn: Any = self.capability >= launches.AMPERE and import_module(f"{__package__}.dnn")
        self.cudnn_version = int(self._dnn.cudnn.backend_version()) if self._dnn else 0
        self.device = cupy.cuda.Device(index)
        self.device.use()
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._free_at_start, self._total = runtime.memGetInfo()
        self._min_free = self._free_at_start
        address, self._blas_workspace = self.allocate(launches.BLAS_WORKSPACE)
        self._blas = Blas(self.stream.ptr, address)
        self._graphs: dict[AttentionShape, tuple[Any, int]] = {}  # each with its workspace's bytes
        self._kernels: dict[tuple[str, str], Any] = {}

    @cached_property
    def versions(self) -> dict[str, str]:
        """The hardware and library versions that results and timings depend on."""
        name = runtime.getDeviceProperties(self.index)["name"].decode()
        versions = {
            "gpu": f"{name}, compute capability {self.capability / 10}",
            "driver": driver.version(),
            "cupy": cupy.__version__,
            "nvrtc": ".".join(map(str, cupy.cuda.nvrtc.getVersion())),
            "cublas": _dotted(self._blas.version),
        }
        if self._dnn:
            versions["cudnn"] = _dotted(self.cudnn_version)
            versions["cudnn_frontend"] = self._dnn.cudnn.__version__
        return versions

    @cached_property
    def _dnn_handle(self) -> Any:
        return self._dnn.create_handle(self.stream.ptr)

    def allocate(self, nbytes: int) -> tuple[int, Any]:
        """Allocate zeroed memory, unpooled, and return its address and the object that owns it."""
        self.device.use()
        try:
            block = cupy.cuda.Memory(max(nbytes, 1))
        except runtime.CUDARuntimeError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            size = f"{nbytes / 2**30:.2f} GiB"
            raise MemoryError(f"cuda:{self.index} cannot allocate {size} more") from None
        runtime.memsetAsync(block.ptr, 0, nbytes, self.stream.ptr)
        self.peak_bytes()
        return block.ptr, block

    def allocate_on_host(self, nbytes: int) -> tuple[int, Any]:
        """Allocate pinned host memory, mapped at an address that kernels can read."""
        self.device.use()
        try:
            block = cupy.cuda.PinnedMemory(nbytes, runtime.hostAllocMapped)
        except runtime.CUDARuntimeError as error:
            raise MemoryError(f"the host cannot pin {nbytes / 2**30:.2f} GiB: {error}") from None
        return block.ptr, block

    def peak_bytes(self) -> int:
        """Return the peak use that the driver reports, libraries and other processes included."""
        self._min_free = min(self._min_free, runtime.memGetInfo()[0])
        return int(self._total - self._min_free)

    def reset_peak(self) -> None:
        self._min_free = self._free_at_start

    def available_bytes(self) -> int:
        return int(launches.CONTEXT_BYTES + self._free_at_start)

    def bus_id(self) -> str:
        return str(self.device.pci_bus_id)

    def nccl(self) -> Any:
        """Return CuPy's NCCL bindings, and select this device, which a new communicator takes."""
        from cupy.cuda import nccl

        if not nccl.available:
            raise InputError("several GPUs need NCCL, which the extras cuda12 and cuda13 install")
        self.device.use()
        return nccl

    def upload(self, address: int, values: HostArray, pitch: int = 0) -> None:
        """Copy `values` to the device. `pitch` is the bytes between rows there, or 0 if dense."""
        # From pageable memory the call returns once the bytes are staged, so `values` may then go.
        self._transfer(address, pitch, values.ctypes.data, 0, values)

    def download(self, address: int, values: HostArray, pitch: int = 0) -> None:
        self._transfer(values.ctypes.data, 0, address, pitch, values)
        self.stream.synchronize()

    def _transfer(self, to: int, to_pitch: int, source: int, pitch: int, like: HostArray) -> None:
        self.device.use()
        how = runtime.memcpyDefault, self.stream.ptr
        if to_pitch or pitch:
            row = like.nbytes // len(like)
            runtime.memcpy2DAsync(to, to_pitch or row, source, pitch or row, row, len(like), *how)
        elif like.nbytes:
            runtime.memcpyAsync(to, source, like.nbytes, *how)

    def copy(self, address: int, source: int, nbytes: int) -> None:
        self.device.use()
        runtime.memcpyAsync(address, source, nbytes, runtime.memcpyDeviceToDevice, self.stream.ptr)

    def prepare(self, launch: launches.Launch) -> Callable[[], None]:
        """Compile whatever the launch needs. The function returned only enqueues it."""
        self.device.use()
        match launch:
            case KernelLaunch(source, name, blocks, threads, arguments):
                if (source, name) not in self._kernels:
                    cache_folder("cuda")  # CuPy writes there, and it may have been deleted
                    module = cupy.RawModule(code=source, options=("--std=c++17",))
                    self._kernels[source, name] = module.get_function(name)
                return partial(self._kernels[source, name], (blocks,), (threads,), arguments)
            case Gemm():
                return self._blas.prepare(launch)
            case AttentionLaunch(shape, addresses, workspace):
                if shape not in self._graphs:
                    graph = self._dnn.AttentionGraph(shape, self._dnn_handle)
                    self._graphs[shape] = graph, graph.build()
                graph, needed = self._graphs[shape]
                launch.require_room(needed)
                return partial(graph.execute, addresses, workspace.address)

    def algorithms(self, gemm: Gemm) -> int:
        self.device.use()
        return self._blas.algorithms(gemm)

    def seconds(self, call: Callable[[], None]) -> float:
        """Return the GPU time of the work that `call` enqueues."""
        self.device.use()
        (started := cupy.cuda.Event()).record(self.stream)
        call()
        (ended := cupy.cuda.Event()).record(self.stream)
        ended.synchronize()
        return float(cupy.cuda.get_elapsed_time(started, ended)) / 1000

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


def _dotted(version: int) -> str:
    """Format a cuBLAS or cuDNN version number, such as 91900, as 9.19.0."""
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
