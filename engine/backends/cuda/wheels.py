"""Imports of CuPy and cuDNN's front end that use NVIDIA's wheels, not an installed toolkit."""

import ctypes
import os
from pathlib import Path
from typing import Any

from cuda import pathfinder

from engine.host.cache import cache_folder


def import_cupy() -> Any:
    os.environ.setdefault("CUPY_CACHE_DIR", str(cache_folder("cuda")))  # read as it is imported
    import cupy

    return cupy


def import_cudnn() -> Any:
    # cuDNN opens these and its own parts by name, which finds a wheel's only once that is loaded.
    runtime, _, dispatcher = map(_load, ("cudart", "nvrtc", "cudnn"))
    for part in sorted(Path(dispatcher).parent.glob("libcudnn_*.so.9")):
        try:
            ctypes.CDLL(str(part))
        except OSError as error:
            raise ImportError(str(error)) from None
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", runtime)
    # The front end would prefer any cuDNN on this path, however old.
    hidden = {name: os.environ.pop(name) for name in {"LD_LIBRARY_PATH"} & os.environ.keys()}
    try:
        import cudnn
    finally:
        os.environ.update(hidden)
    return cudnn


def _load(library: str) -> str:
    try:
        return str(pathfinder.load_nvidia_dynamic_lib(library).abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise ImportError(f"No library named '{library}'") from None
