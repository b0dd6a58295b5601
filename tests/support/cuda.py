"""Running a test on a GPU, and the same test where there is none."""

import pytest

from engine.backends.cuda.autotune import Autotuner
from engine.backends.cuda.backend import CudaBackend
from tests.benchmarks.gpu_kernels import label


def on_cuda(*values):
    """A row of parameters that begins with the device."""
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


on_cpu_and_cuda = pytest.mark.parametrize("device", ["cpu", on_cuda()], indirect=True)
on_emulator_and_cuda = pytest.mark.parametrize("device", ["emulated", on_cuda()], indirect=True)


def bytes_in_use():
    from cupy.cuda import runtime

    free, total = runtime.memGetInfo()
    return total - free


class Forced(Autotuner):
    def __init__(self, backend, candidate):
        super().__init__(backend.gpu, None, timed=False, report=backend._report)
        self.forced = candidate

    def candidate(self, item):
        return self.forced if item.is_timed else super().candidate(item)


def force_candidate(monkeypatch, backend, candidate):
    """Wherever several would be timed. Returns the labels of what is launched from then on."""
    kernels, prepare = set(), backend.gpu.prepare

    def noting(launch):
        kernels.add(label(launch))
        return prepare(launch)

    monkeypatch.setattr(backend.gpu, "prepare", noting)
    monkeypatch.setattr(CudaBackend, "autotuner", Forced(backend, candidate))
    monkeypatch.setattr("engine.backends.cuda.skinny_gemm.LEAST_TIMED", 1)
    return kernels
