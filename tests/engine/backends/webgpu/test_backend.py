"""What is particular to WebGPU. The tests that take a `device` or a `backend` cover the rest."""

import copy
from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import engine
from engine import ops
from engine.backends.webgpu import adapters, operations
from engine.errors import InputError, RunError
from engine.graph import dtypes
from engine.graph.array import Array
from engine.ops.attention import attention
from engine.ops.elementwise import apply
from engine.ops.indexing import put_rows, take_rows
from engine.ops.linear_cross_entropy import label_log_probs
from engine.runtime import devices
from engine.runtime.devices import open_device
from tests.support.programs import relative_error, run, with_gradients
from tests.support.webgpu import CRAMPED, own_device

pytestmark = pytest.mark.usefixtures("webgpu")
RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def assert_as_reference(device, function, *operands, tolerance=1e-5, gradients=True):
    reference = open_device("reference")
    if gradients:
        seeds = [normal(*y.shape).astype(y.dtype) for y in run(reference, function, *operands)]
        function, operands = with_gradients(function, len(operands)), (*operands, *seeds)
    pairs = zip(
        *(run(x, function, *operands) for x in (open_device(device), reference)), strict=True
    )
    assert max(relative_error(a, b) for a, b in pairs) < tolerance


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (1, 1, 1),
        (5, 17, 63),
        (65, 15, 129),
        (130, 33, 3),
        (64, 512, 3584),
        (64, 3584, 16),
        (6, 70_000, 7),
    ],
)
def test_products_and_both_gradients(m, k, n):
    assert_as_reference("webgpu", lambda a, b: [a @ b], normal(m, k), normal(k, n))
    assert_as_reference("webgpu", lambda a, b: [a.mT @ b.mT], normal(k, m), normal(n, k))


def test_stacks_of_products():
    assert_as_reference("webgpu", lambda a, b: [a @ b.mT], normal(2, 3, 70, 9), normal(2, 3, 66, 9))


def test_gradients_of_a_product_need_no_copy(monkeypatch):
    backend, works = open_device("webgpu"), []
    monkeypatch.setattr(backend, "record", lambda launches: works.extend(launches) or list)
    function = with_gradients(lambda a, b: [ops.linear(a, b)], 2)
    run(backend, lambda *x: function(*x)[1:], normal(8, 9), normal(7, 9), normal(8, 7))
    assert [work.shader.name for work in works] == ["matmul"] * 2


def test_more_workgroups_than_a_dimension_holds():
    x = np.arange(65_536 * 256 + 5, dtype=np.int32)
    (y,) = run(open_device("webgpu"), lambda x: [x + 1], x)
    assert np.array_equal(y, x + 1)


def test_more_rounds_than_a_thread_may_make():
    ones, table = np.ones((70_000, 300), np.float32), np.zeros((1, 2), np.float32)
    assert (run(open_device("webgpu"), lambda x: [x.sum(0)], ones)[0] == 70_000).all()
    backend = open_device(own_device())
    backend.deterministic = True
    function = with_gradients(lambda table, index: [take_rows(table, index)], 2)
    assert (
        run(backend, function, table, np.zeros(70_000, np.int32), ones[:, :2])[1] == 70_000
    ).all()


SPANS = np.array([[0, 90, 0, 90], [90, 0, 90, 0], [90, 3, 90, 150], [93, 107, 240, 110]], np.int32)
INDEX = RANDOM.integers(0, 900, 700).astype(np.int32)


def attending(**options):
    return lambda *x: [attention(*x, head_dim=8, max_seqlen=150, **options)]


LARGE = {
    "map": (lambda x, y: [ops.gelu(x.mT) * y], (300, 170), (170, 1)),
    "sums": (lambda x: [x.sum(0), x.amax(1), x.reshape(-1).sum()], (300, 170)),
    "product": (lambda a, b: [a @ b.mT], (150, 130), (210, 130)),
    "rows": (lambda table, index: [take_rows(table, index)], (900, 40), INDEX),
    "put": (lambda *x: [put_rows(*x)], (900, 40), np.unique(INDEX)[:300], (300, 40)),
    "attention": (attending(), (200, 64), (350, 32), (350, 32), SPANS),
    "window": (attending(window=20, softcap=2.0), (200, 64), (350, 32), (350, 32), SPANS),
    "head": (lambda *x: label_log_probs(*x)[:1], (300, 40), (900, 40), INDEX[:300]),
}


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16], ids=str)
@pytest.mark.parametrize("name", LARGE)
def test_tensors_larger_than_a_binding_and_a_buffer(name, dtype):
    function, *operands = LARGE[name]
    operands = [normal(*x, dtype=dtype) if isinstance(x, tuple) else x for x in operands]
    tolerance = 1e-5 if dtype == dtypes.float32 else 1e-2
    assert_as_reference(cramped(), function, *operands, tolerance=tolerance)


