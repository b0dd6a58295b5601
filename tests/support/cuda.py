"""Running a test on a GPU, and the same test where there is none."""

import pytest


def on_cuda(*values):
    """A row of parameters that begins with the device."""
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


on_cpu_and_cuda = pytest.mark.parametrize("device", ["cpu", on_cuda()], indirect=True)
