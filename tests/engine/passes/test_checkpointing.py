"""Checkpoint policies from Python."""

import gc
import re
import weakref
from functools import cache, partial

import numpy as np
import pytest
import torch

import engine
from engine import ops
from engine.passes import binomial
from engine.runtime.devices import open_device
from tests.support.programs import relative_error

LAYERS, ROWS, WIDTH = 9, 6, 8
VALUE, PRODUCT = 4 * ROWS * WIDTH, 2 * ROWS * WIDTH * WIDTH  # an activation's bytes; flops
POLICIES = [
    None,
    "save_all",
    "save_nothing",
    "save_matmuls",
    "save_unbatched_matmuls",
    "binomial",
    {"binomial": 1},
    {"memory_budget": 16_000},
    lambda op: op.layer % 2 == 0,
]


def layer(x, weight, silu=ops.silu):
    return x + silu(x @ weight)


def operands(device):
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(ROWS, WIDTH)), *random.normal(0, 0.3, (LAYERS, WIDTH, WIDTH))]
    return [engine.tensor(x.astype(np.float32), True, device) for x in arrays]


def network(x, *weights):
    for weight in weights:
        x = engine.checkpoint(layer, x, weight)
    return x


def assert_gradients(tensors, times=1):
    x, *weights = peers = [torch.tensor(x.numpy(), requires_grad=True) for x in tensors]
    for weight in weights:
        x = layer(x, weight, torch.nn.functional.silu)
    (times * x * x).sum().backward()
    errors = [relative_error(a.grad.numpy(), b.grad) for a, b in zip(tensors, peers, strict=True)]
    assert max(errors) < 1e-5


def test_eager_checkpoints(device):
    x, *weights = tensors = operands(device)
    for number, weight in enumerate(weights):
        x = engine.checkpoint_if(lambda x, weight=weight: layer(x, weight), x, number % 3)
    (x * x).sum().backward()
    assert_gradients(tensors)


@pytest.mark.parametrize(("checkpointed", "held"), [(True, 1), (False, 3)])
def test_a_checkpoint_holds_only_its_result(monkeypatch, checkpointed, held):
    x, weight, *_ = operands("cpu")
    backend, blocks = open_device("cpu"), []
    borrow = backend.borrow

    def watched(nbytes):
        memory = borrow(nbytes)
        blocks.append(weakref.ref(memory.loan))
        return memory

    monkeypatch.setattr(backend, "borrow", watched)
    y = engine.checkpoint_if(layer, x, weight, checkpointed)
    gc.collect()
    assert (sum(block() is not None for block in blocks), y.requires_grad) == (held, True)


@pytest.mark.parametrize("policy", POLICIES, ids=lambda x: "custom" if callable(x) else str(x))
@pytest.mark.parametrize("inside", [True, False], ids=["backward inside", "backward after"])
def test_compiled_gradients(policy, inside):
    tensors, traces = operands("cpu"), []

    def loss(x):
        traces.append(x)
        y = network(x, *tensors[1:])
        total = (y * y).sum()
        if inside:
            total.backward()
        return total

    step = engine.compile(loss, policy)
    for _ in range(3):
        result = step(tensors[0])
        if not inside:
            result.backward()
    assert len(traces) == 1 + inside  # without a .grad to add to, and with one
    assert_gradients(tensors, times=3)


def test_compiled_calls_take_any_arguments_and_chain(device):
    def twice(x, *, weight, both):
        y = layer(x, weight)
        return (y, y, x * 2) if both else y

    x, *weights = tensors = operands(device)[:4]
    step = engine.compile(twice, "save_matmuls")
    x = step(step(x, weight=weights[0], both=False), weight=weights[1], both=False)
    first, second, _ = step(x, weight=weights[2], both=True)
    (first * second).sum().backward()
    assert_gradients(tensors)


def vector(*values, requires_grad=True):
    return engine.tensor(np.array(values, np.float32), requires_grad)


def unused_result(run):
    x, w = vector(0, 1), vector(1, 1)
    results = run(lambda pair: {"a": pair[0] * 2, "b": ops.sqrt(pair[0] * pair[1]), "c": None})(
        [x, w]
    )
    results["a"].sum().backward()
    return x.grad, w.grad, results["c"]


def grads_reset_and_read(run):
    x, w, total = vector(1, 2), vector(3, 4), vector(5, 6)
    total.grad = vector(7, 8, requires_grad=False)

    def step(x):
        w.grad = None
        (w * x * total).sum().backward()
        return total.grad * 1

    step = run(step)
    return *(step(x) for _ in range(3)), x.grad, w.grad, total.grad


def backward_inside_and_after(run):
    x = vector(1, 2)
    run(lambda x: ((x * x).sum().backward(), (x * 3).sum()))(x)[1].backward()
    return (x.grad,)


