"""Replays launches on every core without returning to Python: the CPU's form of a CUDA graph.

The tasks of all launches are numbered in order. A worker draws the next number, waits until all
tasks of earlier launches are done, and runs its own. How work is cut into tasks never depends on
timing, so results are the same from run to run.
"""

import ctypes
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np

from engine.backends.cpu import blas
from engine.backends.cpu.native import Launch, NativeKernel
from engine.backends.host import worker_count

DRAWN, DONE, CANCELLED = 0, 16, 32  # counters, in words: each has a cache line to itself
TASKS_BETWEEN_SIGNALS = 64  # the calling thread then returns to Python, which handles Ctrl-C


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(worker_count(), thread_name_prefix="entrenar")


class Schedule:
    """Launches laid out for the workers. Calling it runs them."""

    def __init__(self, launches: Sequence[Launch]):
        self.words = np.array([word for launch in launches for word in launch.words], np.int64)
        rows, address, first = [], self.words.ctypes.data, 0
        for entry, words, items, chunk in launches:
            end = first + math.ceil(items / chunk)
            rows.append((entry, address, items, chunk, first, end))
            address, first = address + 8 * len(words), end
        self.tasks = first
        self.table = np.array(rows, np.int64)
        self.counters = np.zeros(CANCELLED + 1, np.int64)
        self.parallel = any(launch.items > launch.chunk for launch in launches)
        sched_yield = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
        arguments = (self.table.ctypes.data, len(rows), self.counters.ctypes.data, sched_yield)
        self.work = NativeKernel("scheduling", "work").launch(self.tasks, 1, *arguments)

    def __call__(self) -> None:
        self.counters[:] = 0
        helpers = []
        with blas.single_threaded():
            try:
                for worker in range(1, worker_count() if self.parallel else 1):
                    helpers.append(_threads().submit(self.work.run, worker))
                while self.counters[DRAWN] < self.tasks:
                    self.work._replace(items=TASKS_BETWEEN_SIGNALS).run()
            finally:
                self.counters[CANCELLED] = 1  # a task that was drawn is still finished
                wait(helpers)
