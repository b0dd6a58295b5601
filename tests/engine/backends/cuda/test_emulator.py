"""The emulator shows a kernel's races: taking any barrier away changes a result."""

import re
from pathlib import Path

import numpy as np
import pytest

from engine.backends.cuda import launches
from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.launches import KernelLaunch
from engine.graph.dtypes import bfloat16, float32
from engine.nn.lora import LoraConfig
from tests.engine.backends.cuda import test_fused_lora
from tests.engine.ops import test_ops
from tests.support.cuda import force_candidate
from tests.support.emulated_gpu import EmulatedGpu
from tests.support.op_table import Case, attention_case, either

pytestmark = pytest.mark.usefixtures("emulator")

BARRIER = "__syncthreads();"
KERNELS = Path(launches.__file__).with_name("kernels")


def attention(backend, monkeypatch):
    test_ops.check(attention_case(1, 1, 40, (70, 70)), backend, float32, 1e-5)


def matmul(backend, monkeypatch):
    backend.disable("cublas", "")
    test_ops.check(Case([(20, 40), (40, 17)], lambda a, b: a @ b), backend, float32, 1e-5)


def wide_norm(backend, monkeypatch):
    case = either([(3, 800), (800,)], lambda f, x, gain: f.rms_norm(x, [800], gain, 1e-6))
    test_ops.check(case, backend, float32, 1e-5)


def thin_products(backend, monkeypatch):
    force_candidate(monkeypatch, backend, 1)
    settings = LoraConfig(8, 8, test_fused_lora.PARTS)
    test_fused_lora.check(backend, bfloat16, 4200, 32, 256, settings)


CHECKS = {
    "attention.cu": attention,
    "common.cuh": wide_norm,
    "matmul.cuh": matmul,
    "tiles.cuh": thin_products,
}


class WithoutBarrier(EmulatedGpu):
    def __init__(self, text, start):
        super().__init__()
        self.whole, self.cut = text, text[:start] + text[start + len(BARRIER) :]

    def prepare(self, launch):
        if isinstance(launch, KernelLaunch):
            launch = launch._replace(source=launch.source.replace(self.whole, self.cut))
        return super().prepare(launch)


@pytest.mark.parametrize("file", CHECKS)
def test_the_checks_pass_with_every_barrier(file, monkeypatch):
    CHECKS[file](CudaBackend(EmulatedGpu()), monkeypatch)


@pytest.mark.parametrize(
    ("file", "start"),
    [
        (x.name, y.start())
        for x in sorted(KERNELS.iterdir())
        for y in re.finditer(re.escape(BARRIER), x.read_text())
    ],
)
def test_a_missing_barrier_fails_its_check(file, start, monkeypatch):
    backend = CudaBackend(WithoutBarrier((KERNELS / file).read_text(), start))
    with pytest.raises(AssertionError):
        CHECKS[file](backend, monkeypatch)


def test_a_shuffle_that_only_some_lanes_reach_is_refused():
    body = (
        'extern "C" __global__ void f(float* x) { if (threadIdx.x) *x = across_warp(1.f, Sum()); }'
    )
    gpu = EmulatedGpu()
    address, _owner = gpu.allocate(4)
    launch = KernelLaunch(launches.program(body, 1), "f", 1, 32, (np.int64(address),))
    with pytest.raises(AssertionError, match="only some lanes"):
        gpu.prepare(launch)()
