"""Dividing work and weights among ranks."""

import itertools

import numpy as np
import pytest

from engine.data.batching.load_balancing import CostModel, balance_ranks
from engine.data.batching.prefixes import branches
from engine.data.examples import Example
from engine.distributed.process_group import SINGLE
from engine.graph.array import Array
from engine.host import resources
from engine.runtime import devices

PLAIN = CostModel(pair=0.001, scored=0.3, shares_prefixes=False)


def example(random, length, prefix=(), trained=0.3):
    ids = np.append(prefix, random.integers(1000, size=length)).astype(np.int32)
    return Example(ids, np.append(False, random.random(len(ids) - 1) < trained))


def cost(examples):
    return sum(map(PLAIN.of, examples))


@pytest.mark.parametrize("seed", range(40))
def test_every_example_goes_to_one_rank_and_the_busiest_is_near_the_best(seed):
    random = np.random.default_rng(seed)
    ranks, lengths = random.integers(1, 4), random.integers(2, 400, random.integers(0, 9))
    examples = [example(random, n) for n in lengths]
    found = balance_ranks(examples, ranks, PLAIN)
    assert len(found) == ranks
    assert sorted(map(id, itertools.chain(*found))) == sorted(map(id, examples))
    costs = list(map(PLAIN.of, examples))
    options = itertools.product(range(ranks), repeat=len(costs))
    best = min(np.bincount(np.array(x, int), costs, ranks).max() for x in options)
    assert max(map(cost, found)) <= 1.08 * best


def test_a_long_row_and_a_trained_token_cost_more():
    random = np.random.default_rng(0)
    long, shorts = (
        example(random, 1000, trained=0),
        [example(random, 100, trained=0) for _ in range(14)],
    )
    assert sorted(map(len, balance_ranks([*shorts, long], 2, PLAIN))) == [1, 14]
    dear = [example(random, 100, trained=1) for _ in range(2)]
    assert sorted(map(len, balance_ranks([*dear, *shorts[:8]], 2, PLAIN._replace(scored=7)))) == [
        5,
        5,
    ]


def test_answers_to_one_prompt_stay_together():
    random = np.random.default_rng(0)
    prompts = [random.integers(1000, size=200) for _ in range(4)]
    answers = [example(random, random.integers(15, 25), x, 0.1) for _ in range(8) for x in prompts]
    found = balance_ranks(answers, 4, PLAIN._replace(shares_prefixes=True))
    computed = [branches([x.ids for x in own])[-1].rows.max() + 1 for own in found]
    assert max(computed) < 400  # one prompt, and not four


@pytest.mark.parametrize(
    ("neighbours", "threads"),
    [([], 6), ([range(6)] * 2, 2), ([range(6, 12)], 6), ([range(3, 9)], 4), ([range(6)] * 9, 1)],
)
def test_a_rank_takes_its_share_of_the_cores(monkeypatch, neighbours, threads):
    monkeypatch.delenv("ENTRENAR_THREADS", raising=False)
    monkeypatch.setattr(resources, "cores", lambda: set(range(6)))
    monkeypatch.setattr(resources, "_neighbours", list(map(set, neighbours)))
    monkeypatch.setattr(resources, "cpu_quotas", lambda: [])
    assert resources.worker_count.__wrapped__() == threads


@pytest.mark.parametrize(
    ("asked", "gpus", "index"), [("auto", 8, 3), ("cuda", 8, 3), ("cuda", 1, 0), ("cuda:5", 8, 5)]
)
def test_a_rank_takes_its_own_gpu(monkeypatch, asked, gpus, index):
    monkeypatch.setattr(devices.driver, "device_count", lambda: gpus)
    monkeypatch.setattr(devices, "_cuda", lambda index: index)
    assert devices.device_for_rank(asked, local_rank=3) == index


@pytest.mark.gpu
def test_nccl_with_one_rank_leaves_the_values():
    backend, values = devices.open_device("cuda"), np.arange(4096, dtype=np.float32)[None]
    array, nccl = Array.holding(backend, values), backend.collectives(SINGLE)
    for collective in (nccl.all_reduce, nccl.reduce_scatter, nccl.all_gather):
        collective(array)
        np.testing.assert_array_equal(backend.read(array), values)
