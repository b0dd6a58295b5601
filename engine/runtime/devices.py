"""From a device's name to its back end, which is imported only when chosen."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, cast

from engine.backends.cuda import driver
from engine.backends.protocol import Backend
from engine.backends.reference import ReferenceBackend
from engine.errors import InputError


def open_device(name: str) -> Backend:
    """The back end for auto, cpu, cuda, cuda:N or reference. Each device has one."""
    check_name(name)
    if name == "auto":
        return _cuda(0) if driver.device_count() else _cpu()
    if name == "cpu":
        return _cpu()
    if name == "reference":
        return _reference()
    return _cuda(int(name.partition(":")[2] or 0))


@dataclass(frozen=True)
class _AbsentGpu:
    """All that planning asks of a GPU. It is taken to be a recent one."""

    index: int
    capability: int = 90


def device_to_plan_for(name: str) -> Backend:
    """A back end that can plan but not run. For a GPU, neither it nor CuPy need be here."""
    check_name(name)
    if name == "auto" and driver.device_count():
        name = "cuda"
    if not name.startswith("cuda"):
        return open_device(name)
    from engine.backends.cuda.backend import CudaBackend

    return CudaBackend(cast(Any, _AbsentGpu(int(name.partition(":")[2] or 0))))


def check_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|reference|cuda(:[0-9]{1,4})?", name):
        raise InputError(f"unknown device '{name}'; expected auto, cpu, cuda or cuda:N")


@cache
def _reference() -> Backend:
    return ReferenceBackend()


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
        found = f"this machine has {count}" if count else "no NVIDIA GPU with a driver was found"
        raise InputError(f"the device cuda:{index} is not there: {found}")
    try:
        from engine.backends.cuda.backend import CudaBackend
        from engine.backends.cuda.gpu import Gpu
    except ImportError as error:
        raise InputError(
            f"an NVIDIA GPU is here, but the CUDA packages are not ({error}); install them with "
            f'pip install ".[cuda{driver.major_version()}]" in a clone of entrenar, '
            "or choose --device cpu"
        ) from None
    return CudaBackend(Gpu(index))
