"""NF4 against bitsandbytes."""

import numpy as np
import pytest
import torch
from bitsandbytes import functional

from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.graph import trace
from engine.graph.shapes import Spec
from engine.models.weight_formats.nf4 import store_in_nf4
from engine.nn.linear import FusedLinear
from engine.runtime.device_runner import DeviceRunner
from engine.runtime.devices import open_device
from engine.runtime.program import Program
from tests.support.models import through_nf4
from tests.support.programs import relative_error, run, with_gradients


def quantized_layer(backend, dtype, **weights):
    columns = next(iter(weights.values())).shape[1]
    layer = FusedLinear(dtype, columns, {name: len(x) for name, x in weights.items()})
    store_in_nf4(layer, 256, list(weights))
    loader = DeviceRunner(backend)
    for name, weight in weights.items():
        layer.format_of(name).load(name, np.split(weight.ravel(), [64]), loader)
    return layer


def weight(rows, columns):
    random = np.random.default_rng(rows)
    return (random.normal(size=(rows, columns)) * random.random((rows, 1))).astype(np.float32)


def test_codes_and_values_are_those_of_bitsandbytes(backend):
    original = weight(300, 128)
    original[5] = 0
    layer = quantized_layer(backend, dtypes.float32, w=original)
    codes, _ = functional.quantize_4bit(torch.tensor(original), quant_type="nf4", blocksize=64)
    stored = layer.format_of("w").matrices["w"].codes.numpy()
    np.testing.assert_array_equal(stored[: len(codes)], codes.ravel())
    (ours,) = run(backend, lambda x: layer(x, None), np.eye(128, dtype=np.float32))
    expected = through_nf4(torch.tensor(original)).numpy()
    np.testing.assert_allclose(ours.T, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(dtypes.float32, 1e-5), (dtypes.bfloat16, 1e-2), (dtypes.float16, 2e-3)],
)
@pytest.mark.parametrize(("tokens", "columns"), [(2, 192), (7, 192), (2, 37)])
def test_products_and_gradients(backend, dtype, tolerance, tokens, columns):
    parts = {"a": weight(99, columns), "b": weight(5, columns)}
    layer = quantized_layer(backend, dtype, **parts)
    x, da, db = (weight(tokens, width).astype(dtype) for width in (columns, 99, 5))
    ours = run(backend, with_gradients(lambda x: layer(x, None), 1), x, da, db)
    a, b = (through_nf4(torch.tensor(part)).numpy() for part in parts.values())
    x, da, db = (values.astype(float) for values in (x, da, db))
    expected = [x @ a.T, x @ b.T, da @ a + db @ b]
    assert max(map(relative_error, ours, expected)) < tolerance


@pytest.mark.parametrize(("tokens", "dequantizes"), [(1, False), (9, True)])
def test_decoding_never_dequantizes(backend, monkeypatch, tokens, dequantizes):
    monkeypatch.setattr(backend, "deterministic", True)  # so that nothing is timed
    if backend is open_device("reference"):
        pytest.skip("the reference expands everything")
    layer = quantized_layer(backend, dtypes.float32, w=weight(64, 64))
    graph = trace(lambda x: layer(x, None), [Spec((tokens, 64), dtypes.float32)])
    program = Program.standalone(graph, backend)
    program(np.ones((tokens, 64)))  # in which CUDA compares its kernel with dequantizing
    program.arena.poison()
    program(np.ones((tokens, 64)))
    (scratch,) = (x for room in program.plan.scratch.values() for x in room)
    array = Array.dense(program.arena.memory, program.plan.offsets[scratch], *scratch.spec)
    assert np.isfinite(backend.read(array)).all() == dequantizes
