"""Training a network of one's own, eagerly and compiled."""

import copy
import dataclasses
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import engine
from engine import ops
from engine.graph.dtypes import bfloat16
from tests.support.programs import relative_error

both_ways = pytest.mark.parametrize("run", [lambda f: f, engine.compile], ids=["eager", "compiled"])


def vector(*values, grad=False, dtype=np.float64):
    return engine.tensor(np.array(values, dtype), grad)


def network(library, activation, **place):
    class Network(library.Module):
        def __init__(self):
            super().__init__()
            self.table = library.Embedding(7, 4, 0, **place)
            self.convolution = library.Conv2d(3, 2, 3, padding=1, bias=False, **place)
            self.head = library.Sequential(
                library.LayerNorm(4, **place),
                library.Linear(4, 6, **place),
                library.RMSNorm(6, 1e-3, **place),
                library.Dropout(0),
            )

        def forward(self, ids):
            return self.head(activation(self.convolution(self.table(ids)))).mean((1, 2))

    return Network()


def stepping(model, optimizer, cross_entropy, clip):
    def step(ids, labels):
        optimizer.zero_grad()
        for part in (slice(2), slice(2, None)):
            loss = cross_entropy(model(ids[part]), labels[part])
            loss.backward()
        norm = clip(model.parameters(), 2.0)
        optimizer.step()
        return loss, norm, model(ids).sum()

    return step


def check_training(run, tmp_path, device, dtype, tolerance, name, options):
    model = network(engine, ops.tanh, device=device, dtype=dtype)
    peer = network(nn, torch.tanh, dtype=torch.float64)
    engine.save(model.state_dict(), tmp_path / "first.safetensors")
    peer.load_state_dict(safetensors.torch.load_file(tmp_path / "first.safetensors"))
    optimizer = getattr(engine, name)(model.parameters(), **options)
    peer_optimizer = getattr(torch.optim, name)(peer.parameters(), **options)
    ours = run(stepping(model, optimizer, ops.cross_entropy, engine.clip_grad_norm))
    theirs = stepping(peer, peer_optimizer, functional.cross_entropy, nn.utils.clip_grad_norm_)
    random = np.random.default_rng(0)
    for number in range(1, 6):
        optimizer.lr = peer_optimizer.param_groups[0]["lr"] = 0.05 / number
        batch = random.integers(7, size=(4, 3, 2)), random.integers(6, size=4)
        actual = ours(*(engine.tensor(x, device=device) for x in batch))
        expected = theirs(*map(torch.tensor, batch))
        assert [x.item() for x in actual] == pytest.approx([x.item() for x in expected], tolerance)
    for key, x in peer.state_dict().items():
        assert relative_error(model.state_dict()[key].numpy(), x) < tolerance


@pytest.fixture(autouse=True)
def seeded():
    engine.manual_seed(0)


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.0, 0.9)}),
        ("AdamW", {}),
    ],
)
def test_training_follows_pytorch(run, name, options, tmp_path):
    check_training(run, tmp_path, "reference", np.float64, 1e-10, name, options)


def test_training_on_every_device(device, tmp_path):
    check_training(engine.compile, tmp_path, device, np.float32, 1e-4, "AdamW", {})


@both_ways
def test_saved_training_goes_on_exactly(run, tmp_path):
    def train(first, last):
        model = engine.Linear(3, 2, dtype=np.float64)
        parts = {"model": model, "optimizer": engine.AdamW(model.parameters(), 0.1)}
        for name, part in parts.items() if first else ():
            part.load_state_dict(engine.load(tmp_path / name))

        def step(x):
            model.zero_grad()
            (model(x) ** 2).sum().backward()
            parts["optimizer"].step()

        step = run(step)
        for number in range(first, last):
            step(vector(number, 1, 2))
        for name, part in parts.items():
            engine.save(part.state_dict(), tmp_path / name)
        return model.weight.numpy()

    whole = train(0, 6)
    engine.manual_seed(0)
    train(0, 3)
    np.testing.assert_array_equal(train(3, 6), whole)


