"""Every hand-written kernel compiles for each GPU generation that it has a path for.

The generated ones are compiled as they are launched, by the tests on the "emulated" device.
"""

from pathlib import Path

import pytest

from engine.backends.cuda import launches
from engine.backends.cuda.backend import CudaBackend
from engine.graph import dtypes
from tests.support import nvrtc

pytest.importorskip("nvidia", reason="needs the NVRTC wheel")

FILES = sorted(path.name for path in Path(launches.__file__).with_name("kernels").glob("*.cu"))


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_compiles_without_a_warning(file, architecture):
    for dtype in (dtypes.float32, *dtypes.HALVES):
        for width in (1, launches.WIDE):
            source = launches.program(launches.kernel_file(file), width, dtype)
            assert nvrtc.compile_log(source, architecture) == ""


def test_a_broken_kernel_would_be_noticed():
    assert "undefined" in nvrtc.compile_log("__global__ void f() { g(); }", "sm_90")


def test_buckets_cover_their_sizes_in_order_with_little_padding():
    buckets = [CudaBackend.bucket(None, size) for size in range(1, 20_000)]
    assert buckets == sorted(buckets)
    assert all(
        size <= bucket <= max(size + 15, size * 1.0625) for size, bucket in enumerate(buckets, 1)
    )