@cache
def cramped():
    return own_device(**CRAMPED)


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
def test_a_sum_that_is_cut_is_rounded_once(dtype):
    """Halfway, it is beyond fp16, and too large for bf16 to hold what it ends as."""
    x = np.repeat([4, -4, 1], [20_000, 20_000, 3])[:, None].repeat(200, 1).astype(dtype)
    ones = np.ones((8, len(x)), dtype)
    for total in run(open_device("webgpu"), lambda a, x: [x.sum(0), a @ x, a[:1] @ x], ones, x):
        assert (total == 3).all()


def test_a_long_sum_does_not_drift():
    (means,) = run(
        open_device("webgpu"), lambda x: [x.mean(0)], np.full((16_000, 100), 0.1, np.float32)
    )
    np.testing.assert_allclose(means, 0.1, rtol=5e-6)


def test_powers_and_logarithms_at_their_edges():
    x = np.array([7, 10, -2, -1, -np.inf, -0.0, -8, 0, 2, np.nan], np.float32)
    y = np.array([2, 4, -3, np.inf, 0.5, -1, 0.5, 0.5, 10, 2], np.float32)
    tiny = np.array([1e-40], np.float32)
    powers, logs = run(open_device("webgpu"), lambda x, y, z: [x**y, ops.log(z)], x, y, tiny)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(powers, x**y)
    np.testing.assert_allclose(logs, np.log(tiny), rtol=1e-6)


@pytest.mark.parametrize("size", [6, 256])
def test_heads_of_other_sizes(size):
    seq_offsets, shapes = (
        np.array([[0, 200, 0, 200]], np.int32),
        [(200, 2 * size), (200, size), (200, size)],
    )
    assert_as_reference(
        "webgpu",
        lambda *x: [attention(*x, head_dim=size, max_seqlen=200)],
        *(normal(*x) for x in shapes),
        seq_offsets,
    )


def test_attention_hides_no_nan():
    q, k, v = normal(200, 64), normal(350, 32), normal(350, 32)
    k[0, 0] = np.nan
    *_, dv = run(open_device("webgpu"), with_gradients(attending(), 4), q, k, v, SPANS, q)
    assert np.isnan(dv[:90, :8]).all()


def test_a_map_over_many_axes():
    assert_as_reference("webgpu", lambda x: [x.permute(*range(16, -1, -1)) + x], normal(*[2] * 17))


def test_a_copy_stays_on_the_callers_device():
    device = own_device()
    model, x = engine.Linear(4, 2, device=device), engine.tensor(normal(3, 4), device=device)
    assert np.array_equal(copy.deepcopy(model)(x).numpy(), model(x).numpy())
    device.destroy()
    with pytest.raises(RunError, match="device failed"):
        open_device(device).allocate(8)


def test_long_attention_goes_in_parts(monkeypatch):
    monkeypatch.setattr(operations, "ROUNDS", 40)
    assert_as_reference(
        "webgpu", attending(), normal(200, 64), normal(350, 32), normal(350, 32), SPANS
    )


def test_a_map_of_more_operands_than_there_are_bindings():
    assert_as_reference(cramped(), lambda *x: [sum(a * a for a in x)], *[normal(3, 4)] * 20)


def test_a_row_that_no_binding_holds_is_refused():
    with pytest.raises(RunError, match="beyond this adapter"):
        run(open_device(cramped()), label_log_probs, normal(2, 4), normal(5000, 4), INDEX[:2])


def test_bytes_at_any_offset_leave_their_neighbours_alone():
    backend, expected = open_device(cramped()), np.zeros(150_000, np.uint8)
    whole = Array.zeros(backend, expected.shape, dtypes.uint8)
    for start, length in [(1, 1), (3, 6), (65_530, 13), (60_001, 80_002), (149_999, 1), (7, 0)]:
        expected[start : start + length] = values = RANDOM.integers(1, 256, length)
        backend.write(part := whole.narrow(0, start, length), values)
        assert np.array_equal(backend.read(part), values)
    backend.copy(whole.narrow(0, 10, 1001), whole.narrow(0, 65_001, 1001))
    expected[10:1011] = expected[65_001:66_002]
    assert np.array_equal(backend.read(whole), expected)


