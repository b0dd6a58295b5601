"""Indices hold past 2^31 elements.

A large operand is made on the device, of rows of zeros and then a few random ones. So the last
rows of a result, and any sum over the rows, are what NumPy makes of those few.
"""

from functools import partial

import numpy as np
import pytest

from engine.graph.dtypes import bfloat16
from engine.graph.graph import trace
from engine.graph.shapes import Spec
from engine.ops.indexing import Scatter, take_rows
from engine.ops.norm import RmsNorm, RmsNormBackward
from engine.ops.rotary import rotated
from engine.runtime.program import Program
from tests.support.cuda import on_cuda
from tests.support.programs import relative_error

FEW, HEAD, EPS = 8, 32, 1e-6
ROUNDED_ONCE = 2**-8  # bf16's largest relative error

pytestmark = pytest.mark.parametrize(
    ("device", "zero_rows", "width"),
    [("emulated", 24, 64), on_cuda(2**19 + 24, 2**12)],
    indirect=["device"],
)


def drawn(*shapes, dtype=bfloat16):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


def exact(*arrays):
    return [x.astype(float) for x in arrays]


@pytest.fixture
def last_rows(backend, zero_rows):
    """Of a function's result. It takes the `lengthened` operands, and then the others."""
    picks = np.maximum(np.arange(1 - zero_rows, FEW + 1, dtype=np.int32), 0)

    def run(function, lengthened, *others):
        def on_device(picks, *operands):
            large = [take_rows(x, picks) for x in operands[: len(lengthened)]]
            return [function(*large, *operands[len(lengthened) :])]

        inputs = [picks, *(np.concatenate([np.zeros_like(x[:1]), x]) for x in lengthened), *others]
        program = Program.standalone(
            trace(on_device, [Spec(x.shape, x.dtype) for x in inputs]), backend
        )
        if program.plan.nbytes > 0.85 * backend.available_bytes():
            pytest.skip(f"needs a card with room for {program.plan.nbytes >> 30} GiB and a runtime")
        (result,) = program.run(inputs)
        count = min(FEW, result.shape[0])
        return backend.read(result.narrow(0, result.shape[0] - count, count))

    return run


@pytest.fixture
def places(zero_rows):
    """Of the random rows, backwards."""
    return np.arange(zero_rows + FEW - 1, zero_rows - 1, -1, dtype=np.int32)


def test_a_map_of_dense_arrays(last_rows, width):
    (x,) = drawn((FEW, width))
    np.testing.assert_array_equal(last_rows(lambda x: -2 * x, [x]), -2 * x)


def test_a_map_that_broadcasts(last_rows, width):
    x, column, row = drawn((FEW, width), (FEW, 1), width)
    found = last_rows(lambda x, column, row: x * column + row, [x, column], row)
    x, column, row = exact(x, column, row)
    assert relative_error(found, x * column + row) < 2 * ROUNDED_ONCE


@pytest.mark.parametrize("axis", [0, 1])
def test_sums(last_rows, width, axis):
    (x,) = drawn((FEW, width))
    found = last_rows(lambda x: x.sum(axis, keepdim=True), [x])
    assert relative_error(found, x.astype(float).sum(axis, keepdims=True)) < ROUNDED_ONCE


def test_the_maximum_along_one_long_axis(last_rows, width):
    (x,) = drawn((FEW, width))
    assert last_rows(lambda x: x.flatten().amax(0, keepdim=True), [x]) == x.max()


def test_gather(last_rows, width, places):
    (x,) = drawn((FEW, width))
    np.testing.assert_array_equal(last_rows(take_rows, [x], places), x[::-1])


@pytest.mark.parametrize("way", ["put", "add", "add in order"])
def test_scatter(last_rows, backend, monkeypatch, width, places, way):
    monkeypatch.setattr(backend, "deterministic", way == "add in order")
    table, rows = drawn((FEW, width), (FEW, width))
    found = last_rows(lambda *x: Scatter(add=way != "put")(*x)[0], [table], places, rows)
    np.testing.assert_array_equal(found, rows[::-1] if way == "put" else table + rows[::-1])


def normalized(x):
    scale = ((x * x).mean(1, keepdims=True) + EPS) ** -0.5
    return x * scale, scale


def test_rms_norm(last_rows, width):
    x, gain = drawn((FEW, width), width)
    found = last_rows(lambda *operands: RmsNorm(EPS, 0.0)(*operands)[0], [x], gain)
    x, gain = exact(x, gain)
    assert relative_error(found, normalized(x)[0] * gain) < ROUNDED_ONCE


def test_the_gradient_of_rms_norm(last_rows, width):
    grad, x, gain = drawn((FEW, width), (FEW, width), width)
    found = last_rows(lambda *operands: RmsNormBackward(EPS, 0.0)(*operands)[0], [grad, x], gain)
    grad, x, gain = exact(grad, x, gain)
    (unit, scale), pull = normalized(x), grad * gain
    expected = scale * (pull - unit * (pull * unit).mean(1, keepdims=True))
    assert relative_error(found, expected) < ROUNDED_ONCE


def test_rope(last_rows, width):
    (x,), (angles,) = drawn((FEW, width)), drawn((FEW, HEAD // 2), dtype=np.float32)
    found = last_rows(partial(rotated, head_dim=HEAD), [x, np.cos(angles), np.sin(angles)])
    real, imaginary = np.split(x.astype(float).reshape(FEW, -1, HEAD), 2, axis=2)
    turned = (real + 1j * imaginary) * np.exp(1j * angles[:, None])
    expected = np.concatenate([turned.real, turned.imag], axis=2).reshape(FEW, width)
    assert relative_error(found, expected) < ROUNDED_ONCE


@pytest.mark.parametrize("large", ["factor", "product", "transposed factor"])
def test_matmul(last_rows, width, large):
    wide, thin, weight = drawn((FEW, width), (FEW, FEW), (FEW, width))
    function, lengthened, others = {
        "factor": (lambda x, weight: x @ weight.mT, [wide], [weight]),
        "product": (lambda x, weight: x @ weight, [thin], [weight]),
        "transposed factor": (lambda grad, x: grad.mT @ x, [thin, wide], []),
    }[large]
    expected = function(*exact(*lengthened, *others))
    assert relative_error(last_rows(function, lengthened, *others), expected) < ROUNDED_ONCE
