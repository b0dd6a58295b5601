"""Rounding to 16 bits, against NumPy's conversions."""

import ml_dtypes
import numpy as np
import pytest

from engine.backends.cpu import quantization
from engine.backends.cpu.quantization import narrow
from engine.graph import dtypes

pytestmark = pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
EVERY = np.arange(1 << 16, dtype=np.uint16)


@pytest.fixture(autouse=True, params=[True, False], ids=["f16c", "no f16c"])
def processor(request, monkeypatch):
    monkeypatch.setattr(quantization, "converts_float16", lambda: request.param)


def test_a_value_that_the_type_holds_keeps_its_bits(dtype):
    values = EVERY.view(dtype).astype(np.float32)
    for noise in (None, EVERY * 0, EVERY * 0 + 0xFFFF, EVERY[::-1]):
        found = narrow(values, dtype, noise)
        np.testing.assert_array_equal(np.isnan(found), np.isnan(values))
        np.testing.assert_array_equal(*(x[~np.isnan(values)] for x in (found.view("u2"), EVERY)))


def test_another_becomes_a_neighbour_and_is_right_on_average(dtype):
    info = ml_dtypes.finfo(dtype)
    for low in np.array([0, info.smallest_subnormal, info.smallest_normal, 0.1, 1, 6e4], dtype):
        high = float(np.nextafter(low, dtype.type(np.inf)))
        for share in (2**-9, 0.25, 1 - 2**-9):
            for sign in (1, -1):
                exact = sign * (float(low) + share * (high - float(low)))
                found = narrow(np.full(len(EVERY), exact, np.float32), dtype, EVERY).astype(float)
                assert set(found) == {sign * float(low), sign * high}
                assert found.mean() == exact


def test_the_same_values_overflow_as_when_rounding_to_nearest(dtype):
    largest = np.float32(ml_dtypes.finfo(dtype).max).view(np.uint32)
    values = (largest + EVERY[: 1 << 15].astype(np.uint32) * 2).view(np.float32)
    with np.errstate(over="ignore"):
        expected = values.astype(dtype)
    assert 0 < np.isinf(expected).mean() < 1
    for noise in (0, 0xFFFF):
        found = narrow(values, dtype, np.full(len(values), noise, np.uint16))
        np.testing.assert_array_equal(found, expected)
