"""Asks NVIDIA's driver what is there, without importing CuPy."""

import ctypes
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from engine.errors import InputError

LEAST_CAPABILITY = {12: 70, 13: 75}  # of a card, for each CUDA release that has an extra
CAPABILITY_MAJOR, CAPABILITY_MINOR, NO_DEVICE = 75, 76, 100  # the driver's constants


@cache
def _driver() -> tuple[ctypes.CDLL | None, int]:
    """The library, if it is installed, and the status with which it started."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None, NO_DEVICE
    return library, library.cuInit(0)


def _query(function: str, *arguments: int) -> int:
    """The integer that a driver function reports, or 0 where there is no working driver."""
    (library, status), answer = _driver(), ctypes.c_int()
    failed = status or getattr(library, function)(ctypes.byref(answer), *arguments)
    return 0 if failed else answer.value


def device_count() -> int:
    return _query("cuDeviceGetCount")


def is_broken() -> bool:
    """Whether a driver is installed that cannot start, for another reason than having no card."""
    return _driver()[1] not in (0, NO_DEVICE)


def why_none() -> str:
    """Why `device_count` is 0."""
    if is_broken():
        advice = "see that nvidia-smi works, which after an upgrade may take a restart"
        return f"NVIDIA's driver cannot start (cuInit gave error {_driver()[1]}); {advice}"
    return "no NVIDIA GPU with a driver was found"


def capability(index: int) -> int:
    """A card's compute capability, such as 86 for 8.6."""
    device, attributes = _query("cuDeviceGet", index), (CAPABILITY_MAJOR, CAPABILITY_MINOR)
    major, minor = (_query("cuDeviceGetAttribute", x, device) for x in attributes)
    return 10 * major + minor


def version() -> str:
    """The driver's own, where Linux tells it, and the newest CUDA that it supports."""
    major, rest = divmod(_query("cuDriverGetVersion"), 1000)
    own = "unknown"
    with suppress(OSError, IndexError):
        own = re.findall(r" (\d+\.[\d.]+) ", Path("/proc/driver/nvidia/version").read_text())[0]
    return f"{own}, for CUDA {major}.{rest // 10}"


def extra_for(index: int) -> str:
    """The newest of our extras that both the driver and this card support."""
    return f"cuda{max(_suited_releases(index))}"


def require_suited(index: int, cuda: int) -> None:
    """Refuse packages of a CUDA release that the driver or this card does not support."""
    if cuda not in _suited_releases(index):
        is_too_old = capability(index) < LEAST_CAPABILITY.get(cuda, 0)
        raise InputError(
            f"the packages are for CUDA {cuda}, which this {'card' if is_too_old else 'driver'} "
            f'does not support; in a new environment, pip install ".[{extra_for(index)}]"'
        )


def _suited_releases(index: int) -> list[int]:
    card, newest = capability(index), _query("cuDriverGetVersion") // 1000
    if card < (least := min(LEAST_CAPABILITY.values())):
        raise InputError(
            f"cuda:{index} has compute capability {card / 10}, and CUDA needs {least / 10} or "
            "more; choose --device webgpu or --device cpu"
        )
    if newest < min(LEAST_CAPABILITY):
        raise InputError(
            f"NVIDIA's driver is for CUDA {newest}, and {min(LEAST_CAPABILITY)} is the oldest that "
            "entrenar supports; upgrade the driver, or choose --device cpu"
        )
    return [cuda for cuda, least in LEAST_CAPABILITY.items() if cuda <= newest and card >= least]
