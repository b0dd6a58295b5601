"""Rows of uneven length fill their packs."""

import numpy as np
import pytest

from engine.data.demand import Demand
from engine.data.examples import Example
from engine.data.packing import Packer
from engine.runtime.devices import device_to_plan_for

ROWS, STEPS = 8, 200


@pytest.mark.parametrize("size", ["micro_tokens", "least_micro_tokens"])
def test_cuda_pads_rows_of_50_to_2000_tokens_by_under_5_percent(size):
    backend = device_to_plan_for("cuda")
    lengths = np.random.default_rng(0).integers(50, 2001, ROWS * STEPS)
    rows = [Example(np.ones(n, np.int32), np.arange(n) >= 2 * n // 3) for n in lengths]
    packer = Packer.meeting(Demand.of(rows, ROWS), getattr(backend, size), backend)
    packs = [pack for i in range(0, len(rows), ROWS) for pack in packer(rows[i : i + ROWS])]
    assert 0.95 < lengths.sum() / sum(len(pack.tokens[0]) for pack in packs) <= 1
    assert 0.95 < sum(len(row.scored) for row in rows) / sum(len(pack.rows) for pack in packs) <= 1
