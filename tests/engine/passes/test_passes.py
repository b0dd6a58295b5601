"""No pass and no memory plan may change a result."""

import cProfile
import pstats
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import engine
from engine import ops
from engine.data.batching.bounds import BatchBounds
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.graph import trace
from engine.graph.shapes import ShapeError, Spec
from engine.models.language_model import LanguageModel
from engine.models.pretrained import PretrainedModel
from engine.nn.adapters import attach, linear_layers, pad_weights_for_lora
from engine.nn.lora import LoraConfig
from engine.nn.storage import TrainableWeights, allocate
from engine.ops import views
from engine.ops.elementwise import Map, sin
from engine.ops.matmul import add_matmul
from engine.passes import Pipeline
from engine.passes.policies import NAMED_POLICIES, save_all
from engine.runtime.devices import open_device
from engine.runtime.program import Program
from engine.train.objectives.sft import Sft
from engine.train.optimizers import OptimizerSettings
from engine.train.planner import Planner, Workload
from engine.train.step import Step
from tests.support.programs import run, with_gradients

# Each maps 4 x 4 matrices to another: on tensors, then on arrays.
MOVES = {
    "add": (lambda a, b: a + b,) * 2,
    "multiply": (lambda a, b: a * b * 0.5,) * 2,
    "sin": (lambda a, b: sin(a), lambda a, b: np.sin(a)),
    "matmul": (lambda a, b: a @ b,) * 2,
    "transpose": (lambda a, b: a.mT,) * 2,
    "reshape": (lambda a, b: a.reshape(2, 8).mT.reshape(4, 4),) * 2,
    "rows": (lambda a, b: a.sum(1, keepdim=True) * b, lambda a, b: a.sum(1, keepdims=True) * b),
    "accumulate": (lambda a, b: add_matmul(a, b, b.mT), lambda a, b: a + b @ b.mT),
    "join": (
        lambda a, b: views.split(views.concatenate([a, b], -1), [1, 4, 3])[1],
        lambda a, b: np.hstack([a, b])[:, 1:5],
    ),
    "swap": (
        lambda a, b: views.concatenate(views.halves(a)[::-1], -1),
        lambda a, b: np.roll(a, 2, 1),
    ),
}
picks = st.integers(0, 5)  # counted back from the newest value, so that chains are deep
moves = st.lists(st.tuples(st.sampled_from(list(MOVES)), picks, picks), min_size=1, max_size=12)


@pytest.mark.slow
@settings(max_examples=600, deadline=None, derandomize=True, database=None)
@given(moves, st.lists(picks, max_size=2), st.dictionaries(st.integers(0, 1), picks))
def test_random_programs_with_state(moves, outputs, updates):
    backend = open_device("reference")

    def compute(values, form):
        for name, a, b in moves:
            values.append(MOVES[name][form](values[~a % len(values)], values[~b % len(values)]))
        new = {number: values[~pick % len(values)] for number, pick in updates.items()}
        return [values[~pick % len(values)] for pick in outputs], new

    *initial, x = np.random.default_rng(0).normal(size=(3, 4, 4)) / 2
    state = [allocate(backend, (4, 4), dtypes.float64) for _ in initial]
    for tensor, values in zip(state, initial, strict=True):
        backend.write(tensor.data, values)

    def traced(x):
        results, new = compute([*state, x], 0)
        for number, value in [(number, value.detach()) for number, value in new.items()]:
            state[number].assign(value)
        return results

    actual = run(backend, traced, x)
    expected, new = compute([*initial, x], 1)
    expected += [new.get(number, values) for number, values in enumerate(initial)]
    np.testing.assert_allclose(
        [*actual, *(s.numpy() for s in state)], expected, rtol=1e-9, atol=1e-12
    )


# Each maps 4 x 4 matrices to another, and takes the module to find its ops in.
STEPS = [
    lambda f, a, b: a + b,
    lambda f, a, b: a * b * 0.5,
    lambda f, a, b: (a + 0) * 1 - 0,
    lambda f, a, b: -(-a) / 1 + b * 0,  # noqa: B002
    lambda f, a, b: a * (b * 0 + 1).sum().detach() / 16,
    lambda f, a, b: f.tanh(a @ b),
    lambda f, a, b: a + a.mT @ b / 4,
    lambda f, a, b: a.mT.mT.mT,
    lambda f, a, b: a.reshape(2, 8).reshape(8, 2).mT.reshape(4, 4),
    lambda f, a, b: a.mean(0, keepdim=True) * b,
    lambda f, a, b: a[:, 1:2] + b[2],
    lambda f, a, b: a[[3, 0, 0, 1]],
    lambda f, a, b: f.softmax(a, 1) + f.gelu(b),
    lambda f, a, b: f.rms_norm(a + b, [4], b[0], 1e-2),
    lambda f, a, b: f.layer_norm(a, [4], None, None, 1e-2),
    lambda f, a, b: f.avg_pool2d(a[None], 3, 1, 1)[0],
    lambda f, a, b: f.scaled_dot_product_attention(a[None], b[None], a[None], is_causal=True)[0],
]
POLICIES = [*NAMED_POLICIES, {"binomial": 1}, {"memory_budget": "1GiB"}, lambda op: op.layer % 2]
blocks = st.lists(
    st.lists(st.tuples(st.sampled_from(STEPS), picks, picks), min_size=1, max_size=4),
    min_size=1,
    max_size=5,
)


