"""The encoders of ggml's types, against the gguf package and llama.cpp's own library."""

import ctypes
from pathlib import Path

import gguf
import numpy as np
import pytest

from engine.backends.cpu.quantization import Rows, encode
from engine.formats.gguf.container import Stored
from engine.graph import dtypes
from tests.support import peers

SIMPLE, K_QUANTS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"], ["Q4_K", "Q5_K", "Q6_K"]
SHAPE = (96, 512)
SAMPLES = {
    "normal": lambda random: 0.05 * random.standard_normal(SHAPE),
    "heavy tails": lambda random: 0.02 * random.standard_t(3, SHAPE),
    "uniform": lambda random: random.uniform(-1, 1, SHAPE),
    "uneven columns": lambda random: random.standard_normal(SHAPE) * random.lognormal(size=512),
    "off centre": lambda random: random.standard_normal(SHAPE) + random.normal(0, 2, (96, 1)),
    "tiny": lambda random: 1e-4 * random.standard_normal(SHAPE),
    "sparse": lambda random: np.where(random.random(SHAPE) < 0.3, random.standard_normal(SHAPE), 0),
}


def sample(name):
    return SAMPLES[name](np.random.default_rng(0)).astype(dtypes.bfloat16)


def encoded(values, kind, importance=None):
    (result,) = encode([Rows(values, kind, Stored(values.shape, kind).row_bytes, importance)])
    return result


def errors(data, kind, values):
    decoded = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    return np.square(decoded.astype(np.float64) - values.astype(np.float64))


def by_llama_cpp(values, kind, importance=None):
    libraries = Path(peers.need("llama-quantize")).parents[1].glob("lib/libggml-base.so")
    library = ctypes.CDLL(next(libraries, None) or pytest.skip("needs llama.cpp's libggml-base.so"))
    values = values.astype(np.float32)
    data = np.empty((len(values), Stored(values.shape, kind).row_bytes), np.uint8)
    library.ggml_quantize_chunk(
        gguf.GGMLQuantizationType[kind].value,
        *(x.ctypes.data_as(ctypes.c_void_p) for x in (values, data)),
        *map(ctypes.c_int64, (0, *values.shape)),
        None if importance is None else importance.ctypes.data_as(ctypes.c_void_p),
    )
    return data


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *SIMPLE])
def test_the_simple_types_equal_the_gguf_packages_byte_for_byte(kind):
    exact = np.random.default_rng(0).integers(-16, 17, SHAPE).astype(np.float32)  # many ties
    for values in (*map(sample, SAMPLES), exact, exact / 7):
        expected = gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[kind])
        np.testing.assert_array_equal(encoded(values, kind).data, expected.view(np.uint8))


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("kind", K_QUANTS)
def test_k_quants_are_as_exact_as_llama_cpps(kind, name):
    values = sample(name)
    ours, theirs = (
        errors(x, kind, values) for x in (encoded(values, kind).data, by_llama_cpp(values, kind))
    )
    assert np.sqrt(ours.sum() / theirs.sum()) < 1.02


@pytest.mark.parametrize("kind", [*SIMPLE, *K_QUANTS])
def test_importance_moves_the_error_to_columns_that_matter_less(kind):
    values, importance = (
        sample("normal"),
        np.random.default_rng(1).lognormal(0, 1.5, 512).astype("f"),
    )

    def cost(data):
        return np.sqrt((importance * errors(data, kind, values)).sum())

    ours = cost(encoded(values, kind, importance).data)
    assert ours < 0.95 * cost(encoded(values, kind).data)
    assert ours < 1.02 * cost(by_llama_cpp(values, kind, importance))


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("kind", [*SIMPLE, *K_QUANTS])
def test_the_reported_error_is_the_real_one_even_for_awkward_rows(kind, calibrated):
    importance = np.ones(512, np.float32) if calibrated else None
    spike = np.eye(1, 512, 40)[0]
    for row in (0, 1, -3, 1e-30, 1e-42, 2000 * spike + 1e-3, sample("normal")[0]):
        values = np.broadcast_to(np.float32(row), (2, 512))
        result = encoded(values, kind, importance)
        error, length = errors(result.data, kind, values).sum(), np.square(values, dtype="f8").sum()
        assert result.squared_length == pytest.approx(length, rel=1e-4)
        assert result.squared_error == pytest.approx(error, rel=1e-2, abs=1e-12 * (1 + length))
        assert error <= 0.02 * length + 1e-12
    for bad in (np.nan, np.inf, 1e15):
        result = encoded(np.float32([np.where(spike, bad, 1)]), kind, importance)
        assert not np.isfinite(result.squared_error + result.squared_length)