def weight_unfrozen(run):
    x, w = vector(1, 2), vector(3, 4, requires_grad=False)
    product = run(lambda x: (x * w).sum())
    product(x)
    w.requires_grad = True
    product(x).backward()
    return x.grad, w.grad


@pytest.mark.parametrize(
    "run", [engine.compile, lambda f: partial(engine.checkpoint, f)], ids=["compile", "checkpoint"]
)
@pytest.mark.parametrize(
    "script", [unused_result, grads_reset_and_read, backward_inside_and_after, weight_unfrozen]
)
def test_a_traced_call_behaves_as_an_eager_one(script, run):
    def values(tensors):
        return [None if x is None else x.numpy().tolist() for x in tensors]

    assert values(script(run)) == values(script(lambda function: function))


def test_what_a_traced_call_cannot_do_is_refused():
    x, state = vector(1, 2), vector(2, 2, requires_grad=False)
    y, _ = engine.compile(lambda x: ((x * state).sum(), state.assign(state * 10)))(x)
    with pytest.raises(RuntimeError, match="has since changed"):
        y.backward()
    with pytest.raises(ValueError, match="not on an argument"):
        engine.compile(lambda x: x.assign(x * 2))(x)
    with pytest.raises(TypeError, match="not ndarray"):
        engine.compile(lambda x, y: x)(x, np.ones(2))
    with pytest.raises(TypeError, match="needs a flag"):
        engine.checkpoint_if(ops.exp, x)
    assert engine.checkpoint_if(ops.exp, x, flag=True).requires_grad


def test_trade_offs_are_counted_on_the_graph():
    tensors = operands("cpu")
    everything, matmuls, nothing, fewest = (
        engine.trade_off(network, *tensors, policy=policy)
        for policy in ("save_all", "save_matmuls", "save_nothing", {"binomial": 2})
    )
    inputs = (LAYERS - 1) * VALUE  # the first block's is an argument
    assert everything == (inputs + 2 * LAYERS * VALUE, 0, 0)  # each product, and its sigmoid
    assert matmuls == (inputs + LAYERS * VALUE, LAYERS * VALUE, LAYERS * ROWS * WIDTH)
    assert nothing == (inputs, 2 * LAYERS * VALUE, LAYERS * (PRODUCT + ROWS * WIDTH))
    assert fewest.bytes_kept == 2 * VALUE
    extra_runs = binomial.advances(LAYERS, 2) - (LAYERS - 1)
    assert fewest.recompute_flops == nothing.recompute_flops + extra_runs * (
        PRODUCT + 3 * ROWS * WIDTH
    )


def test_batched_products_are_told_apart():
    x = engine.tensor(np.ones((2, 4, 4), np.float32), requires_grad=True)
    kept = [
        engine.trade_off(lambda x: ops.log(x @ x), x, policy=policy).bytes_kept
        for policy in ("save_matmuls", "save_unbatched_matmuls")
    ]
    assert kept == [128, 0]


def test_a_budget_drops_the_cheapest_first_and_can_be_too_small():
    tensors = operands("cpu")
    flops = []
    with pytest.raises(MemoryError, match="the budget is"):  # noqa: PT012
        for budget in range(30_000, 1024, -512):
            policy = {"memory_budget": budget}
            flops.append(engine.trade_off(network, *tensors, policy=policy).recompute_flops)
    assert flops == sorted(flops)
    assert flops[0] == 0 < min(filter(None, flops)) < PRODUCT < flops[-1]


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("save_some", "unknown policy 'save_some'"),
        ({"binomial": 0}, "not {'binomial': 0}"),
        ({"memory_budget": "lots"}, "such as 8GiB"),
        (3, "not 3"),
    ],
)
def test_a_wrong_policy(policy, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        engine.compile(layer, policy)


@cache
def fewest_advances(blocks, slots):
    if blocks == 1 or slots == 1:
        return blocks * (blocks - 1) // 2
    return min(
        n + fewest_advances(n, slots) + fewest_advances(blocks - n, slots - 1)
        for n in range(1, blocks)
    )


@pytest.mark.parametrize("slots", [1, 2, 3, 6, 40])
def test_the_binomial_schedule_is_optimal_and_keeps_to_its_slots(slots):
    for blocks in range(1, 36):
        held, advances = [0], 0
        for block, stops in binomial.schedule(blocks, slots).items():
            advances += block - held[-1]
            held += stops
            assert held.pop() == block
            assert len(held) <= slots
        assert advances == fewest_advances(blocks, slots)


def test_the_optimal_number_of_checkpoints():
    assert [engine.optimal_checkpoints(n) for n in (1, 2, 4, 5, 30, 36, 37)] == [
        1,
        2,
        2,
        3,
        6,
        6,
        7,
    ]
