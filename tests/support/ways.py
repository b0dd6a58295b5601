"""Making the CUDA back end take a given way wherever it would time several."""

import pytest

from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.tuning import Choices

on_cuda = pytest.mark.parametrize(
    "device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


class Forced(Choices):
    def __init__(self, gpu, way):
        super().__init__(gpu)
        self.forced, self.kernels = way, set()

    def way(self, name):
        return self.forced

    def prepared(self, work):
        self.kernels |= {x.name for x in self.launches(work) if hasattr(x, "source")}
        return super().prepared(work)


def force(monkeypatch, backend, way):
    """Returns the names of the kernels that are launched from then on."""
    choices = Forced(backend.gpu, way)
    monkeypatch.setattr(CudaBackend, "choices", choices)
    monkeypatch.setattr("engine.backends.cuda.thin.LEAST_TIMED", 1)
    return choices.kernels
