"""Every hand-written kernel compiles for each GPU generation that it has a path for.

The generated ones are compiled as they are launched, by the tests on the "emulated" device.
"""

import itertools
from pathlib import Path

import pytest

from engine.backends.cuda import launches, skinny_gemm
from engine.backends.cuda.backend import CudaBackend
from engine.graph import dtypes
from engine.ops.rotary import Rope
from engine.runtime.devices import AbsentGpu, planning_device
from tests.benchmarks import gpu_kernels, shapes
from tests.support import nvrtc

pytest.importorskip("nvidia", reason="needs the NVRTC wheel")

FILES = sorted(path.name for path in Path(launches.__file__).with_name("kernels").glob("*.cu"))


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_compiles_without_a_warning(file, architecture):
    body = launches.kernel_file(file)
    if file == "skinny_gemm.cu":
        body = skinny_gemm.source(
            skinny_gemm.KernelConfig(1, 1, 16, along=True, down=True, resident=2), None
        )
    kinds = itertools.product((1, launches.WIDE), (dtypes.float32, *dtypes.HALVES))
    if "mma.sync" in body:
        if architecture == "sm_75":
            pytest.skip("it is only launched from Ampere on")
        kinds = itertools.product([launches.WIDE], dtypes.HALVES)
    if architecture in ("sm_90", "sm_120"):  # whose source is sm_80's
        kinds = [(launches.WIDE, dtypes.bfloat16)]
    for width, dtype in kinds:
        assert nvrtc.compile_log(launches.program(body, width, dtype), architecture) == ""


def test_a_broken_kernel_would_be_noticed():
    assert "undefined" in nvrtc.compile_log("__global__ void f() { g(); }", "sm_90")


def test_buckets_cover_their_sizes_in_order_with_little_padding():
    buckets = [CudaBackend.bucket(None, size) for size in range(1, 20_000)]
    assert buckets == sorted(buckets)
    assert all(
        size <= bucket <= max(size + 15, size * 1.0625) for size, bucket in enumerate(buckets, 1)
    )


@pytest.mark.parametrize("shape", ["135m", "1b"])
def test_the_benchmarks_hot_ops_have_kernels(recipe, tmp_path, shape):
    model, backend = shapes.save_config(tmp_path / shape, shape), planning_device("cuda")
    job = recipe([{"input_ids": list(range(2048))}], model=str(model))
    _, planner = gpu_kernels.planned(job, backend, None)
    assert not gpu_kernels.fallbacks(planner)
    del backend.kernels[Rope]
    assert gpu_kernels.fallbacks(planner) == {"Rope"}


@pytest.mark.parametrize(("capability", "precision"), [(90, "fp32"), (75, "fp16")])
def test_attention_without_cudnn_takes_memory_in_step_with_the_tokens(
    recipe, tmp_path, capability, precision
):
    model = shapes.save_config(tmp_path / "model", "tiny")

    def activations(tokens):
        job = recipe(
            [{"input_ids": [1] * tokens}],
            model=str(model),
            precision=precision,
            data={"max_length": tokens},
        )
        backend = CudaBackend(AbsentGpu(capability=capability))
        return gpu_kernels.planned(job, backend, None)[1].plan.footprint.activations

    assert activations(8192) < 4.1 * activations(2048)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_its_breakdown_counts_each_launch_of_one_step(recipe, backend, monkeypatch):
    monkeypatch.setattr(backend, "record", backend.record)  # so that it is put back
    job = recipe([{"input_ids": list(range(12))}], precision="bf16")
    planned, clock = gpu_kernels.planned(job, backend, None), itertools.count().__next__
    rows = gpu_kernels.breakdown(*planned, clock, lambda started, ended: ended - started)
    assert {("attention", 2, 2), ("attention backward", 2, 2)} <= set(rows)
