"""Our CUDA kernels, compiled by NVRTC for its errors, and by g++ to run (see cuda_on_cpu.h)."""

import ctypes
import hashlib
import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from engine.formats.files import atomic_write
from engine.host.cache import cache_folder
from tests.support import nvrtc

HEADER = Path(__file__).with_name("cuda_on_cpu.h")
# A misaligned access is an error on a GPU, so it is made one here.
COMPILER = [
    "g++",
    "-std=c++17",
    "-fPIC",
    "-pipe",
    "-fno-threadsafe-statics",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
]


def _cached(source, suffix):
    name = hashlib.sha256(HEADER.read_bytes() + f"{COMPILER}{source}".encode()).hexdigest()
    return cache_folder("emulated") / f"{name}{suffix}"


@cache
def precompiled_header():
    """The name to include. Parsing the header would take most of each kernel's compile time."""
    version = subprocess.check_output(["g++", "--version"], text=True)
    if not (compiled := _cached(version, ".h.gch")).exists():
        with atomic_write(compiled) as draft:
            subprocess.run([*COMPILER, "-xc++-header", HEADER, "-o", draft], check=True)
    return compiled.with_suffix("")


@cache
def compile_both_ways(source):
    if not (library := _cached(source, ".so")).exists():
        assert nvrtc.compile_log(source, "sm_90") == "", source
        entries = "".join(
            f'extern "C" auto run_{name}(int b, int t, bool s, void** a, size_t* z, int n) '
            f"{{ return run_grid({name}, b, t, s, a, z, n); }}\n"
            for name in re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", source)
        )
        command = [*COMPILER, "-shared", "-include", precompiled_header(), "-xc++"]
        with atomic_write(library) as draft:
            linking = ["-nodefaultlibs", "-lgcc", "-o", draft]  # this process has the others
            subprocess.run([*command, "-", *linking], input=source + entries, text=True, check=True)
    return ctypes.CDLL(library)


def run_kernel(card, launch):
    values = [np.asarray(value) for value in launch.arguments]
    assert 0 < launch.blocks < 2**31
    assert launch.threads in range(32, 1025, 32)
    assert all(value.size == 1 for value in values), "CuPy passes nothing larger by value"
    assert sum(value.nbytes for value in values) <= 4096
    body = launch.source.partition(" T;\n")[2]
    assert card.capability >= 80 or "mma.sync" not in body
    function = getattr(compile_both_ways(launch.source), f"run_{launch.name}")
    function.restype = ctypes.c_char_p
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    sizes = (ctypes.c_size_t * len(values))(*(value.nbytes for value in values))
    barriers = bool(re.search("across_|_sync|mma", body))
    problem = function(launch.blocks, launch.threads, barriers, pointers, sizes, len(values))
    assert not problem, f"{launch.name}: {problem.decode()}"
