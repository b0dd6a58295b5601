"""Asks NVIDIA's driver what is there, without importing CuPy."""

import ctypes
from functools import cache


@cache
def _query(function: str) -> int:
    """The integer that a driver function reports, or 0 where there is no working driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    answer = ctypes.c_int()
    failed = driver.cuInit(0) or getattr(driver, function)(ctypes.byref(answer))
    return 0 if failed else answer.value


def device_count() -> int:
    return _query("cuDeviceGetCount")


def major_version() -> int:
    """The newest CUDA release that both the driver and our extras support."""
    return 13 if _query("cuDriverGetVersion") >= 13000 else 12