def test_files_hold_every_type_and_wrong_ones_change_nothing(tmp_path, device):
    arrays = {str(x): np.ones((2, 1), x) for x in (bool, np.int64, bfloat16, np.float16)}
    engine.save(
        {name: engine.tensor(x, device=device) for name, x in arrays.items()}, tmp_path / "a"
    )
    for name, x in engine.load(tmp_path / "a", device).items():
        np.testing.assert_array_equal(x.numpy(), arrays[name], strict=True)
    model = engine.Linear(1, 2, device=device)
    before = model.weight.numpy()
    with pytest.raises(ValueError, match=r"bias is float64\[1\], not float32\[2\]; gain is not"):
        model.load_state_dict(
            {"weight": engine.tensor(before + 1), "bias": vector(1), "gain": vector(1)}
        )
    np.testing.assert_array_equal(model.weight.numpy(), before)
    (tmp_path / "b").write_text("not tensors")
    with pytest.raises(ValueError, match="b is not a readable"):
        engine.load(tmp_path / "b")
    with pytest.raises(IsADirectoryError):
        engine.save(model.state_dict(), tmp_path)


def test_a_module_finds_nested_shared_and_frozen_tensors():
    model, inner = engine.Module(), engine.Linear(2, 2, bias=False)
    model.parts, model.mean, inner.parent = {"a": [inner, (inner,)]}, vector(0), model
    assert list(model.state_dict()) == ["parts.a.0.weight", "parts.a.1.0.weight", "mean"]
    assert [x is inner.weight for x in model.parameters()] == [True]
    assert not model.eval().training | inner.training


def test_dropout_is_new_at_each_call_seeded_and_off_in_eval(device):
    def masks(run):
        engine.manual_seed(1)
        x, model = engine.tensor(np.ones((40, 50), np.float32), True, device), engine.Dropout(0.2)
        forward, found = run(lambda x: model.forward(x) * x.detach()), []
        for mode in (True, True, False, True):
            model.train(mode)
            x.grad, y = None, forward(x)
            y.sum().backward()
            np.testing.assert_array_equal(x.grad.numpy(), y.numpy())
            found.append(y.numpy())
        return np.array(found)

    first, second, off, _ = found = masks(lambda f: f)
    assert set(first.ravel()) == {0, 1.25}
    assert np.mean(first == 0) == pytest.approx(0.2, abs=0.03)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.04, abs=0.015)
    assert (off == 1).all()
    for run in (
        partial(engine.compile, policy="save_nothing"),
        lambda f: partial(engine.checkpoint, f),
    ):
        np.testing.assert_array_equal(masks(run), found)


@both_ways
def test_the_scaler_saves_small_gradients_and_skips_overflows(run):
    weight = vector(1, 1, grad=True, dtype=np.float32)
    optimizer, scaler = (
        engine.SGD([weight], 1e7, 0.5),
        engine.LossScaler(2.0**20, growth_interval=2),
    )

    def step(factor):
        optimizer.zero_grad()
        scaler.backward(weight.to(np.float16).to(np.float32).sum() * factor)
        scaler.step(optimizer)

    step, seen = run(step), []
    for factor in (1e-8, 1.0, 1e-8, 0.0):  # the first is 0 in float16
        step(engine.tensor(np.float32(factor)))
        seen.append((scaler.scale / 2**20, weight.numpy()[0]))
    np.testing.assert_allclose(seen, [(1, 0.9), (0.5, 0.9), (0.5, 0.75), (1, 0.675)], rtol=1e-3)


def test_updates_too_small_for_16_bits_add_up():
    weight = vector(1, grad=True, dtype=bfloat16)
    optimizer = engine.SGD([weight], 2**-12)
    weight.sum().backward()
    for _ in range(64):
        optimizer.step()
    assert weight.item() == 1 - 2**-6


