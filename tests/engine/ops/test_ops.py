"""One table of ops: values and gradients against PyTorch in float64, on every back end."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import engine
from engine import ops
from engine.backends.cpu import maps
from engine.graph.dtypes import FLOATS, HALVES, bfloat16, float16, widened
from engine.graph.graph import trace
from engine.graph.shapes import Spec
from engine.ops.indexing import take_rows
from engine.ops.linear_cross_entropy import label_log_probs
from engine.ops.noise import keyed_dropout
from engine.runtime.devices import open_device
from tests.support import op_table
from tests.support.op_table import CASES, INTERNAL, PUBLIC, Drawn, N, ints
from tests.support.programs import relative_error, run, with_gradients

SIZED = [name for name, case in CASES.items() if repr(N) in repr(case.operands)]


def listed(function):
    return lambda *x: list(y) if isinstance(y := function(*x), tuple) else [y]


def drawn(case, dtype, n=3, scale=1):
    random, operands = np.random.default_rng(0), []
    for number, x in enumerate(case.operands, start=case.frozen - len(case.operands)):
        if isinstance(x, tuple):
            shape, draw = (
                x if isinstance(x, Drawn) else (x, lambda r, size: r.normal(0, scale, size))
            )
            x = np.asarray(draw(random, [n if dim == N else dim for dim in shape]))
        kind = np.dtype(dtype) if number < 0 else widened(np.dtype(dtype))
        operands.append(x.astype(kind) if x.dtype == float else x)
    return operands


def from_torch(case, operands):
    """A random gradient for each output; and the outputs, then the gradients of the operands."""
    peers = [
        torch.tensor(x.astype(float), requires_grad=True)
        if x.dtype in FLOATS
        else torch.tensor(x if x.dtype == bool else x.astype(int))
        for x in operands
    ]
    outputs, random = listed(case.theirs or case.ours)(*peers), np.random.default_rng(1)
    dtype = next(x.dtype for x in operands if x.dtype in FLOATS)
    seeds = [np.asarray(random.normal(size=y.shape)).astype(dtype) for y in outputs]
    torch.autograd.backward(outputs, [torch.tensor(x.astype(float)) for x in seeds])
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in peers if x.requires_grad]
    return seeds, [y.detach().numpy() for y in outputs + grads[: len(grads) - case.frozen]]


def assert_close(actual, expected, tolerance):
    assert len(actual) >= len(expected)
    assert all(np.isfinite(x.astype(float)).all() for x in actual)
    assert max(map(relative_error, actual, expected)) < tolerance


def check(case, backend, dtype, tolerance, **draws):
    operands = drawn(case, dtype, **draws)
    seeds, expected = from_torch(case, operands)
    actual = run(backend, with_gradients(listed(case.ours), len(operands)), *operands, *seeds)
    assert_close(actual, expected, tolerance)


def test_the_table_has_every_public_op():
    """An op counts if a case calls it, and not if only PyTorch's side or another op does."""
    public = {getattr(ops, name): name for name in ops.__all__}
    called = {public.get(getattr(case.ours, "func", case.ours)) for case in CASES.values()}

    def noting(name, op):
        def noted(*arguments, **options):
            called.add(name)
            return op(*arguments, **options)

        return noted

    with pytest.MonkeyPatch.context() as patch:
        for op, name in public.items():
            patch.setattr(ops, name, noting(name, op))
        for case in CASES.values():
            trace(listed(case.ours), [Spec(x.shape, x.dtype) for x in drawn(case, np.float32)])
    assert set(ops.__all__) - called == {"dropout"}  # whose mask is not PyTorch's


@pytest.mark.parametrize("name", CASES)
def test_float32(name, backend):
    check(CASES[name], backend, np.float32, 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_float64_is_exact(name):
    check(CASES[name], open_device("cpu"), np.float64, 1e-12)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(bfloat16, 3e-2), (float16, 4e-3)], ids=["bf16", "fp16"]
)
class TestHalves:
    @pytest.mark.parametrize("name", INTERNAL)
    def test_kernels(self, name, backend, dtype, tolerance):
        check(CASES[name], backend, dtype, tolerance)

    @pytest.mark.parametrize("name", PUBLIC)
    def test_expansions(self, name, dtype, tolerance):
        check(CASES[name], open_device("reference"), dtype, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("n", [1, 0])
@pytest.mark.parametrize("name", SIZED)
def test_one_row_and_none(name, n, backend):
    check(CASES[name], backend, np.float32, 1e-5, n=n)


@pytest.mark.parametrize("name", PUBLIC)
def test_operands_that_are_not_contiguous(name, backend):
    def spread(x):
        """With its axes reversed, and a gap after each row."""
        return np.pad(x.T, [(0, 1)] * x.ndim) if x.ndim else x

    def viewed(x):
        return x[(slice(-1),) * x.ndim].permute(*reversed(range(x.ndim)))

    case = CASES[name]
    operands = drawn(case, np.float32)
    seeds, expected = from_torch(case, operands)
    function = with_gradients(lambda *x: listed(case.ours)(*map(viewed, x)), len(operands))
    actual = run(backend, function, *map(spread, operands), *seeds)
    assert_close(actual, expected[: len(seeds)] + list(map(spread, expected[len(seeds) :])), 1e-5)


@pytest.mark.parametrize("name", PUBLIC)
def test_magnitudes_of_1e4(name, backend):
    """A softmax saturates there, so rounding decides its gradients. They need only be finite."""
    case = CASES[name]
    operands = drawn(case, np.float32, scale=1e4)
    seeds, expected = from_torch(case, operands)
    actual = run(backend, with_gradients(listed(case.ours), len(operands)), *operands, *seeds)
    assert_close(
        actual, expected[: len(seeds) if name.startswith(("attention", "softmax")) else None], 1e-5
    )


@pytest.mark.parametrize("name", CASES)
def test_eagerly(name):
    case = CASES[name]
    operands = drawn(case, np.float64)
    seeds, expected = from_torch(case, operands)
    tensors = [engine.tensor(x, x.dtype in FLOATS) for x in operands]
    outputs = listed(case.ours)(*tensors)
    for output, seed in zip(outputs, seeds, strict=True):
        output.backward(engine.tensor(seed))
    grads = [x.grad for x in tensors if x.grad is not None]
    assert_close([x.numpy() for x in outputs + grads], expected, 1e-12)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.smooth])
