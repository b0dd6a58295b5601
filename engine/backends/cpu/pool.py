"""Replays launches on every core without returning to Python: the CPU's form of a CUDA graph.

The tasks of all launches are numbered in order. A worker draws the next number, waits until all
tasks of earlier launches are done, and runs its own. How work is cut into tasks never depends on
timing, so results are the same from run to run.
"""

import ctypes
import math
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np

from engine.backends.cpu import blas
from engine.backends.cpu.native import KernelModule, Launch
from engine.host.resources import worker_count

scheduling = KernelModule("scheduling")

# Places of words. Those that change often have a cache line to themselves.
TABLE, TASKS, DRAWN, DONE = 0, 1, 16, 32  # in a schedule's header
POSTED, HELPING = 0, 16  # on the board: a header's address or 0, and the helpers that hold it
TASKS_BETWEEN_SIGNALS = 64  # the calling thread then returns to Python, which handles Ctrl-C
PATIENCE = 4000  # looks at an empty board, a few milliseconds, before a helper sleeps

_board = np.zeros(HELPING + 1, np.int64)


class _Crew:
    """The calling thread's helpers. Waking one takes long, so they wait a little for more work."""

    def __init__(self) -> None:
        self.lock, _board[:] = threading.Lock(), 0
        self._threads = ThreadPoolExecutor(worker_count(), thread_name_prefix="entrenar")
        self._shifts: dict[int, Future[None]] = {}
        self._help = scheduling.help_out.launch(PATIENCE, 1, _board.ctypes.data, _yielder())
        self.dismiss = scheduling.dismiss.launch(1, 1, _board.ctypes.data, _yielder()).prepared()

    def wake(self) -> None:
        for worker in range(1, worker_count()):
            if worker not in self._shifts or self._shifts[worker].done():
                self._shifts[worker] = self._threads.submit(self._help.run, worker)


_crew = cache(_Crew)
os.register_at_fork(after_in_child=_crew.cache_clear)


@cache
def _yielder() -> int | None:
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


class Schedule:
    """Launches laid out for the workers. Calling it runs them."""

    def __init__(self, launches: Sequence[Launch]):
        self.words = np.array([word for launch in launches for word in launch.words], np.int64)
        rows, address, first = [], self.words.ctypes.data, 0
        for entry, words, items, chunk in launches:
            end = first + math.ceil(items / chunk)
            rows.append((entry, address, items, chunk, first, end))
            address, first = address + 8 * len(words), end
        self.table = np.array(rows, np.int64)
        self.header = np.zeros(DONE + 1, np.int64)
        self.header[TABLE], self.header[TASKS] = self.table.ctypes.data, first
        self.parallel = any(launch.items > launch.chunk for launch in launches)
        addresses = (self.header.ctypes.data, _board.ctypes.data * self.parallel, _yielder())
        self.work = scheduling.work.launch(TASKS_BETWEEN_SIGNALS, 1, *addresses)

    def __call__(self) -> None:
        header, crew = self.header, _crew()
        with crew.lock, blas.single_threaded():
            header[DRAWN] = header[DONE] = 0
            try:
                while header[DRAWN] < header[TASKS]:
                    if self.parallel:
                        crew.wake()
                    self.work.run()
            finally:
                crew.dismiss()  # a task that was drawn is still finished
