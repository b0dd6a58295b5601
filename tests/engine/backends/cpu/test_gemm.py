"""The CPU's matmul kernels against NumPy, on each instruction set that this machine can run."""

import numpy as np
import pytest

from engine.backends.cpu import autotune, instruction_sets, matmul
from engine.backends.cpu.backend import CpuBackend
from engine.backends.reference import ReferenceBackend
from engine.graph.dtypes import bfloat16, float16, float32
from engine.models.weight_formats.int8 import Int8
from engine.models.weight_formats.packed import Packed
from engine.nn.adapters import attach
from engine.nn.layer import Layer
from engine.nn.linear import FusedLinear
from engine.nn.lora import LoraConfig
from engine.nn.storage import fill_slot
from engine.ops.matmul import add_matmul
from engine.runtime.device_runner import DeviceRunner
from tests.support.programs import relative_error, run, with_gradients

pytestmark = pytest.mark.slow
NAMES = [x.name for x in instruction_sets.INSTRUCTION_SETS]
# The tokens, each matrix's rows, and the columns: ragged everywhere, and deeper than one block.
SHAPES = [(1, (64,), 64), (7, (70, 5, 130), 37), (47, (129, 64), 850), (35, (900,), 129)]


@pytest.fixture
def cpu(request, monkeypatch):
    """The CPU back end, forced to an instruction set, to the BLAS, or replaced by the reference."""
    if request.param == "reference":
        yield ReferenceBackend()
        return
    if request.param == "blas":
        monkeypatch.setattr(matmul, "LEAST_TIMED", 1)
    elif request.param in instruction_sets.supported():
        monkeypatch.setenv(instruction_sets.CAPABILITY, request.param)
    else:
        pytest.skip(f"this CPU lacks {request.param}")
    choice = autotune.BLAS if request.param == "blas" else autotune.OURS
    monkeypatch.setattr(autotune, "fastest", lambda shape: choice)
    instruction_sets.instruction_set.cache_clear()
    yield (backend := CpuBackend())
    instruction_sets.instruction_set.cache_clear()
    assert set(backend.kernel_choices.values()) <= {choice}


every_path = pytest.mark.parametrize("cpu", [*NAMES, "blas", "reference"], indirect=True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


class Adapted(Layer):
    """A layer in a format, with LoRA on all of its matrices but the second."""

    def __init__(self, backend, weights, make_format, rank=0, dtype=float32):
        names, columns = [f"w{i}" for i in range(len(weights))], weights[0].shape[1]
        self.layer = FusedLinear(dtype, columns, dict(zip(names, map(len, weights), strict=True)))
        stored = make_format(self.layer.parts, columns)
        self.layer.formats, self.updates = (
            (stored,),
            {x: np.zeros(y.shape) for x, y in zip(names, weights, strict=True)},
        )
        for name, weight in zip(names, weights, strict=True):
            stored.load(name, np.array_split(weight, 3), DeviceRunner(backend))
        targets = tuple(x for x in names if x != "w1") if rank else ()
        slots = attach(self, LoraConfig(rank, 2 * rank, targets))
        values = {
            x: (normal(*y.shape, seed=i) / 8).astype(dtype)
            for i, (x, y) in enumerate(slots.items())
        }
        for name, slot in slots.items():
            fill_slot(slot, [values[name]], backend)
        for x in targets:
            b, a = (values[f"{x}.lora_{factor}.weight"].astype(float) for factor in "BA")
            self.updates[x] = 2 * b @ a

    def check(self, backend, tokens, weights, product, tolerance, dtype=float32):
        x = normal(tokens, weights[0].shape[1]).astype(dtype)
        grads = [normal(tokens, len(weight), seed=1).astype(dtype) for weight in weights]
        ours = run(backend, with_gradients(lambda x: self.layer(x, None), 1), x, *grads)
        x, grads, weights = (
            x.astype(float),
            *([y.astype(float) for y in ys] for ys in (grads, weights)),
        )
        parts = list(zip(weights, self.updates.values(), grads, strict=True))
        expected = [product(x, w) + x @ update.T for w, update, _ in parts]
        expected.append(sum(product(grad, w.T) + grad @ update for w, update, grad in parts))
        assert max(map(relative_error, ours, expected)) < tolerance


def exact(x, weight):
    return x @ weight.T


def in_int8(levels):
    """x W' with both rotated and rounded, as the definition has it, in float64."""
    hadamard = np.ones((1, 1))
    while len(hadamard) < 64:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard) / 2**0.5

    def rounded(x, levels):
        x = np.pad(x, ((0, 0), (0, -x.shape[1] % 64)))
        x = (x.reshape(-1, 64) @ hadamard).reshape(x.shape)
        scales = np.abs(x).max(1, keepdims=True) / levels
        return np.round(x / scales) * scales

    return lambda x, weight: rounded(x, 127) @ rounded(weight, levels).T


