"""The CPU's pool of threads."""

import sys
from concurrent.futures import wait
from itertools import count

import numpy as np

import engine
from engine.backends.cpu import pool


def test_an_interruption_anywhere_leaves_no_helper_waiting_for_work(monkeypatch):
    """Python handles a signal as a function starts. A schedule left posted would hang the exit."""
    # A helper that is quick enough would finish the schedule before Python is returned to.
    wait(pool._worker_pool()._futures.values())
    monkeypatch.setattr(pool, "worker_count", lambda: 1)
    x = engine.tensor(np.ones(1 << 21, np.float32), device="cpu")  # several rounds of tasks
    double = engine.compile(lambda x: x * 2)
    double(x)

    def is_interrupted(number):
        calls = count()

        def interrupt(frame, event, argument):
            if event == "call" and pool._shared_state[pool.POSTED] and next(calls) == number:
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
        left, pool._shared_state[pool.POSTED] = pool._shared_state[pool.POSTED], 0
        assert not left
    assert number > 0
