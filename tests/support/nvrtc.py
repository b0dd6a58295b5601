"""Compiles CUDA source with NVRTC from its wheel, which needs no GPU."""

import ctypes
from functools import cache
from importlib.metadata import files


@cache
def _library():
    paths = [str(file.locate()) for file in files("nvidia-cuda-nvrtc")]
    ctypes.CDLL(next(path for path in paths if "libnvrtc-builtins.so" in path))
    return ctypes.CDLL(next(path for path in paths if "libnvrtc.so" in path))


def compile_log(source, architecture):
    """The errors and warnings; empty for a clean compilation to machine code."""
    nvrtc, program, size = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    assert not nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None
    )
    options = (ctypes.c_char_p * 2)(b"--std=c++17", f"--gpu-architecture={architecture}".encode())
    status = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return log.value.decode().strip() or (f"status {status}" if status else "")
