"""A stand-in for `engine.backends.cuda.gpu.Gpu` that lets the CUDA back end be tested without one.

The modules in `emulator` run our kernels as C++, and play cuBLAS, cuDNN and NCCL from the very
arguments that those would get. Each asserts the constraints that its library states.
"""

import ctypes
from functools import partial
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

from engine.backends.cuda.launches import AttentionLaunch, Gemm, KernelLaunch
from tests.support.emulator import cudnn
from tests.support.emulator.cublas import run_gemm
from tests.support.emulator.kernels import run_kernel
from tests.support.emulator.memory import like
from tests.support.emulator.nccl import STREAM, EmulatedNccl


class EmulatedGpu:
    stream, nccl = SimpleNamespace(ptr=STREAM), EmulatedNccl
    runners: ClassVar = {
        KernelLaunch: run_kernel,
        Gemm: run_gemm,
        AttentionLaunch: cudnn.run_attention,
    }

    def __init__(self, index=0, capability=90, cudnn_version=92600):
        self.index, self.capability, self.cudnn_version = index, capability, cudnn_version
        self.versions = {"gpu": f"an emulator of sm_{capability}", "cudnn": str(cudnn_version)}

    def bus_id(self):
        return f"0000:{self.index:02}:00.0"

    def allocate(self, nbytes):
        block = np.zeros(nbytes + 256, np.uint8)
        return block.ctypes.data + -block.ctypes.data % 256, block

    allocate_on_host = allocate

    def upload(self, address, values, pitch=0):
        like(address, values, pitch)[...] = values

    def download(self, address, values, pitch=0):
        values[...] = like(address, values, pitch)

    def copy(self, address, source, nbytes):
        assert abs(address - source) >= nbytes, "cudaMemcpy's ranges may not overlap"
        ctypes.memmove(address, source, nbytes)

    def prepare(self, launch):
        if isinstance(launch, AttentionLaunch):
            launch.require_room(cudnn.build(self, launch.shape))
        return partial(self.runners[type(launch)], self, launch)

    def algorithms(self, gemm):
        return 3

    def seconds(self, call):
        call()
        return 1.0

    def run(self, calls):
        with np.errstate(all="ignore"):
            for call in calls:
                call()

    def capture(self, calls):
        return partial(self.run, calls)

    def peak_bytes(self):
        return 0

    def reset_peak(self):
        pass

    def available_bytes(self):
        return 80 << 30
