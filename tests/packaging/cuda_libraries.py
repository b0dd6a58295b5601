"""Fails unless NVIDIA's libraries load from wheels, as we assume them. See `cuda_extra`."""

import re
import sys
from importlib import import_module
from pathlib import Path

from cuda import pathfinder

from engine.backends.cuda import blas, dnn
from engine.backends.cuda.gpu import cupy
from engine.host.cache import cache_folder

nvrtc, nccl = cupy.cuda.nvrtc.getVersion(), import_module("cupy.cuda.nccl").get_version()
print("NVRTC", nvrtc, "NCCL", nccl, "cuDNN", dnn.cudnn.backend_version())
assert cupy.cuda.driver.get_build_version() // 1000 == 13
assert cupy.cuda.compiler._kernel_cache_backend._cache_dir == str(cache_folder("cuda"))
assert "state" in blas.cublasLt.matmul_heuristic_result_dtype.names

pathfinder.load_nvidia_dynamic_lib("cublasLt")  # as nvmath does, once it has found a driver
mapped = Path("/proc/self/maps").read_text()
cudnn = ["cudnn", "cudnn_graph", "cudnn_heuristic", "cudnn_engines_precompiled"]
for library in ("cudart", "nvrtc", "cublasLt", "nccl", *cudnn):
    paths = set(re.findall(rf"/\S*/lib{library}\.so\S*", mapped))
    if not paths or not all(path.startswith(sys.prefix) for path in paths):
        sys.exit(f"{library} should come from {sys.prefix}, not from {sorted(paths)}")
