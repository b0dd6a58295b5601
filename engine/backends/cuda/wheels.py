"""cuDNN's front end, bound to the libraries in NVIDIA's wheels, whatever toolkit is installed."""

import os
from typing import Any

from cuda import pathfinder


def import_cudnn() -> Any:
    # cuDNN opens these by name, which finds a wheel's only once that is loaded.
    runtime, *_ = map(_load, ("cudart", "nvrtc", "cudnn"))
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