@both_ways
def test_a_parameter_without_a_gradient_waits_for_one(run):
    a, b = vector(0, grad=True), vector(0, grad=True)
    step = run(engine.AdamW([a, b], 1.0, weight_decay=0).step)
    for x in (a, b):
        x.sum().backward()
        step()
    assert (a.item(), b.item()) == pytest.approx((-2, -1))


@both_ways
def test_what_is_assigned_is_read_and_differentiated(run):
    a, b = vector(2, grad=True), vector(5)

    def function():
        b.assign(a)
        a.assign(a * 3)
        a.assign(a + b)
        (a * a * b).backward()
        return a * 1, b * 1

    assert [x.item() for x in (*run(function)(), a, b, a.grad)] == [8, 2, 8, 2, 32]


@both_ways
def test_a_gradient_is_not_taken_through_a_changed_weight(run):
    weight = vector(2, grad=True)
    square = run(lambda: (weight * weight).sum())
    stale, _ = square(), square().backward()
    run(engine.SGD([weight], 0.25).step)()
    with pytest.raises(RuntimeError, match="has since changed"):
        stale.backward()
    square().backward()
    assert weight.grad.item() == 4 + 2


@pytest.mark.parametrize("label", [3, -1, 2**32])
@both_ways
def test_a_wrong_index_stops_a_step_before_it_changes_anything(run, label, device):
    weight = engine.tensor(np.ones((3, 3), np.float32), True, device)
    optimizer = engine.SGD([weight], 1.0, weight_decay=0.1)

    def step(ids, labels):
        ops.cross_entropy(ops.embedding(ids, weight), labels).backward()
        optimizer.step()

    step, right, wrong = run(step), *(engine.tensor([0, n], device=device) for n in (2, label))
    for name, batch in {"an id": (wrong, right), "a target": (right, wrong)}.items():
        with pytest.raises(IndexError, match=rf"{name} is not within 0 to 2, at .*test_library.py"):
            step(*batch)
    assert (weight.numpy() == 1).all()
    assert weight.grad is None


@both_ways
def test_a_custom_op(run):
    def gradient(grad, output, x, shift, *, bound):
        return ops.where(abs(x) < bound, grad, 0), grad * output

    sign = engine.custom_op(lambda x, shift, bound: ops.where(x > 0, 1, -1) + shift, gradient)
    x, shift = vector(-2, -0.5, 0.5, grad=True), vector(10, grad=True)
    y = run(partial(sign, bound=1))(x, shift)
    y.backward(vector(1, 2, 3))
    assert [z.numpy().tolist() for z in (y, x.grad, shift.grad)] == [[9, 9, 11], [0, 2, 3], [60]]


def test_a_wrong_custom_op_is_refused():
    x, weight = vector(1, 2, grad=True), vector(3, grad=True)
    with pytest.raises(ValueError, match="make it an input"):
        engine.custom_op(lambda x: x * weight, lambda grad, *_: grad)(x)
    with pytest.raises(ValueError, match="1 inputs, and got 2"):
        engine.custom_op(ops.exp, lambda grad, *_: (grad, grad))(x).sum().backward()
    with pytest.raises(engine.ShapeError, match=r"exp's gradient is .*, which does not fit"):
        engine.custom_op(ops.exp, lambda grad, *_: grad.sum())(x).sum().backward()


@both_ways
def test_no_grad(run):
    x, double = vector(1, grad=True), run(lambda x: x * 2)
    with engine.no_grad():
        assert not double(x).requires_grad
    assert double(x).requires_grad
    assert not run(engine.no_grad()(ops.exp))(x).requires_grad


def test_gradients_accumulate_and_are_not_shared(device):
    x, y = (engine.tensor(np.float32([1, -2]), True, device) for _ in "xy")
    for _ in range(2):
        ((x + y) ** 2).sum().backward()
    y.grad.assign(y.grad * 0)
    assert x.grad.numpy().tolist() == [8, -16]


