"""The CPU's pool of threads."""

import ctypes
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor as Threads
from concurrent.futures import wait
from itertools import count

import numpy as np
import pytest

import engine
from engine.backends.cpu import pool
from engine.backends.cpu.native import Launch, as_words

Entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


def test_an_interruption_anywhere_leaves_no_helper_waiting_for_work(monkeypatch):
    """Python handles a signal as a function starts. A schedule left posted would hang the exit."""
    # A helper that is quick enough would finish the schedule before Python is returned to.
    wait(pool._worker_pool()._futures.values())
    monkeypatch.setattr(pool, "worker_count", lambda: 1)
    monkeypatch.setattr(pool, "BUSY_SHARE", -1)  # a list on one thread calls no Python function
    x = engine.tensor(np.ones(1 << 23, np.float32), device="cpu")  # several rounds of tasks
    double = engine.compile(lambda x: x * 2)
    double(x)

    def is_interrupted(number):
        calls = count()

        def interrupt(frame, event, argument):
            if event == "call" and pool._queues[:, pool.TABLE].any() and next(calls) == number:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            double(x)
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False

    for number in count():
        if not is_interrupted(number):
            break
        assert not pool._queues[:, pool.TABLE].any()
        for queue in pool._queues:
            assert len({*queue[[pool.END, pool.READY, pool.CLAIMED, pool.DONE]]}) == 1
    assert number > 0


@pytest.fixture
def four_workers(monkeypatch):
    """A pool of its own, which shares even short command lists on a busy machine."""
    wait(pool._worker_pool()._futures.values())
    monkeypatch.setattr(pool, "worker_count", lambda: 4)
    monkeypatch.setattr(pool, "BUSY_SHARE", 0)
    pool._worker_pool.cache_clear()
    yield
    wait(pool._worker_pool()._futures.values())
    pool._worker_pool.cache_clear()


def launch_of(entry, items, overlaps=False):
    return Launch(ctypes.cast(entry, ctypes.c_void_p).value, as_words(0), items, 1, overlaps)


def test_every_task_runs_once_and_after_the_launches_that_it_waits_for(four_workers):
    random, events = np.random.default_rng(0), []

    def entry_of(number):
        def run(arguments, start, stop, worker):
            events.append((number, start))
            time.sleep(1e-5)
            events.append((number, start))

        return Entry(run)

    for _ in range(20):
        items, overlaps = random.integers(1, 6, 12), [False, *(random.random(11) < 0.4)]
        entries, groups = list(map(entry_of, range(12))), np.cumsum(np.logical_not(overlaps))
        events.clear()
        pool.CommandList(list(map(launch_of, entries, items.tolist(), overlaps)))()
        assert sorted(events) == sorted(2 * [(n, i) for n in range(12) for i in range(items[n])])
        assert (np.diff([groups[number] for number, _ in events]) >= 0).all()


def test_a_stalled_thread_keeps_only_its_own_task(four_workers):
    others_done, ran, in_time = threading.Event(), [], []

    def run(arguments, start, stop, worker):
        if start == 0:
            in_time.append(others_done.wait(60))
        ran.append(start)
        if len(ran) == 29:
            others_done.set()

    entry = Entry(run)
    pool.CommandList([launch_of(entry, 30)])()
    assert in_time == [True]
    assert ran[-1] == 0


def test_workers_wait_for_the_tasks_behind_a_long_one(four_workers):
    together, met = threading.Barrier(2), []

    pair = Entry(lambda arguments, start, stop, worker: met.append(together.wait(60)))
    long = Entry(lambda arguments, start, stop, worker: time.sleep(0.1 * (worker == 0) + 0.01))
    pool.CommandList([launch_of(long, 4), launch_of(pair, 2)])()
    assert sorted(met) == [0, 1]


def test_threads_that_start_together_share_one_pool(four_workers, monkeypatch):
    made, ran = [], []
    monkeypatch.setattr(
        pool, "ThreadPoolExecutor", lambda *x, **_: made.append(time.sleep(0.05)) or Threads(*x)
    )
    entry = Entry(lambda arguments, start, stop, worker: ran.append(start))
    with Threads(4) as threads:
        wait([threads.submit(pool.CommandList([launch_of(entry, 50)])) for _ in range(4)])
    assert (len(made), sorted(ran)) == (1, sorted(4 * [*range(50)]))


def test_a_short_list_stays_on_the_calling_thread_of_a_busy_machine(four_workers, monkeypatch):
    workers = set()
    entry = Entry(lambda arguments, start, stop, worker: workers.add(worker) or time.sleep(1e-3))
    replay = pool.CommandList([launch_of(entry, 40)])
    monkeypatch.setattr(pool, "BUSY_SHARE", 0.8)
    monkeypatch.setattr(pool, "SHORT_SECONDS", 60)
    while pool._worker_pool().core_share > 0.8:  # a caller that sleeps has little of its core
        replay()
    assert len(workers) > 1
    workers.clear()
    replay()
    assert workers == {0}
