"""Choosing among ways to one result, on a card whose times are given."""

import itertools
from functools import partial
from types import SimpleNamespace

import pytest

from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.launches import Alternatives, Gemm, KernelLaunch, Matrix


def kernel(name):
    return KernelLaunch("", name, 1, 32, ())


def product(rows, address=0):
    matrix = Matrix(address, 14, 1024)
    return Gemm(False, False, 1024, rows, 8, matrix, matrix, matrix, False, 1.0)


class Card:
    """It notes each kernel by its name, and each product by its algorithm."""

    index, capability = 0, 90

    def __init__(self, times, identity="a card"):
        self.times, self.identity, self.ran = times, identity, []

    def prepare(self, launch):
        return partial(self.ran.append, getattr(launch, "algorithm", launch.name))

    def run(self, calls):
        for call in calls:
            call()

    def capture(self, calls):
        return partial(self.run, calls)

    def algorithms(self, gemm):
        return 3

    def seconds(self, call):
        self.ran.clear()
        call()
        return sum(map(self.times.__getitem__, self.ran))


TIMES = {0: 9, 1: 7, 2: 4, "slow": 6, "quick": 1}
EITHER = Alternatives("either", [[kernel("slow")], [kernel("quick"), product(2048)]], [])


def last_run(card, work, runs, deterministic=False):
    backend = CudaBackend(card)
    backend.deterministic = deterministic
    replay = backend.record(work)
    for _ in range(runs):
        card.ran.clear()
        replay()
    return card.ran


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENTRENAR_CACHE", str(tmp_path))
    return tmp_path / "cuda"


def test_nothing_is_timed_that_runs_once_or_is_small():
    assert last_run(Card({}), [EITHER, product(1024)], runs=1) == ["slow", 0]
    assert last_run(Card({}), [product(4)], runs=3) == [0]


def test_the_fastest_wins_with_its_own_best_product():
    assert last_run(Card(TIMES), [EITHER, product(1024)], runs=3) == ["quick", 2, 2]


def test_a_choice_is_remembered_for_that_card_at_any_address_that_is_aligned_alike():
    last_run(Card(TIMES), [product(1024)], runs=2)
    assert last_run(Card({}), [product(1024, 512), product(1024, 16)], runs=1) == [2, 0]
    assert last_run(Card({}, "another"), [product(1024)], runs=1) == [0]


def test_a_deterministic_run_neither_times_nor_remembers():
    last_run(Card(TIMES), [EITHER], runs=2)
    work = [EITHER, product(2048), product(4096)]
    assert last_run(Card({}), work, runs=3, deterministic=True) == ["slow", 0, 0]


def test_a_damaged_file_costs_only_the_choices_that_it_has_lost(cache):
    last_run(Card(TIMES), [EITHER], runs=2)
    (file,) = cache.iterdir()
    file.write_bytes(b"\xff\0\n" + file.read_bytes()[:-2])
    assert last_run(Card({}), [EITHER, product(2048)], runs=1) == ["slow", 2]


def test_after_the_first_bindings_timing_waits_until_it_is_a_small_share_of_the_run(monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)  # each binding takes a second
    monkeypatch.setattr("engine.backends.cuda.tuning.time", clock)
    backend, taken = CudaBackend(card := Card(TIMES)), []
    replays = [backend.record([product(1024 * n)]) for n in (1, 2, 3)]
    for replay, runs in zip([*replays, replays[2]], (3, 3, 3, 100), strict=True):
        for _ in range(runs):
            replay()
        taken.append(card.ran[-1])
    assert taken == [2, 2, 0, 2]