def dirty_memory(backend, monkeypatch):
    """All that the back end hands out from now on is full of NaN."""
    allocate = backend.allocate

    def dirty(nbytes):
        memory = allocate(nbytes)
        backend.write(Array.dense(memory, 0, (nbytes,), dtypes.uint8), np.full(nbytes, 255))
        return memory

    for name in ("allocate", "borrow"):
        monkeypatch.setattr(backend, name, dirty)


def check_random_graph(device, dtype, tolerance, blocks, used, policy, inside):
    def loss(f, checkpoint, *values):
        def block(steps, *values):
            for step, a, b in steps:
                values += (step(f, values[~a % len(values)], values[~b % len(values)]),)
            return values

        for steps in blocks:
            values = checkpoint(partial(block, steps), *values)
        return sum((values[~pick % len(values)] * values[0]).sum() for pick in used)

    def ours(*leaves):
        total = loss(ops, engine.checkpoint, *leaves)
        if inside:
            total.backward()
        return total

    arrays = (np.random.default_rng(0).normal(size=(3, 4, 4)) / 2).astype(dtype)
    peers = [torch.tensor(x.astype(float), requires_grad=True) for x in arrays]
    expected = loss(functional, lambda block, *x: block(*x), *peers)
    expected.backward()
    leaves = [engine.tensor(x, True, device) for x in arrays]
    with pytest.MonkeyPatch.context() as monkeypatch:
        dirty_memory(open_device(device), monkeypatch)
        actual = engine.compile(ours, policy)(*leaves)
        if not inside:
            actual.backward()
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance, abs=tolerance)
    for x, peer in zip(leaves, peers, strict=True):
        assert (x.grad is None) == (peer.grad is None)
        if x.grad is not None:
            np.testing.assert_allclose(x.grad.numpy(), peer.grad, rtol=tolerance, atol=tolerance)


graphs = st.tuples(
    blocks, st.lists(picks, min_size=1, max_size=3), st.sampled_from(POLICIES), st.booleans()
)
seeded = partial(settings, deadline=None, derandomize=True, database=None)


@pytest.mark.slow
@seeded(max_examples=400)
@given(graphs)
def test_random_graphs_under_every_policy(graph):
    check_random_graph("reference", np.float64, 1e-9, *graph)


@seeded(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(graph=graphs)
def test_random_graphs_on_every_device(device, graph):
    check_random_graph(device, np.float32, 1e-4, *graph)


CHAINS = {
    "elementwise": lambda x: x * 1.0001,
    "matmul": lambda x: x @ IDENTITY * 1.0001,
    "views": lambda x: x.mT[:2],
}
IDENTITY = engine.tensor(np.eye(2), device="reference")


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_differentiates_without_recursion_in_linear_time(name):
    def calls_for(length):
        def chain(x):
            for _ in range(length):
                x = CHAINS[name](x)
            return [x]

        with cProfile.Profile() as profile:
            y, gradient = run(
                open_device("reference"), with_gradients(chain, 1), *np.ones((2, 2, 2))
            )
        np.testing.assert_allclose([y, gradient], 1 if name == "views" else 1.0001**length)
        return pstats.Stats(profile).total_calls

    assert calls_for(3000) < 10.5 * calls_for(300)


@pytest.mark.slow
def test_a_long_eager_chain_differentiates():
    y = x = engine.tensor(np.ones(2), requires_grad=True)
    for _ in range(10_000):
        y = y * 1.0001
    y.sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), 1.0001**10_000)


def stages_of(function, **options):
    explanation = engine.explain(function, engine.tensor(np.ones((2, 3), np.float32)), **options)
    return [(stage.name, stage.changes) for stage in explanation.passes if stage.changes]


def test_the_passes_repeat_until_nothing_changes():
    def function(x):
        ops.log(x)
        return ops.exp(-(-x * 1) + 0) * ops.exp(x)

    assert stages_of(function)[:4] == [
        ("eliminate dead code", {"log": -1}),
        ("fold constants", {"constant": -2, "multiply": -1, "add": -1}),
        ("simplify", {"negate": -2}),
        ("share subexpressions", {"exp": -1}),
    ]
    assert stages_of(function)[4:] == [("fuse elementwise", {"map": 1, "exp": -1, "multiply": -1})]