MISMATCHES = {
    "add(float64[2, 3], float64[2])": lambda x: x + x[:, 0],
    "matmul(float64[2, 3], float64[2, 3])": lambda x: x @ x,
    "linear(float64[2, 3], float64[3, 2])": lambda x: ops.linear(x, x.mT),
    "conv2d(float64[1, 2, 3], float64[1, 2, 3, 1])": lambda x: ops.conv2d(
        x[None], x[None, ..., None]
    ),
    "concatenate(float64[2, 3], float64[3, 2])": lambda x: ops.concatenate([x, x.mT]),
    "mse_loss(float64[2, 1], float64[2])": lambda x: ops.mse_loss(x[:, :1], x[:, 0]),
    "reshape(float64[2, 3])": lambda x: x.reshape(4, -1),
    "softmax(float64[2, 3])": lambda x: ops.softmax(x, 2),
    "backward(float64[2, 3])": lambda x: x.backward(),
}


@both_ways
@pytest.mark.parametrize("call", MISMATCHES)
def test_a_mismatch_names_the_op_the_shapes_and_the_line(call, run):
    function = MISMATCHES[call]
    with pytest.raises(engine.ShapeError) as caught:
        run(function)(engine.tensor(np.ones((2, 3)), requires_grad=True))
    place = re.fullmatch(
        rf"{re.escape(call)}: .+, at {re.escape(__file__)}:(\d+)", str(caught.value)
    )
    assert int(place[1]) in {line for *_, line in function.__code__.co_lines()}


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x * np.ones(2), TypeError, "not ndarray"),
        (lambda x: ops.relu(np.ones(2)), TypeError, "engine.tensor"),
        (lambda x: x[x > 0], TypeError, "ops.where"),
        (lambda x: x[2], IndexError, "no index 2"),
        (lambda x: x[0, 0], IndexError, "too many"),
        (lambda x: ops.gelu(x, "tan"), ValueError, "did you mean 'tanh'"),
        (lambda x: ops.dropout(x, 1.5), ValueError, "from 0 to 1"),
        (lambda x: ops.binary_cross_entropy(x, x), ValueError, "probabilities"),
        (lambda x: engine.SGD([x * 2]), TypeError, "leaf"),
        (lambda x: engine.Adam([x], betas=(0.9, 1)), ValueError, "betas"),
        (lambda x: engine.compile(lambda x: x.item())(x), RuntimeError, "once it returns"),
        (
            lambda x: engine.compile(lambda y: (x * y).sum().backward())(x),
            ValueError,
            "closed over",
        ),
    ],
)
def test_refusals(function, error, words):
    with pytest.raises(error, match=words):
        function(vector(1, 2, grad=True))


def test_tracing_again_and_again_is_noticed():
    x, scale = vector(1), engine.compile(lambda x, factor: x * factor)
    with pytest.warns(UserWarning, match="32 traces"):
        assert [scale(x, n).item() for n in range(33)] == list(range(33))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_weights_and_optimizer(copied, device):
    model = engine.Linear(1, 1, bias=False, device=device)
    optimizer, x = (
        engine.SGD(model.parameters(), 1.0),
        engine.tensor(np.float32([1]), device=device),
    )

    def step(model, optimizer):
        model(x).backward()
        optimizer.step()
        model.zero_grad()

    step(model, optimizer)
    before, (twin, its_optimizer) = float(model.weight), copied((model, optimizer))
    step(twin, its_optimizer)
    assert (float(model(x)), float(twin(x))) == (before, pytest.approx(before - 1))


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def a_detached_leaf(run):
    w = vector(2, grad=True)

    def function(x):
        leaf = (w * x).detach()
        leaf.requires_grad = True
        (leaf * leaf).backward()
        return leaf.grad

    return [run(function)(vector(3)), w.grad], [12, None]


