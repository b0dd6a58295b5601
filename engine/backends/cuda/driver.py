"""Queries to NVIDIA's driver about its GPUs and version, made without importing CuPy."""

import ctypes
from functools import cache

from engine.errors import InputError
from engine.host.hardware import nvidia_driver_release

MIN_CAPABILITY = {12: 70, 13: 75}  # of a GPU, for each CUDA release that has an extra
CAPABILITY_MAJOR, CAPABILITY_MINOR, NO_DEVICE = 75, 76, 100  # the driver's constants


@cache
def _driver() -> tuple[ctypes.CDLL | None, int]:
    """Return the driver's library, if it is installed, and the status of `cuInit`."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None, NO_DEVICE
    return library, library.cuInit(0)


def _query(function: str, *arguments: int) -> int:
    """Return the integer that a driver function reports, or 0 if there is no working driver."""
    (library, status), answer = _driver(), ctypes.c_int()
    failed = status or getattr(library, function)(ctypes.byref(answer), *arguments)
    return 0 if failed else answer.value


def device_count() -> int:
    return _query("cuDeviceGetCount")


def is_broken() -> bool:
    """Return whether a driver is installed but fails to start, other than for lack of a GPU."""
    return _driver()[1] not in (0, NO_DEVICE)


def why_no_device() -> str:
    """Return a message that explains why no GPU was found."""
    if is_broken():
        advice = "see that nvidia-smi works, which after an upgrade may take a restart"
        return f"NVIDIA's driver cannot start (cuInit gave error {_driver()[1]}); {advice}"
    return "no NVIDIA GPU with a driver was found"


def capability(index: int) -> int:
    """Return a GPU's compute capability, such as 86 for 8.6."""
    device, attributes = _query("cuDeviceGet", index), (CAPABILITY_MAJOR, CAPABILITY_MINOR)
    major, minor = (_query("cuDeviceGetAttribute", x, device) for x in attributes)
    return 10 * major + minor


def version() -> str:
    """Return the driver's version, where Linux reports it, and the newest CUDA that it supports."""
    major, rest = divmod(_query("cuDriverGetVersion"), 1000)
    return f"{nvidia_driver_release() or 'unknown'}, for CUDA {major}.{rest // 10}"


def extra_for(index: int) -> str:
    """Return the newest of our pip extras that both the driver and this GPU support."""
    return f"cuda{max(_supported_releases(index))}"


def require_suited(index: int, cuda: int) -> None:
    """Raise if the driver or this GPU does not support the installed packages' CUDA release."""
    if cuda not in _supported_releases(index):
        is_too_old = capability(index) < MIN_CAPABILITY.get(cuda, 0)
        raise InputError(
            f"the packages are for CUDA {cuda}, which this {'card' if is_too_old else 'driver'} "
            f'does not support; in a new environment, pip install ".[{extra_for(index)}]"'
        )


def _supported_releases(index: int) -> list[int]:
    card, newest = capability(index), _query("cuDriverGetVersion") // 1000
    if card < (minimum := min(MIN_CAPABILITY.values())):
        raise InputError(
            f"cuda:{index} has compute capability {card / 10}, and CUDA needs {minimum / 10} or "
            "more; choose ‹device› webgpu or ‹device› cpu"
        )
    if newest < min(MIN_CAPABILITY):
        raise InputError(
            f"NVIDIA's driver is for CUDA {newest}, and {min(MIN_CAPABILITY)} is the oldest that "
            "entrenar supports; upgrade the driver, or choose ‹device› cpu"
        )
    return [cuda for cuda, minimum in MIN_CAPABILITY.items() if cuda <= newest and card >= minimum]