def test_finite_differences(name):
    case, random = CASES[name], np.random.default_rng(2)
    operands = drawn(case, np.float64)
    seeds, _ = from_torch(case, operands)
    compute = partial(run, open_device("reference"))
    found = compute(with_gradients(listed(case.ours), len(operands)), *operands, *seeds)
    floats = [n for n, x in enumerate(operands[: len(operands) - case.frozen]) if x.dtype == float]

    def moved(number, step):
        shifted = [x + step if n == number else x for n, x in enumerate(operands)]
        return sum(map(np.vdot, compute(listed(case.ours), *map(np.asarray, shifted)), seeds))

    assert floats
    for number, gradient in zip(floats, found[len(seeds) :][: len(floats)], strict=True):
        direction = random.normal(size=gradient.shape)
        slope = (moved(number, 1e-6 * direction) - moved(number, -1e-6 * direction)) / 2e-6
        assert np.vdot(gradient, direction) == pytest.approx(slope, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("name", INTERNAL)
def test_tuned_kernels_equal_their_expansions(name, backend):
    case = CASES[name]
    operands = drawn(case, np.float32)
    operands += from_torch(case, operands)[0]
    function = with_gradients(listed(case.ours), len(case.operands))
    expanded = run(open_device("reference"), function, *operands)
    assert_close(run(backend, function, *operands), expanded, 1e-5)


def pairs(low, high):
    return st.tuples(*[st.integers(low, high)] * 2)


POOLING = {
    "kernel_size": pairs(1, 4),
    "stride": pairs(1, 3),
    "padding": pairs(0, 2),
    "ceil_mode": st.booleans(),
}
SCALES = st.tuples(*[st.sampled_from([0.3, 0.5, 0.7, 1, 1.1, 1.5, 2, 2.3, 3])] * 2)
LINEAR = {"mode": st.just("bilinear"), "align_corners": st.booleans()}
WINDOWS = [
    (
        "avg_pool2d",
        POOLING
        | {"count_include_pad": st.booleans(), "divisor_override": st.sampled_from([None, 3])},
    ),
    ("max_pool2d", POOLING | {"dilation": pairs(1, 2)}),
    ("adaptive_avg_pool2d", {"output_size": pairs(1, 12)}),
    ("interpolate", {"size": pairs(1, 50)}),
    ("interpolate", {"scale_factor": SCALES}),
    ("interpolate", LINEAR | {"size": pairs(1, 20)}),
    ("interpolate", LINEAR | {"scale_factor": SCALES}),
    ("conv2d", {"stride": pairs(1, 3), "padding": pairs(0, 3), "dilation": pairs(1, 3)}),
    ("conv2d", {"padding": st.sampled_from(["same", "valid"]), "dilation": pairs(1, 3)}),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "options"), WINDOWS)
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(size=pairs(1, 14), data=st.data())
def test_windows_of_any_geometry(name, options, size, data):
    options, random = data.draw(st.fixed_dictionaries(options)), np.random.default_rng(0)
    shapes = [(2, 2, *size), (3, 2, 2, 3)][: 1 + (name == "conv2d")]
    arrays = [random.normal(size=shape).astype(np.float32) for shape in shapes]
    ours = partial(
        getattr(ops, name), *(engine.tensor(x, device="reference") for x in arrays), **options
    )
    try:
        expected = getattr(functional, name)(*map(torch.tensor, arrays), **options)
    except RuntimeError:
        with pytest.raises(ValueError, match=r"window|padding|size"):
            ours()
        return
    if "mode" not in options and "scale_factor" in options:
        # At these sizes PyTorch ignores the factor, but only for small images.
        ratios = np.array(expected.shape[2:]) / size
        assume(not any(np.isin(ratios, (1, 2)) & (ratios != options["scale_factor"])))
    np.testing.assert_allclose(ours().numpy(), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.int64])