def frozen_for_the_forward_pass(run):
    x, w = vector(2, grad=True), vector(3, grad=True)

    def function(x):
        w.requires_grad = False
        y = x * w + w
        w.requires_grad = True
        return y

    function = run(function)
    for _ in range(2):
        function(x).backward()
    return [x.grad, w.grad], [6, None]


def rates_and_modes_set_inside(run):
    w, model = vector(0, grad=True), engine.Dropout(1)
    optimizer = engine.SGD([w], 100)

    def step(lr):
        optimizer.zero_grad()
        model.eval()(w).backward()
        model.train()
        optimizer.step()
        optimizer.lr = lr
        optimizer.step()

    step = run(step)
    for lr in (1, 10, 1, 10):
        model.eval()
        step(lr)
    return [w, vector(optimizer.lr), vector(model.training)], [-134, 10, 1]


def changed_by_hand(run):
    w = vector(1, grad=True)
    (w * 8).backward()

    def step():
        w.grad.assign(w.grad / 2)
        with engine.no_grad():
            for weight in [w]:
                weight -= weight.grad

    step = run(step)
    step(), step()
    return [w, w.grad], [-5, 2]


def a_gradient_that_reads_state(run):
    x, factor = vector(1, grad=True), vector(2)
    reverse = engine.custom_op(lambda x: x * 1, lambda grad, *_: -grad * factor)
    run(lambda new: (factor.assign(new), reverse(x).backward()))(vector(5))
    return [x.grad], [-5]


def a_new_parameter(run):
    model = engine.Linear(1, 1, bias=False, dtype=np.float64)
    forward, found = run(model), []
    for value in (2, 3):
        model.weight = engine.tensor([[float(value)]], requires_grad=True)
        found.append(forward(vector(1)))
    return found, [2, 3]


def records_and_signed_zeros(run):
    divide = run(lambda pair: Pair(pair.first / pair.second, None))
    return [divide(Pair(vector(1), zero)).first for zero in (0.0, -0.0)], [np.inf, -np.inf]


@both_ways
@pytest.mark.parametrize(
    "script",
    [
        a_detached_leaf,
        frozen_for_the_forward_pass,
        rates_and_modes_set_inside,
        changed_by_hand,
        a_gradient_that_reads_state,
        a_new_parameter,
        records_and_signed_zeros,
    ],
)
def test_idioms(script, run):
    tensors, expected = script(run)
    assert [None if x is None else x.item() for x in tensors] == expected


def test_what_a_replay_would_not_repeat_is_refused():
    model, x = engine.Module(), vector(1)
    model.mean = vector(0)
    with pytest.raises(RuntimeError, match=r"mean\.assign"):
        engine.compile(lambda x: setattr(model, "mean", model.mean + x))(x)
    with pytest.raises(ValueError, match="outside of the function"):
        engine.compile(lambda x: vector(0).assign(x))(x)


def test_threads_can_share_a_compiled_function():
    double = engine.compile(lambda x: x * 2)
    with ThreadPoolExecutor(2) as threads:
        ends = threads.map(
            lambda n: double(engine.tensor(np.full(50_000, n, "f"))).numpy(), range(200)
        )
        assert all((x == 2 * n).all() for n, x in enumerate(ends))


def test_dropped_graphs_do_not_pile_up():
    weight, loans = engine.tensor(np.ones(1 << 22, np.float32), requires_grad=True), []
    for _ in range(40):
        loans.append(weakref.ref((weight * 2).data.memory.loan))
        assert sum(loan() is not None for loan in loans) <= 20


def test_whole_powers_of_integers_are_exact():
    powers = [(vector(77, dtype=np.int64) ** n).item() for n in (0, np.int64(2), 5, 9)]
    assert powers == [1, 77**2, 77**5, 77**9]
