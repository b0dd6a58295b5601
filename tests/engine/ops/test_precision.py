"""How 16-bit values are rounded and summed, and how the loss is scaled."""

import numpy as np
import pytest
import torch

from engine.graph.dtypes import bfloat16, float16, float32
from engine.nn.linear import Delta, FusedLinear
from engine.nn.storage import fill
from engine.ops.indexing import take_rows
from engine.ops.matmul import add_matmul
from engine.ops.views import zeros
from engine.train.scaler import LossScaler
from tests.support import bf16
from tests.support.programs import relative_error, run, with_gradients


def awkward_floats():
    """Any bits at all; ties of both types, and their neighbours; NaN with only its lowest bit."""
    bits = np.random.default_rng(0).integers(2**32, size=4000, dtype=np.uint32)
    ties = [bits & 0xFFFF0000 | 0x8000, bits & 0xFFFFE000 | 0x1000]
    special = np.array([0x7F800001, 0xFFFFFFFF, 0x7F800000, 0x7F7FFFFF, 0x80000000], np.uint32)
    return np.concatenate([bits, *ties, *(x + 1 for x in ties), special]).view(np.float32)


@pytest.mark.parametrize(("ours", "theirs"), [(bfloat16, torch.bfloat16), (float16, torch.float16)])
def test_casts_round_to_nearest_even_and_keep_nan(backend, ours, theirs):
    x = awkward_floats()
    (narrow,) = run(backend, lambda x: [x.to(ours)], x)
    (wide,) = run(backend, lambda x: [x.to(float32)], narrow)
    np.testing.assert_array_equal(wide, torch.tensor(x).to(theirs).float().numpy())
    np.testing.assert_array_equal(run(backend, lambda x: [x.to(ours).to(float32)], x)[0], wide)
    assert np.array_equal(np.isnan(wide), np.isnan(x))


def test_a_bfloat16_product_is_summed_in_float32(backend):
    random = np.random.default_rng(0)
    a, b = random.random((9, 1500), np.float32), random.random((1500, 700), np.float32)
    total = np.zeros((9, 700), np.float32)
    operands = total, a.astype(bfloat16), b.astype(bfloat16)
    wide, narrow = run(backend, lambda c, a, b: [add_matmul(c, a, b), a @ b], *operands)
    assert relative_error(wide, bf16.matmul(a, b)) < 1e-6
    assert np.mean(narrow.astype(np.float32) == bf16.rounded(bf16.matmul(a, b))) > 0.995
    assert relative_error(wide, bf16.truncated(a) @ bf16.truncated(b)) > 1e-3


def test_an_adapters_small_change_is_not_rounded_away(backend):
    random = np.random.default_rng(0)
    x, weight = (random.random((n, 64)).astype(bfloat16) for n in (100, 80))
    layer, small = (
        FusedLinear(bfloat16, 64, {"out": 80}),
        2**-7,
    )  # an eighth of the outputs' spacing
    fill(layer.weight, [weight], backend)
    layer.adapters = (lambda x, keys: {"out": Delta(zeros((100, 80), bfloat16) + small)},)
    (output,) = run(backend, lambda x: layer(x, None), x)
    change = output.astype(float) - x.astype(float) @ weight.astype(float).T
    assert change.mean() == pytest.approx(small, rel=0.2)


def test_the_loss_scale_follows_pytorchs_down_to_one():
    ours = LossScaler(64, growth_factor=4, backoff_factor=0.25, growth_interval=3)
    theirs = torch.amp.GradScaler("cpu", 64, 4, 0.25, 3)
    weight = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], lr=0)
    for overflowed in map(int, "00100010000001101000"):
        optimizer.zero_grad()
        theirs.scale(weight * (torch.inf if overflowed else 1)).backward()
        theirs.step(optimizer)
        theirs.update()
        ours.record(overflowed)
        assert ours.scale == theirs.get_scale()
    for _ in range(9):
        ours.record(True)
    assert ours.scale == 1


def test_the_gradient_of_a_row_that_is_read_often_is_summed_in_float32(backend):
    table, ids = np.zeros((2, 8), bfloat16), np.ones(2048, np.int32)
    function = with_gradients(lambda table, ids: [take_rows(table, ids)], 2)
    assert (
        run(backend, function, table, ids, table[ids] + table.dtype.type(1))[1][1] == 2048
    ).all()