def test_whole_numbers(dtype, backend):
    def function(x):
        return [x.sum(), x.amax(0), x.amin(1), x.argmax(1), x.argmax(), x[:, ::2], x[[2, 0]].mT]

    top = 1 if dtype is bool else min(np.iinfo(dtype).max, 2**56)
    x = np.random.default_rng(0).integers(top, size=(3, 16), endpoint=True).astype(dtype)
    expected = [
        x.sum(dtype=int),
        x.max(0),
        x.min(1),
        x.argmax(1),
        x.argmax(),
        x[:, ::2],
        x[[2, 0]].T,
    ]
    for ours, theirs in zip(run(backend, function, x), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_casts_round_and_pass_the_gradient(dtype, backend):
    x, seed = np.random.default_rng(0).normal(0, 9, (2, 50)).astype(np.float32)
    y, gradient = run(backend, with_gradients(lambda x: [x.to(dtype).to(np.float32)], 1), x, seed)
    np.testing.assert_array_equal([y, gradient], np.array([x, seed]).astype(dtype).astype(float))
    np.testing.assert_array_equal(run(backend, lambda x: [x.to("int32")], x)[0], x.astype(int))


def test_nan_and_infinity_go_where_pytorch_takes_them(backend):
    def function(f, x):
        images = x.reshape(1, 3, 2, 2)
        curves = [
            f.relu(x),
            f.leaky_relu(x),
            f.elu(x),
            f.softplus(x),
            f.tanh(x),
            f.sigmoid(x),
            abs(x),
        ]
        return [*curves, f.softmax(x[:2], 1), x.amax(1), x.argmax(1), f.max_pool2d(images, 2)]

    x = np.array([[1, np.nan, 3, np.nan], [-np.inf, 0, 2, 2], [np.inf, 1, -1, 0]], np.float32)
    found, expected = run(backend, partial(function, ops), x), function(functional, torch.tensor(x))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_binary_cross_entropy_of_certainty():
    case = op_table.named(
        "binary_cross_entropy", np.array([0.0, 0, 1, 1]), np.array([0.0, 1, 0, 1]), frozen=1
    )
    check(case, open_device("cpu"), np.float64, 1e-7)


def test_what_is_masked_out_may_hold_anything():
    scores = engine.tensor([[0.0, 1], [np.nan, np.inf]], requires_grad=True)
    loss = ops.masked_cross_entropy(scores, engine.tensor([1, -100]), engine.tensor([True, False]))
    loss.backward()
    assert loss.item() == pytest.approx(np.log1p(np.exp(-1)))
    assert scores.grad.numpy()[1].tolist() == [0, 0]


def test_dropout_is_fair_and_the_same_on_every_device(backend):
    def masks(x, keys):
        return [keyed_dropout(x, keys, 0.25, site) for site in (0, 1)]

    operands = np.full((200, 300), 3, np.float32), np.arange(200, dtype=np.int32)
    first, second = found = run(backend, masks, *operands)
    np.testing.assert_array_equal(found, run(open_device("reference"), masks, *operands))
    assert set(first.ravel()) == {0, 4}
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert np.mean(a == 0) == pytest.approx(0.25, abs=0.01)
        assert np.mean((a == 0) & (b == 0)) == pytest.approx(0.25**2, abs=0.005)


def test_whole_numbers_are_gathered_exactly(backend):
    table, index = ints([2**31 - 1], [-(2**22)], [7]), ints(1, 0, 0)
    np.testing.assert_array_equal(
        run(backend, lambda *x: [take_rows(*x)], table, index)[0], table[index]
    )


def test_maps_that_differ_in_a_number_share_a_kernel():
    backend, x = open_device("cpu"), np.ones(3, np.float32)
    assert run(backend, lambda x: [x * 2.5], x)[0][0] == 2.5
    compiled = maps._compile.cache_info().misses
    assert run(backend, lambda x: [x * -np.inf], x)[0][0] == -np.inf
    assert maps._compile.cache_info().misses == compiled


def test_exp_over_its_whole_range(backend):
    x = np.concatenate([np.linspace(-86, 88.7, 996), [-1e4, -np.inf, 1e4, np.nan]]).astype(
        np.float32
    )
    (y,) = run(backend, lambda x: [ops.exp(x)], x)
    np.testing.assert_allclose(y[:-4], np.exp(x[:-4].astype(float)), rtol=5e-6)
    np.testing.assert_array_equal(y[-4:], [0, 0, np.inf, np.nan])


def test_head_names_the_first_likeliest_token_and_keeps_nan(backend):
    head = np.zeros((70, 8), np.float32)
    head[[40, 66], 0] = head[69, 1] = 3
    hidden = np.eye(8, dtype=np.float32)[:4]
    hidden[3, 0] = np.nan
    log_probs, likeliest = run(backend, label_log_probs, hidden, head, ints(0, 0, 0, 0))
    assert likeliest[:3].tolist() == [40, 69, 0]
    assert np.isnan(log_probs).tolist() == [False, False, False, True]
