"""What the operating system says about the processor and the GPUs."""

import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

GPU_FILES = ("dri/renderD*", "nvidia[0-9]*", "dxg")  # on Linux, a GPU has one of these in /dev


def processor_name() -> str:
    return _found(r"model name\s*: (.+)", "/proc/cpuinfo") or platform.machine()


def nvidia_driver_release() -> str | None:
    return _found(r" (\d+\.[\d.]+) ", "/proc/driver/nvidia/version")


def may_have_gpu() -> bool:
    """Return False if the machine certainly has no GPU, without loading a driver."""
    return sys.platform != "linux" or any(any(Path("/dev").glob(x)) for x in GPU_FILES)


def _found(pattern: str, file: str) -> str | None:
    with suppress(OSError, IndexError):
        return str(re.findall(pattern, Path(file).read_text())[0])
    return None
