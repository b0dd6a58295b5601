"""The stage `imports`, which loads all that the other stages will. It needs no card."""

import os
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement

from tests.gpu import figures, kit

# Too large to pack, so the host keeps its own, whatever their versions. They are loaded below.
HOSTS_OWN = {"cuda-toolkit", "nvidia-cudnn-cu13", "nvidia-nccl-cu13"}

LIBRARIES = """
from pathlib import Path
from engine.backends.cuda import dnn, gpu
from cuda import pathfinder
from cupy.cuda import nccl, nvrtc
from nvmath.bindings import cublas, cublasLt
print("NVRTC", nvrtc.getVersion(), "NCCL", nccl.get_version(), "cuDNN", dnn.cudnn.backend_version())
for name in ("cudart", "nvrtc", "cublas", "cublasLt", "cudnn", "nccl"):
    print(path := pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    assert Path(path).resolve().match("site-packages/nvidia/*/lib/*"), "is not from a wheel"
"""
PEERS = "import bitsandbytes, peft, torch._inductor.compile_fx, triton; from mpi4py import MPI"
UNSLOTH = """
import os, torch
if not torch.cuda.is_available():
    os.environ["UNSLOTH_ALLOW_CPU"] = "1"
from unsloth import FastLanguageModel
"""


def versions_suffice():
    declared = map(Requirement, requires("entrenar"))
    needed = [x for x in declared if not x.marker or x.marker.evaluate({"extra": "cuda13"})]
    found = {x: version(x.name) for x in needed if x.name not in HOSTS_OWN}
    figures.record("versions", {x.name: number for x, number in found.items()})
    unmet = [
        f"{x} is not met by {number}" for x, number in found.items() if number not in x.specifier
    ]
    print(*unmet, sep="\n")
    return not unmet


def succeeds(*arguments, site=kit.SITE):
    environment = os.environ | {"PYTHONPATH": str(Path(sys.prefix, site))}
    return not subprocess.run([sys.executable, *arguments], env=environment).returncode


def main():
    results = {
        "requirements": versions_suffice(),
        "CUDA's libraries": succeeds("-c", LIBRARIES),
        "peers": succeeds("-c", PEERS),
        "Unsloth": succeeds("-c", UNSLOTH, site=kit.FOR_UNSLOTH),
        "GPU tests": succeeds(
            "-m", "pytest", "-m", "gpu", "--collect-only", "-q", site=kit.FOR_TESTS
        ),
    }
    figures.record("loaded", results)
    if failed := [name for name, passed in results.items() if not passed]:
        sys.exit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