@pytest.mark.parametrize(
    ("name", "x"),
    [
        *[
            (name, np.linspace(-1e5, 1e5, 4001) * scale)
            for name in ("sin", "cos")
            for scale in (1, 1e-4)
        ],
        *[(name, np.geomspace(1e-30, 1e30, 4001)) for name in ("log", "log1p")],
        *[
            (name, sign * np.geomspace(1e-30, 3, 4001))
            for name in ("expm1", "tanh", "erfc")
            for sign in (1, -1)
        ],
    ],
)
def test_functions_are_right_over_their_range(name, x):
    ours, exact = (
        run(open_device(device), lambda x: [apply(name, x)], x.astype(np.float32))
        for device in ("webgpu", "reference")
    )
    np.testing.assert_allclose(ours, exact, rtol=2e-6, atol=2e-7 * (name in ("sin", "cos")))


def test_adamw_over_several_steps_and_tensors():
    shapes = [(70, 33), (5,), (1, 1), (3, 4, 5)]
    ours = {
        name: [engine.tensor(normal(*x), True, name) for x in shapes]
        for name in ("webgpu", "reference")
    }
    theirs = [torch.tensor(normal(*x), requires_grad=True) for x in shapes]
    sides = [
        (x, engine.AdamW(x, lr=0.01, weight_decay=0.1), engine.clip_grad_norm)
        for x in ours.values()
    ]
    sides.append(
        (
            theirs,
            torch.optim.AdamW(theirs, lr=0.01, weight_decay=0.1),
            torch.nn.utils.clip_grad_norm_,
        )
    )
    for weights, optimizer, clip in sides:
        for step in range(8):
            optimizer.zero_grad()
            sum(((x - step) ** 2).sum() for x in weights).backward()
            clip(weights, 1.0)
            optimizer.step()
    for a, b, c, shape in zip(*ours.values(), theirs, shapes, strict=True):
        for other in (b.numpy(), c.detach().numpy()):
            assert relative_error(a.numpy() - normal(*shape), other - normal(*shape)) < 1e-4


def test_models_share_a_device_that_the_caller_made(monkeypatch):
    device, made, x = own_device(), Counter(), normal(16, 4)
    for name in ("create_compute_pipeline", "create_bind_group"):
        original = getattr(device, name)
        monkeypatch.setattr(
            device,
            name,
            lambda name=name, original=original, **x: made.update([name]) or original(**x),
        )

    def trainer(target):
        model = engine.Linear(4, 1, device=device)
        optimizer = engine.SGD(model.parameters(), lr=0.2)
        inputs, targets = (
            engine.tensor(values, device=device) for values in (x, x[:, target, None])
        )

        @engine.compile
        def step():
            optimizer.zero_grad()
            ops.mse_loss(model(inputs), targets).backward()
            optimizer.step()

        return model, step

    trainers = [trainer(0), trainer(3)]
    for turn in range(60):
        if turn == 3:
            assert made["create_compute_pipeline"]
            made.clear()
        for _, step in trainers:
            step()
    assert not made
    weights = np.concatenate([model.weight.numpy() for model, _ in trainers])
    np.testing.assert_allclose(weights, np.eye(4)[[0, 3]], atol=0.02)


def test_types_that_a_device_lacks_are_refused():
    for values in (np.ones(2), np.ones(2, np.int64)):
        with pytest.raises(NotImplementedError, match=values.dtype.name):
            (engine.tensor(values, device=cramped()) * 2).numpy()


@pytest.mark.parametrize(
    ("cards", "kinds", "best"),
    [
        (1, ["DiscreteGPU"], "cuda"),
        (0, ["IntegratedGPU", "CPU"], "webgpu"),
        (0, ["CPU"], "cpu"),
        (0, [], "cpu"),
    ],
)
def test_what_auto_prefers(monkeypatch, cards, kinds, best):
    monkeypatch.setattr(devices.driver, "device_count", lambda: cards)
    monkeypatch.setattr(adapters, "may_have_gpu", lambda: True)
    monkeypatch.setattr(
        adapters, "adapters", lambda: [SimpleNamespace(info={"adapter_type": x}) for x in kinds]
    )
    for name in ("cuda", "webgpu", "cpu"):
        monkeypatch.setattr(devices, f"_{name}", lambda index=0, name=name: name)
    assert open_device("auto") == best


def test_an_adapter_that_is_not_there_is_told_from_those_that_are():
    with pytest.raises(InputError, match=r"webgpu:99 is not there:\n  webgpu:0 is \w"):
        open_device("webgpu:99")