def test_constants_are_folded_but_no_nan_is_hidden(backend):
    def function(x):
        six = ops.exp(views.zeros((3,), x.dtype)) * 2 * 3
        return [x * 0, x - x, x / x, 0 / x, ops.where(six > 5, x, 0) * six]

    x = np.array([np.nan, np.inf, 0], np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            run(backend, function, x), [x * 0, x - x, x / x, 0 / x, x * 6]
        )
    kinds = {
        x.kind for x in Pipeline(trace(function, [Spec((3,), x.dtype)])).optimize().graph.nodes
    }
    assert not kinds & {"exp", "less", "where"}


def log_of_exp(node):
    if node.kind == "log" and (inner := node.inputs[0].node) and inner.kind == "exp":
        return inner.inputs[0]
    return None


def test_a_users_pass_joins_the_others():
    def function(x):
        return ops.log(ops.exp(ops.log(ops.exp(x)) * 1) + 0) - x

    assert ("log_of_exp", {"exp": -2, "log": -2}) in stages_of(function, passes=[log_of_exp])
    huge = engine.tensor(np.float32(1e4))
    assert np.isinf(engine.compile(function)(huge).item())
    assert engine.compile(function, passes=[log_of_exp])(huge).item() == 0


def test_a_wrong_pass_is_named():
    def shrink(node):
        return node.inputs[0].sum() if node.kind == "exp" else None

    def restless(node):
        return ops.exp(*node.inputs) if node.kind == "exp" else None

    with pytest.raises(ShapeError, match=r"shrink\(float32\[2, 3\], float32\[\]\)"):
        stages_of(ops.exp, passes=[shrink])
    with pytest.raises(RuntimeError, match="'restless' still changes"):
        stages_of(ops.exp, passes=[restless])


def test_a_graph_prints_readably():
    weight, x = (engine.tensor(np.ones((n, 3), np.float32), n == 4) for n in (4, 2))
    explanation = engine.explain(
        lambda x: engine.checkpoint(lambda x: ops.exp(ops.linear(x, weight)), x), x
    )
    assert "  v1: float32[2, 4] = matmul(input0, v0)\n" in explanation.traced
    assert explanation.graph.splitlines() == [
        "input0: float32[2, 3]",
        "input1: float32[2, 4]",
        "state0: float32[4, 3]",
        "block 0:",
        "  v0: float32[2, 4] = matmul(input0, state0, transposed=(False, True))",
        "backward:",
        "  v1: float32[2, 4], v2: float32[2, 4] = map(v0, input1, steps=exp multiply)",
        "  v3: float32[4, 3] = matmul(v2, input0, transposed=(True, False))",
        "return v1, v3",
    ]


def test_memory_is_reused_and_one_trace_serves_every_size():
    backend = open_device("cpu")
    weight = allocate(backend, (64, 64), dtypes.float32)
    backend.write(weight.data, 2 * np.eye(64))

    def layers(x):
        for _ in range(10):
            x = x @ weight
        return [x]

    program = Program.standalone(
        trace(layers, [Spec(("rows", 64), dtypes.float32)]), backend, {"rows": 100}
    )
    assert program.plan.nbytes == 2 * 100 * 64 * 4
    for rows in (100, 1, 37):
        np.testing.assert_array_equal(program(np.ones((rows, 64)))[0], np.full((rows, 64), 1024))
    with pytest.raises(ShapeError, match="limits"):
        program(np.ones((101, 64)))


def test_a_training_step_runs_tuned_kernels_and_copies_nothing_per_layer(tiny, backend):
    if backend.name in ("reference", "webgpu"):
        pytest.skip("it expands the norm and RoPE")
    model = LanguageModel(PretrainedModel.open(str(tiny)).config, backend.precisions[0])
    slots = attach(model, LoraConfig(8, 16, tuple(linear_layers(model))))
    if backend.fuses_lora:
        pad_weights_for_lora(model)
    weights = TrainableWeights(slots)
    step = Step(Sft(), model, weights, OptimizerSettings())
    planner = Planner(step, backend, Workload(BatchBounds(40, 1, 40, 40, 40), None, 64, 0))

    ops = [node.op for node in planner.plan_with(save_all).accumulate.compiled.graph.nodes]
    tuned = {
        "Attention",
        "AttentionBackward",
        "RmsNorm",
        "RmsNormBackward",
        "Rope",
        "LinearCrossEntropy",
    }
    assert tuned <= {type(op).__name__ for op in ops}
    casts = [op for op in ops if isinstance(op, Map) and [s.function for s in op.steps] == ["cast"]]
    # The positions as floats, and the zeros that the trained rows' gradients are added to.
    # In 16 bits, those sums are then rounded.
    rounded = [("tokens", 32)] * (model.dtype.itemsize == 2)
    assert [op.shape for op in casts] == [("tokens", 1), ("tokens", 32), *rounded]
    updates = [node for node in planner.apply.graph.nodes if isinstance(node.op, Map)]
    assert any({weights.master, step.state["mean"]} <= set(node.inputs) for node in updates)