@every_path
def test_packed_weights_with_lora(cpu):
    for tokens, rows, columns in SHAPES:
        weights = [normal(n, columns).astype(bfloat16) for n in rows]
        layer = Adapted(cpu, weights, lambda *x: Packed(*x, bfloat16), rank=5)
        layer.check(cpu, tokens, weights, exact, 1e-6)


@pytest.mark.parametrize("cpu", ["default", "blas"], indirect=True)
@pytest.mark.parametrize(
    ("stored", "dtype", "tolerance"),
    [(float32, float32, 1e-6), (float16, float32, 1e-6), (bfloat16, bfloat16, 6e-3)],
)
def test_packed_weights_in_other_types(cpu, stored, dtype, tolerance):
    weights = [normal(n, 150).astype(stored) for n in (70, 33)]
    layer = Adapted(cpu, weights, lambda *x: Packed(*x, stored), dtype=dtype)
    layer.check(cpu, 41, weights, exact, tolerance, dtype)


@every_path
def test_int8_is_the_product_of_the_rounded_operands(cpu):
    """A tie that float32 rounds the other way adds some 1e-4. The rounding itself adds 1e-2."""
    for tokens, rows, columns in SHAPES:
        weights = [normal(n, columns) for n in rows]
        layer = Adapted(cpu, weights, lambda *x: Int8(*x, cpu.int8_levels), rank=5)
        layer.check(cpu, tokens, weights, in_int8(cpu.int8_levels), 5e-4)


@every_path
def test_int8_sums_do_not_saturate(cpu):
    """The rotation spreads one value over a block, so here every code is the largest."""
    spikes = np.tile(np.eye(1, 64, dtype=np.float32), (40, 20)) * np.resize([1, -1], (40, 1))
    spikes = spikes.astype(float32)
    layer = Adapted(cpu, [spikes], lambda *x: Int8(*x, cpu.int8_levels)).layer
    (ours,) = run(cpu, lambda x: layer(x, None), spikes)
    np.testing.assert_allclose(ours, spikes @ spikes.T, rtol=1e-5)


@pytest.mark.parametrize("cpu", NAMES, indirect=True)
def test_an_int8_row_depends_on_no_other_and_keeps_what_is_not_finite(cpu):
    layer = Adapted(cpu, [normal(100, 200)], lambda *x: Int8(*x, cpu.int8_levels)).layer
    x = normal(50, 200)
    x[1], x[2, 7], x[3, 199], x[4] = 0, np.nan, np.inf, 1e20 * x[4]
    (together,) = run(cpu, lambda x: layer(x, None), x)
    for row in (0, 4, 49):
        np.testing.assert_array_equal(
            run(cpu, lambda x: layer(x, None), x[row, None])[0][0], together[row]
        )
    assert not together[1].any()
    assert not np.isfinite(together[2:4]).any()


@pytest.mark.parametrize("cpu", [*NAMES, "blas"], indirect=True)
def test_dense_matmuls_in_every_layout(cpu):
    def products(acc, a, b, a_t, b_t):
        return [a @ b, a @ b_t.mT, add_matmul(acc, a_t.mT, b)]

    for rows, columns, depth in [(37, 13, 70), (800, 75, 3), (23, 150, 1000), (5, 70, 0)]:
        acc, a, b = normal(rows, columns), normal(rows, depth), normal(depth, columns)
        ours, expected = run(cpu, products, acc, a, b, a.T.copy(), b.T.copy()), a.astype(float) @ b
        assert max(map(relative_error, ours, [expected, expected, acc + expected])) < 1e-6
