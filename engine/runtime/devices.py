"""The choice of a back end by a device's name. A back end is imported only when it is chosen."""

import os
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol, TypeAlias, cast
from weakref import WeakValueDictionary

from engine.backends.cuda import driver
from engine.backends.protocol import Backend
from engine.backends.reference import ReferenceBackend
from engine.backends.webgpu import adapters
from engine.errors import InputError, suggestion
from engine.runtime.device_record import DeviceRecord


class WgpuDevice(Protocol):
    """A `wgpu.GPUDevice` that the caller made."""

    @property
    def queue(self) -> Any: ...


Device: TypeAlias = str | WgpuDevice

DISABLED_KERNELS = "ENTRENAR_DISABLED_KERNELS"
_USER_PREFIX = "webgpu at 0x"  # begins the name of a `WgpuDevice`
_USER_DEVICES = WeakValueDictionary[str, Backend]()
_reference = cache(ReferenceBackend)


def open_device(device: Device) -> Backend:
    """Return the back end for auto, cpu, cuda, webgpu or reference. Each device has only one."""
    if not isinstance(device, str):
        return _user_device(device)
    if device.startswith(_USER_PREFIX):  # from a tensor's copy, which may be in another process
        return _USER_DEVICES.get(device) or _webgpu(0)
    check_name(device)
    kind, _, number = (best_device() if device == "auto" else device).partition(":")
    if kind in ("cuda", "webgpu"):
        return (_cuda if kind == "cuda" else _webgpu)(int(number or 0))
    return _cpu() if kind == "cpu" else _reference()


def device_for_rank(name: str, local_rank: int) -> Backend:
    """Open a rank's device. Without a number, a GPU is chosen by the local rank.

    The rank wraps around, since a launcher may show each rank only its own GPU.
    """
    name = best_device() if name == "auto" else name
    if name in ("cuda", "webgpu") and local_rank:
        count = driver.device_count() if name == "cuda" else adapters.best_count()
        name += f":{local_rank % max(count, 1)}"
    return open_device(name)


def best_device() -> str:
    """Resolve `auto`: never to a software WebGPU adapter, which is far slower than the CPU."""
    return "cuda" if driver.device_count() else "webgpu" if adapters.has_hardware() else "cpu"


@dataclass(frozen=True)
class AbsentGpu:
    """A stand-in with all that planning reads from a GPU: by default, a recent card and cuDNN."""

    index: int = 0
    capability: int = 90
    cudnn_version: int = 92600


def planning_device(name: str) -> Backend:
    """Return a back end for planning only. For CUDA, neither a GPU nor CuPy need be present."""
    check_name(name)
    if name == "auto" and driver.device_count():
        name = "cuda"
    if not name.startswith("cuda"):
        return open_device(name)
    from engine.backends.cuda.backend import CudaBackend

    return CudaBackend(cast(Any, AbsentGpu(int(name.partition(":")[2] or 0))))


def check_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|reference|(cuda|webgpu)(:[0-9]{1,4})?", name):
        names = "auto, cpu, cuda, cuda:N, webgpu or webgpu:N"
        raise InputError(f"unknown device '{name}'; expected {names}")


@cache
def _cpu() -> Backend:
    if find_spec("numba") is None:
        return _reference()
    from engine.backends.cpu.backend import CpuBackend

    return CpuBackend()


@cache
def _cuda(index: int) -> Backend:
    count = driver.device_count()
    if index >= count:
        found = f"this machine has {count}" if count else driver.why_no_device()
        raise InputError(f"the device cuda:{index} is not there: {found}")
    extra = driver.extra_for(index)
    try:
        from engine.backends.cuda.backend import CudaBackend
        from engine.backends.cuda.gpu import Gpu

        return _with_disabled_kernels(CudaBackend(Gpu(index)))
    except ImportError as error:
        problem = f"an NVIDIA GPU is here, but the CUDA packages are not ({error})"
        advice = f'install them with pip install ".[{extra}]" in a clone of entrenar'
        raise InputError(f"{problem}; {advice}, or choose ‹device› cpu") from None


@cache
def _webgpu(index: int) -> Backend:
    return _on_wgpu(adapters.request_device(index), f"webgpu:{index}" if index else "webgpu")


def _user_device(device: WgpuDevice) -> Backend:
    if not hasattr(device, "create_compute_pipeline"):
        raise TypeError(f"a device is a name or a wgpu.GPUDevice, not {device!r}")
    name = f"{_USER_PREFIX}{id(device):x}"
    backend = _USER_DEVICES[name] = _USER_DEVICES.get(name) or _on_wgpu(device, name)
    return backend


def _on_wgpu(device: WgpuDevice, name: str) -> Backend:
    from engine.backends.webgpu.backend import WebGpuBackend

    return _with_disabled_kernels(WebGpuBackend(device, name))


def _with_disabled_kernels(backend: Backend) -> Backend:
    """Disable the kernels that a self-check found wrong, and those that the user names."""
    for name, reason in DeviceRecord(backend).wrong_kernels().items():
        backend.disable(name, reason)
    for name in os.environ.get(DISABLED_KERNELS, "").replace(",", " ").split():
        if name not in backend.tuned():
            hint = suggestion(name, backend.tuned())
            raise InputError(f"{backend.name} has no kernel '{name}'; {hint}", DISABLED_KERNELS)
        backend.disable(name, f"{DISABLED_KERNELS} names it")
    return backend
