"""Rows of uneven length fill their packs."""

import numpy as np
import pytest

from engine.backends.cuda.backend import CudaBackend
from engine.data.batching.bounds import BatchBounds
from engine.data.batching.packing import Packer, pack_specs
from engine.data.examples import Example
from engine.runtime.devices import AbsentGpu, planning_device

ROWS, STEPS = 8, 200


@pytest.mark.parametrize("size", ["micro_tokens", "min_micro_tokens"])
def test_cuda_pads_rows_of_50_to_2000_tokens_by_under_5_percent(size):
    backend = planning_device("cuda")
    lengths = np.random.default_rng(0).integers(50, 2001, ROWS * STEPS)
    rows = [Example(np.ones(n, np.int32), np.arange(n) >= 2 * n // 3) for n in lengths]
    packer = Packer.for_bounds(BatchBounds.of(rows, ROWS), getattr(backend, size), backend)
    packs = [pack for i in range(0, len(rows), ROWS) for pack in packer(rows[i : i + ROWS])]
    assert 0.95 < lengths.sum() / sum(len(pack.tokens[0]) for pack in packs) <= 1
    assert 0.95 < sum(len(row.scored) for row in rows) / sum(len(pack.rows) for pack in packs) <= 1


def packed_for_old_cudnn(lengths, micro_tokens):
    rows = [Example(np.ones(n, np.int32), np.arange(n) > 0) for n in lengths]
    backend = CudaBackend(AbsentGpu(cudnn_version=91900))
    packer = Packer.for_bounds(BatchBounds.of(rows, len(rows)), micro_tokens, backend)
    return packer.limits, list(packer(rows))


@pytest.mark.parametrize("seed", range(40))
def test_before_cudnn_9_26_no_span_is_empty(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, random.choice([3, 17, 600]), random.integers(1, 70))
    limits, packs = packed_for_old_cudnn(lengths, int(random.choice([16, 256, 8192])))
    assert sum(len(pack.examples) for pack in packs) == len(lengths)
    for pack in packs:
        ids, _, seq_offsets, _ = pack.tokens
        assert (seq_offsets[:, 0] == np.cumsum(seq_offsets[:, 1]) - seq_offsets[:, 1]).all()
        assert (seq_offsets[:, 1].sum(), seq_offsets[:, 1].all()) == (len(ids), True)
        assert seq_offsets[:, 3].max() <= limits.max_seqlen
        for values, spec in zip(pack.inputs, pack_specs(limits), strict=True):
            assert len(values) <= limits.sizes[spec.shape[0]]


def test_full_rows_then_need_no_padding():
    _, (pack,) = packed_for_old_cudnn([2048] * 4, 8192)
    assert (len(pack.tokens[0]), pack.num_seqs) == (8192, 4)
