"""The autotuner, on the emulator: its choices for given times, and the candidates it rejects."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.launches import Alternatives, Operand, gemm
from engine.backends.geometry import GemmArgs
from engine.graph.array import Array
from tests.support.emulated_gpu import EmulatedGpu

pytestmark = pytest.mark.usefixtures("emulator")

TIMES = {0: 9, 1: 7, 2: 4, 3: 6, 4: 1}  # of each algorithm; cuBLASLt proposes the first three
LARGE = 32  # rows from which a product is timed


class Card(EmulatedGpu):
    """It notes each product by its algorithm. Those in `faults` run that in their place."""

    def __init__(self, times, name="a card", faults=None):
        super().__init__()
        self.times, self.faults, self.ran = times, faults or {}, []
        self.versions = {"gpu": name}

    def prepare(self, launch):
        if not hasattr(launch, "algorithm"):
            return super().prepare(launch)

        def run():
            self.ran.append(launch.algorithm)
            for changed in self.faults.get(launch.algorithm, lambda x: [x])(launch):
                EmulatedGpu.prepare(self, changed)()

        return run

    def seconds(self, call):
        self.ran.clear()
        call()
        return sum(map(self.times.__getitem__, self.ran))


class Bench:
    def __init__(self, card, deterministic=False):
        self.card, self.backend = card, CudaBackend(card)
        self.backend.deterministic, self.products = deterministic, []

    def product(self, rows=LARGE, offset=0, adds=False):
        """Its output starts as ones, and has gaps between its rows."""
        random = np.random.default_rng(0)
        a, b, c = random.normal(size=(rows, 8)), random.normal(size=(8, 16)), np.ones((rows, 80))
        a, b, c = (Array.holding(self.backend, x.astype(np.float32)) for x in (a, b, c))
        self.products.append(GemmArgs(a, b, c.narrow(1, offset, 16), adds))
        return gemm(self.products[-1])

    def either(self, **options):
        launch = self.product()
        candidates = [[launch._replace(algorithm=3)], [launch._replace(algorithm=4), launch]]
        output = Operand.of(self.products[-1].output)
        return Alternatives("some_op", "either", candidates, [output], 1e-4, **options)

    def last_run(self, work, runs):
        replay = self.backend.record(work)
        for _ in range(runs):
            self.card.ran.clear()
            replay()
        return self.card.ran

    def assert_right(self, start=0, runs=1):
        a, b, output = map(self.backend.read, self.products[-1][:3])
        np.testing.assert_allclose(output, start + runs * a @ b, atol=1e-5)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.backends.cuda.backend.cache_folder", lambda name: tmp_path)
    monkeypatch.setattr("engine.backends.cuda.autotune.LEAST_TIMED", 16 * LARGE)
    return tmp_path


def test_nothing_is_timed_that_runs_once_or_is_small():
    bench = Bench(Card({}))
    assert bench.last_run([bench.either(), bench.product()], runs=1) == [3, 0]
    assert bench.last_run([bench.product(4)], runs=3) == [0]


def test_the_fastest_wins_with_its_own_best_product():
    bench = Bench(Card(TIMES))
    assert bench.last_run([bench.either(), bench.product(64)], runs=3) == [4, 2, 2]
    assert not bench.backend.fallbacks


def test_a_choice_is_remembered_for_that_card_at_any_address_that_is_aligned_alike():
    first, later, other = Bench(Card(TIMES)), Bench(Card({})), Bench(Card({}, "another"))
    first.last_run([first.product()], runs=2)
    assert later.last_run([later.product(offset=64), later.product(offset=4)], runs=1) == [2, 0]
    assert other.last_run([other.product()], runs=1) == [0]


def test_a_deterministic_run_neither_times_nor_takes_timed_choices():
    first, later = Bench(Card(TIMES)), Bench(Card({}), deterministic=True)
    first.last_run([first.either()], runs=2)
    assert later.last_run([later.either(), later.product(), later.product(64)], runs=3) == [3, 0, 0]


def test_a_damaged_file_costs_only_the_choices_that_it_has_lost(cache):
    first = Bench(Card(TIMES))
    first.last_run([first.either()], runs=2)
    (file,) = cache.iterdir()
    file.write_bytes(b"\xff\0\n[1]\n" + file.read_bytes()[:-3])
    later = Bench(Card({}))
    assert later.last_run([later.either(), later.product()], runs=1) == [3, 2]


def test_after_the_first_runs_timing_waits_until_it_is_a_small_share_of_the_time(monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)  # each timed run takes a second
    monkeypatch.setattr("engine.backends.cuda.autotune.time", clock)
    bench, taken = Bench(Card(TIMES)), []
    replays = [bench.backend.record([bench.product(LARGE * n)]) for n in (1, 2, 3, 4)]
    for replay, runs in zip([*replays, replays[3]], (3, 3, 3, 3, 150), strict=True):
        for _ in range(runs):
            replay()
        taken.append(bench.card.ran[-1])
    assert taken == [2, 2, 2, 0, 2]


def refuse(launch):
    raise RuntimeError("NOT_SUPPORTED\n(15)")


FAULTS = {
    "scaled": (lambda x: [x._replace(scale=1.001)], "differs from the plain kernel by 0.001"),
    "a row unwritten": (lambda x: [x._replace(n=x.n - 1)], "differs"),
    "nothing written": (lambda x: [], "differs"),
    "adds or overwrites wrongly": (lambda x: [x._replace(accumulate=not x.accumulate)], "differs"),
    "raises": (refuse, "raised RuntimeError: NOT_SUPPORTED (15)"),
}


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_the_fastest_is_rejected_if_it_is_wrong_and_later_runs_say_so(name, adds):
    fault, reason = FAULTS[name]
    for times in (TIMES, TIMES if name == "raises" else {}):  # an exception is not stored
        bench = Bench(Card(times, faults={2: fault}))
        assert bench.last_run([bench.product(adds=adds)], runs=3) == [1]
        bench.assert_right(*(1, 3) * adds)
        assert f"autotuner candidate 2 {reason}" in bench.backend.fallbacks["cublas"]


@pytest.mark.parametrize("value", [0, np.inf])
def test_no_choice_is_made_on_inputs_that_would_hide_a_fault(value):
    bench = Bench(Card(TIMES, faults={2: FAULTS["scaled"][0]}))
    replay, factor = bench.backend.record([bench.product()]), bench.products[-1].b
    bench.backend.write(factor, np.full(factor.shape, value))
    replay(), replay()
    assert bench.card.ran[-1] == 0
    bench.backend.write(factor, np.ones(factor.shape))
    replay(), replay()
    assert bench.card.ran[-1] == 1


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_an_untimed_candidate_is_compared_before_its_first_use(is_wrong, deterministic):
    bench = Bench(Card(TIMES, faults={0: FAULTS["scaled"][0]} if is_wrong else {}), deterministic)
    assert bench.last_run([bench.either(is_timed=False)], runs=1)[-1] == (3 if is_wrong else 0)
    bench.assert_right()
    assert list(bench.backend.fallbacks) == ["some_op"] * is_wrong
