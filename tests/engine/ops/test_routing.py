"""The choice and the sort of experts, and grouped matmuls on each format of weights."""

from itertools import pairwise

import gguf
import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine.backends.cpu import mxfp4
from engine.backends.cpu.quantization import Rows, encode
from engine.graph import dtypes
from engine.models.weight_formats.mxfp4 import Mxfp4
from engine.models.weight_formats.nf4 import Nf4
from engine.models.weight_formats.packed import Packed
from engine.ops.mxfp4 import Stored
from engine.ops.routing import Routing
from engine.runtime.device_runner import DeviceRunner
from tests.support.models import through_nf4
from tests.support.programs import relative_error, run, with_gradients


def routed(backend, scores, k):
    return run(backend, lambda x: list(Routing.of(x, k)[1:]), scores.astype(np.float32))


@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(1, 1, 1), (1, 8, 2), (7, 3, 3), (300, 130, 8)]
)
def test_assignments_are_the_top_k_sorted_by_expert(backend, tokens, experts, k):
    scores = np.random.default_rng(0).normal(size=(tokens, experts))
    scores[:, experts // 2] -= 100  # which no token chooses, unless it must
    mask, sources, cells, positions, offsets = routed(backend, scores, k)
    chosen = torch.tensor(scores).topk(k).indices.sort().values.flatten()
    by_expert, order = chosen.sort(stable=True)
    assert mask.nonzero()[1].tolist() == chosen.tolist()
    assert sources.tolist() == (order // k).tolist()
    assert cells.tolist() == (order // k * experts + by_expert).tolist()
    assert positions.tolist() == order.argsort().tolist()
    assert np.diff(offsets, prepend=0).tolist() == [0, *chosen.bincount(minlength=experts)]


def test_every_token_gets_k_experts_whatever_its_scores(backend):
    """Or the sort would write past its outputs, before a run could say that it has diverged."""
    nan, inf = np.nan, np.inf
    scores = [[0, -0.0, 0, 0], [nan] * 4, [nan, -1, nan, 2], [-inf, nan, inf, -inf], [1, 2, 2, 2]]
    mask, *_ = routed(backend, np.array(scores), 2)
    assert mask.nonzero()[1].reshape(-1, 2).tolist() == [[0, 1], [0, 1], [1, 3], [0, 2], [1, 2]]


def as_transformers_reads(stored):
    blocks = torch.tensor(stored.codes).reshape(1, len(stored.codes), -1, 16)
    scales = torch.tensor(stored.scales)[None]
    return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0].T.numpy()


FORMATS = {
    "packed": (
        lambda *shape: Packed(*shape, dtypes.bfloat16),
        lambda x: x.astype(dtypes.bfloat16),
    ),
    "nf4": (lambda *shape: Nf4(*shape, 256), lambda x: through_nf4(torch.tensor(x)).numpy()),
    "mxfp4": (Mxfp4, lambda x: as_transformers_reads(mxfp4.quantize(x))),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(dtypes.float32, 1e-5), (dtypes.bfloat16, 1e-2)])
@pytest.mark.parametrize(
    ("kind", "rows", "columns"),
    [
        *[(kind, 128, 96) for kind in FORMATS],
        *[("nf4", 5, 37), ("nf4", 6, 800), ("mxfp4", 775, 32), ("mxfp4", 3, 800)],
    ],
)
def test_grouped_matmuls_on_frozen_weights(backend, kind, rows, columns, dtype, tolerance):
    random, offsets = np.random.default_rng(0), np.array([0, 1, 1, 36], np.int32)
    weight = random.normal(size=(3 * rows, columns)) * random.random((3 * rows, 1))
    (make, rounded), weight = FORMATS[kind], weight.astype(np.float32)
    stored = make({"w": 3 * rows}, columns)
    stored.load("w", [weight], DeviceRunner(backend))

    def product(acc, x, offsets):
        return stored.grouped_matmul(rows, columns)(acc, x, offsets, *stored.tensors(["w"]))

    acc, x, grad = (random.normal(size=(36, n)).astype(dtype) for n in (rows, columns, rows))
    output, _, dx = run(backend, with_gradients(product, 3), acc, x, offsets, grad)
    acc, x, grad = (values.astype(float) for values in (acc, x, grad))
    groups = list(zip(np.split(rounded(weight).astype(float), 3), pairwise(offsets), strict=True))
    assert (
        relative_error(output, acc + np.vstack([x[a:b] @ w.T for w, (a, b) in groups])) < tolerance
    )
    assert relative_error(dx, np.vstack([grad[a:b] @ w for w, (a, b) in groups])) < tolerance


def test_mxfp4_is_read_as_transformers_does_and_stored_again_exactly():
    random = np.random.default_rng(0)
    codes = random.integers(256, size=(50, 48), dtype=np.uint8)
    codes[:20] &= random.choice([0, 0x11, 0x99, 0xBB, 0xDD], (20, 1)).astype(np.uint8)
    stored = Stored(codes, random.integers(100, 140, (50, 3), np.uint8))
    values = mxfp4.dequantize(stored)
    np.testing.assert_array_equal(values.astype(np.float32), as_transformers_reads(stored))
    for noise in (None, *(np.full(values.shape, x, np.uint16) for x in (0, 65_535))):
        np.testing.assert_array_equal(mxfp4.dequantize(mxfp4.quantize(values, noise)), values)
    (encoded,) = encode([Rows(values, "MXFP4", 3 * 17, None, dtypes.float32, None)])
    in_gguf = gguf.dequantize(encoded.data, gguf.GGMLQuantizationType.MXFP4)
    np.testing.assert_array_equal(in_gguf, values.astype(np.float32))
