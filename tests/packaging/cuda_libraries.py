"""Fails unless each of NVIDIA's libraries loads, and from a wheel. See `cuda_extra`."""

import re
import sys
from pathlib import Path

from cuda import pathfinder
from cupy.cuda import nccl, nvrtc

from engine.backends.cuda.gpu import dnn

print("NVRTC", nvrtc.getVersion(), "NCCL", nccl.get_version(), "cuDNN", dnn.cudnn.backend_version())
pathfinder.load_nvidia_dynamic_lib("cublasLt")  # as nvmath does, once it has found a driver
mapped = Path("/proc/self/maps").read_text()
for library in ("cudart", "nvrtc", "cublasLt", "cudnn", "nccl"):
    paths = set(re.findall(rf"/\S*/lib{library}\.so\S*", mapped))
    if not paths or not all(path.startswith(sys.prefix) for path in paths):
        sys.exit(f"{library} should come from {sys.prefix}, not from {sorted(paths)}")
