"""No pass and no memory plan may change a result."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.graph import dtypes
from engine.graph.graph import trace
from engine.graph.shapes import ShapeError, Spec
from engine.models.checkpoint import Checkpoint
from engine.models.decoder import LanguageModel
from engine.nn.adapting import attach, linear_layers
from engine.nn.lora import LoraSettings
from engine.nn.storage import TrainableWeights, allocate
from engine.ops import views
from engine.ops.elementwise import Map, sin
from engine.ops.matmul import add_matmul
from engine.passes.policies import save_all
from engine.runtime.devices import open_device
from engine.runtime.program import Program
from engine.train.optimizers import OptimizerSettings
from engine.train.planning import Planner, Workload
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
        lambda a, b: views.split(views.concatenate([a, b]), [1, 4, 3])[1],
        lambda a, b: np.hstack([a, b])[:, 1:5],
    ),
    "swap": (lambda a, b: views.concatenate(views.halves(a)[::-1]), lambda a, b: np.roll(a, 2, 1)),
}
picks = st.integers(0, 5)  # counted back from the newest value, so that chains are deep
moves = st.lists(st.tuples(st.sampled_from(list(MOVES)), picks, picks), min_size=1, max_size=12)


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
        for number, value in new.items():
            state[number].assign(value)
        return results

    actual = run(backend, traced, x)
    expected, new = compute([*initial, x], 1)
    expected += [new.get(number, values) for number, values in enumerate(initial)]
    np.testing.assert_allclose(
        [*actual, *(s.numpy() for s in state)], expected, rtol=1e-9, atol=1e-12
    )


def test_a_long_chain_differentiates_without_recursion():
    def chain(x):
        for _ in range(1500):
            x = x * 1.001
        return [x]

    _, gradient = run(open_device("reference"), with_gradients(chain, 1), np.ones(2), np.ones(2))
    np.testing.assert_allclose(gradient, 1.001**1500)


def test_memory_is_reused_and_one_trace_serves_every_size():
    backend = open_device("cpu")
    weight = allocate(backend, (64, 64), dtypes.float32)
    backend.write(weight.data, 2 * np.eye(64))

    def layers(x):
        for _ in range(10):
            x = x @ weight
        return [x]

    program = Program.alone(
        trace(layers, [Spec(("rows", 64), dtypes.float32)]), backend, {"rows": 100}
    )
    assert program.plan.nbytes == 2 * 100 * 64 * 4
    for rows in (100, 1, 37):
        np.testing.assert_array_equal(program(np.ones((rows, 64)))[0], np.full((rows, 64), 1024))
    with pytest.raises(ShapeError, match="limits"):
        program(np.ones((101, 64)))


def test_a_training_step_runs_tuned_kernels_and_copies_nothing_per_layer(tiny, backend):
    if backend.name == "reference":
        pytest.skip("the reference expands everything")
    model = LanguageModel(Checkpoint.open(str(tiny)).config, backend.precisions[0])
    slots = attach(model, LoraSettings(4, 8, tuple(linear_layers(model))))
    weights = TrainableWeights(slots)
    step = Step(model, weights, OptimizerSettings())
    planner = Planner(step, backend, Workload([range(40)], [], 1, 64, 0))

    ops = [node.op for node in planner.following(save_all).accumulate.blueprint.graph.nodes]
    tuned = {
        "Attention",
        "AttentionBackward",
        "RmsNorm",
        "RmsNormBackward",
        "Rope",
        "LabelLogProbs",
    }
    assert tuned <= {type(op).__name__ for op in ops}
    casts = [op for op in ops if isinstance(op, Map) and [s.function for s in op.steps] == ["cast"]]
    # The positions as floats, and the zeros that the trained rows' gradients are added to.
    assert [op.shape for op in casts] == [("tokens", 1), ("tokens", 32)]
    updates = [node for node in planner.apply.graph.nodes if isinstance(node.op, Map)]
    assert any({weights.master, step.optimizer.mean} <= set(node.inputs) for node in updates)
