"""Running a test on a GPU, and the same test where there is none."""

import pytest

from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.tuning import Choices


def on_cuda(*values):
    """A row of parameters that begins with the device."""
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


on_cpu_and_cuda = pytest.mark.parametrize("device", ["cpu", on_cuda()], indirect=True)
on_emulator_and_cuda = pytest.mark.parametrize("device", ["emulated", on_cuda()], indirect=True)


def bytes_in_use():
    from cupy.cuda import runtime

    free, total = runtime.memGetInfo()
    return total - free


class Forced(Choices):
    def __init__(self, gpu, way):
        super().__init__(gpu)
        self.forced, self.kernels = way, set()

    def way(self, name):
        return self.forced

    def prepared(self, work):
        self.kernels |= {x.name for x in self.launches(work) if hasattr(x, "source")}
        return super().prepared(work)


def force_way(monkeypatch, backend, way):
    """Wherever several would be timed. Returns the names of the kernels launched from then on."""
    choices = Forced(backend.gpu, way)
    monkeypatch.setattr(CudaBackend, "choices", choices)
    monkeypatch.setattr("engine.backends.cuda.thin.LEAST_TIMED", 1)
    return choices.kernels
