"""One table of ops: values and gradients against PyTorch in float64, on every back end."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional

import engine
from engine import ops
from engine.backends.cpu import maps
from engine.graph.dtypes import HALVES, bfloat16, float16
from engine.graph.shapes import ShapeError
from engine.ops import elementwise, views
from engine.ops.activations import Geglu
from engine.ops.attention import attention
from engine.ops.dropout import dropout
from engine.ops.head import label_log_probs
from engine.ops.indexing import put_rows, take_rows
from engine.ops.matmul import add_matmul
from engine.ops.norm import add_layer_norm, add_rms_norm
from engine.ops.reduce import row_logsumexp, row_max
from engine.ops.rope import rope
from engine.runtime.devices import open_device
from tests.support.programs import relative_error, run, with_gradients


class Case(NamedTuple):
    operands: list  # a shape stands for random floats
    ours: object
    theirs: object = None  # by default the same function
    frozen: int = 0  # trailing float operands that have no gradient, and stay in the wide type


def ints(*values):
    return np.array(values, np.int32)


def torch_attention(size, scale=None, window=10**6, cap=0):
    def attend(q, k, v, spans):
        def heads(x, start, length):
            x = x[start : start + length].unflatten(1, (-1, size)).transpose(0, 1)
            return x.repeat_interleave(q.shape[1] // size // len(x), 0)

        outputs = []
        for first_query, queries, first_key, keys in spans.tolist():
            mask = torch.ones(queries, keys, dtype=bool).tril(keys - queries)
            mask = mask.triu(keys - queries - window + 1)
            scores = heads(q, first_query, queries) @ heads(k, first_key, keys).mT
            scores = capped(scores * (scale or size**-0.5), cap).masked_fill(~mask, -torch.inf)
            output = scores.softmax(-1) @ heads(v, first_key, keys)
            outputs.append(output.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    return attend


def gelu(x):
    return functional.gelu(x, approximate="tanh")


def capped(x, cap):
    return cap * torch.tanh(x / cap) if cap else x


def attention_case(heads, kv_heads, size, *lengths, **options):
    """Each length is (queries, keys)."""
    queries, keys = np.cumsum([(0, 0), *lengths], axis=0).T
    spans = ints(*zip(queries, np.diff(queries), keys, np.diff(keys), strict=False))
    kv, longest = (int(keys[-1]), kv_heads * size), max(n for _, n in lengths)
    return Case(
        [(int(queries[-1]), heads * size), kv, kv, spans],
        lambda *x: attention(*x, head_size=size, longest=longest, **options),
        torch_attention(size, **options),
    )


def rope_case(tokens, heads, size, half):
    def theirs(x, cos, sin):
        a, b, rest = x.reshape(tokens, heads, size).tensor_split([half, 2 * half], -1)
        cos, sin = cos[:, None], sin[:, None]
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).flatten(1)

    return Case(
        [(tokens, heads * size), *[(tokens, half)] * 2], lambda *x: rope(*x, size), theirs, frozen=2
    )


def norm_case(rows, width):
    return Case(
        [(rows, width), (rows, width), (width,)],
        lambda x, delta, gain: add_rms_norm(x, delta, gain, 1e-2),
        lambda x, delta, gain: (x + delta, functional.rms_norm(x + delta, [width], gain, 1e-2)),
    )


def head_case(rows, width, vocabulary, cap=0.0):
    return Case(
        [(rows, width), (vocabulary, width), ints(*np.arange(rows) * 7 % vocabulary)],
        lambda x, head, labels: label_log_probs(x * 0.25, head, labels, cap)[0],
        lambda x, head, labels: (
            -functional.cross_entropy(capped(x * 0.25 @ head.T, cap), labels, reduction="none")
        ),
    )


CASES = {
    "arithmetic": Case(
        [(3, 1, 5), (4, 1), ()], lambda a, b, c: (a - b) * c + 2 / (b * b + 1) - a / 3
    ),
    "functions": Case(
        [(4, 8)],
        lambda x: (
            ops.log(ops.exp(x) + 1) * ops.sqrt(x * x + 1) + elementwise.sin(x) * elementwise.cos(-x)
        ),
        lambda x: (x.exp() + 1).log() * (x * x + 1).sqrt() + x.sin() * x.cos(),
    ),
    "where": Case(
        [(6, 3), (3,)],
        lambda a, b: ops.where((a > b) & (a <= 1), a, b * 2),
        lambda a, b: torch.where((a > b) & (a <= 1), a, b * 2),
    ),
    "swiglu": Case(
        [(70, 512)],
        lambda x: ops.swiglu(*views.halves(x)),
        lambda x: functional.silu(x[:, :256]) * x[:, 256:],
    ),
    "gelu": Case(
        [(9, 16), (9, 16)],
        lambda x, up: (*Geglu()(4 * x), *Geglu()(x, up)),
        lambda x, up: (gelu(4 * x), gelu(x) * up),
    ),
    "sum": Case([(3, 300, 2)], lambda x: (x.sum(1), x.sum(-1, keepdim=True))),
    "max": Case(
        [(5, 9)],
        lambda x: (row_max(x), row_logsumexp(x)),
        lambda x: (x.amax(-1, True), x.logsumexp(-1, True)),
    ),
    "views": Case(
        [(2, 3, 4)],
        lambda x: views.concatenate([views.permute(x, 2, 0, 1).reshape(4, 6), x.reshape(6, 4).mT]),
        lambda x: torch.cat([x.permute(2, 0, 1).reshape(4, 6), x.reshape(6, 4).mT], -1),
    ),
    "matmul": Case([(67, 131), (131, 45)], lambda a, b: a @ b),
    "matmul, transposed": Case([(131, 67), (45, 131)], lambda a, b: a.mT @ b.mT),
    "matmul, in panels": Case([(660, 650), (20, 650)], lambda a, b: a @ b.mT),
    "matmul, vectors": Case([(5, 1), (1, 7)], lambda a, b: (a @ b, a.mT @ a, b @ b.mT)),
    "matmul, batched": Case([(2, 1, 3, 4), (3, 4, 5)], lambda a, b: a @ b),
    "linear, few rows": Case([(1, 3, 33), (9, 33), (9,)], ops.linear, functional.linear),
    "add_matmul": Case(
        [(3, 5), (3, 2), (5, 2)],
        lambda c, a, b: add_matmul(c, a, b.mT),
        lambda c, a, b: c + a @ b.mT,
    ),
    "gather": Case([(6, 300), ints(5, 0, 5, 2, 5)], take_rows, lambda x, i: x[i]),
    "put": Case([(6, 8), ints(4, 1), (2, 8)], put_rows, lambda x, i, rows: x.index_put((i,), rows)),
    "norm": Case(
        [(3, 16), (16,)],
        lambda x, gain: add_rms_norm(x, None, gain, 1e-2)[1],
        lambda x, gain: functional.rms_norm(x, [16], gain, 1e-2),
    ),
    "norm of each head, with an offset": Case(
        [(3, 48), (16,)],
        lambda x, gain: add_rms_norm(x, None, gain, 1e-2, 1.0)[1],
        lambda x, gain: functional.rms_norm(x.view(3, 3, 16), [16], 1 + gain, 1e-2).flatten(1),
    ),
    "layer norm": Case(
        [(5, 24), (5, 24), (24,), (24,)],
        lambda *x: add_layer_norm(*x, 1e-2),
        lambda x, delta, *affine: (
            x + delta,
            functional.layer_norm(x + delta, [24], *affine, 1e-2),
        ),
    ),
    "residual norm": norm_case(5, 576),
    "residual norm, odd": norm_case(2, 601),
    "rope": rope_case(5, 3, 16, 8),
    "rope, odd": rope_case(2, 5, 6, 3),
    "rope, of part of a head": rope_case(3, 2, 16, 6),
    "attention": attention_case(6, 2, 16, (101, 101), (1, 1), (0, 0), (49, 49)),
    "attention, after a prefix": attention_case(2, 2, 8, (1, 9), (50, 60)),
    "attention, odd heads": attention_case(3, 1, 6, (4, 4), (3, 3)),
    "attention, in a window": attention_case(2, 1, 8, (150, 150), (3, 3), (2, 30), window=7),
    "attention, capped": attention_case(2, 1, 8, (70, 70), (5, 9), scale=0.5, window=66, cap=2.0),
    "head, capped": head_case(260, 8, 40, cap=1.5),
    "head": head_case(5, 16, 1000),
    "head, in chunks": head_case(300, 8, 37),
}


def listed(function):
    return lambda *x: list(y) if isinstance(y := function(*x), tuple) else [y]


def check(case, backend, dtype, tolerance):
    random = np.random.default_rng(0)
    wide = np.float32 if dtype in HALVES else dtype
    types = [dtype] * (len(case.operands) - case.frozen) + [wide] * case.frozen
    operands = [
        np.asarray(random.normal(size=x)).astype(kind) if isinstance(x, tuple) else x
        for x, kind in zip(case.operands, types, strict=True)
    ]
    peers = [
        torch.tensor(x).long()
        if x.dtype == np.int32
        else torch.tensor(x.astype(float), requires_grad=True)
        for x in operands
    ]
    outputs = listed(case.theirs or case.ours)(*peers)
    weights = [np.asarray(random.normal(size=y.shape)).astype(dtype) for y in outputs]
    sum(
        (y * torch.tensor(w.astype(float))).sum() for y, w in zip(outputs, weights, strict=True)
    ).backward()
    expected = [y.detach() for y in outputs] + [x.grad for x in peers if x.requires_grad]

    actual = run(backend, with_gradients(listed(case.ours), len(operands)), *operands, *weights)

    pairs = list(zip(actual, expected, strict=True))[: len(actual) - case.frozen]
    assert max(relative_error(ours, theirs.numpy()) for ours, theirs in pairs) < tolerance
    assert not any(np.isnan(ours.astype(float)).any() for ours in actual)


@pytest.mark.parametrize("name", CASES)
def test_float32(name, backend):
    check(CASES[name], backend, np.float32, 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_float64_is_exact(name):
    check(CASES[name], open_device("cpu"), np.float64, 1e-12)


@pytest.mark.parametrize("name", CASES)
def test_bfloat16(name, backend):
    check(CASES[name], backend, bfloat16, 3e-2)


@pytest.mark.parametrize("name", CASES)
def test_float16(name, backend):
    check(CASES[name], backend, float16, 4e-3)


def test_dropout_is_fair_and_the_same_on_every_device(backend):
    def masks(x, keys):
        return [dropout(x, keys, 0.25, site) for site in (0, 1)]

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


def test_eager_gradients_accumulate(device):
    values = np.array([[1, -2], [3, 0.5]], np.float32)
    x = engine.tensor(values, requires_grad=True, device=device)
    for _ in range(2):
        loss = (x * x).sum()
        loss.backward()
    assert loss.numpy() == 14.25
    np.testing.assert_array_equal(x.grad.numpy(), 4 * values)


def test_a_shape_error_names_the_op_and_its_operands():
    x = engine.tensor(np.ones((2, 3), np.float32))
    with pytest.raises(ShapeError, match=r"Matmul.*float32\[2, 3\], float32\[2, 3\].*inner"):
        x @ x
