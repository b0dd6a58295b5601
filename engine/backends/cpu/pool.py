"""A thread pool that replays launches without returning to Python: the CPU's CUDA graph.

The tasks of all launches are numbered in order. A worker claims the next number, waits until all
tasks of earlier launches are done, and runs its own. How work is split into tasks never depends on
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

# Indices of 64-bit words. Those that change often have a cache line to themselves.
TABLE, TASKS, CLAIMED, DONE = 0, 1, 16, 32  # in a command list's header
POSTED, BUSY = 0, 16  # in the pool's state: a header's address or 0; the workers using it
TASKS_BETWEEN_SIGNALS = 64  # the calling thread then returns to Python, which handles Ctrl-C
IDLE_POLLS = 4000  # polls that find no work, a few milliseconds in all, before a worker sleeps

_shared_state = np.zeros(BUSY + 1, np.int64)


class WorkerPool:
    """The threads that work beside the caller. Waking one is slow, so they poll before sleeping."""

    def __init__(self) -> None:
        self.lock, _shared_state[:] = threading.Lock(), 0
        self._threads = ThreadPoolExecutor(worker_count(), thread_name_prefix="entrenar")
        self._futures: dict[int, Future[None]] = {}
        addresses = _shared_state.ctypes.data, _sched_yield()
        self._loop = scheduling.worker_loop.launch(IDLE_POLLS, 1, *addresses)
        self.drain = scheduling.drain.launch(1, 1, *addresses).prepared()

    def wake(self) -> None:
        for worker in range(1, worker_count()):
            if worker not in self._futures or self._futures[worker].done():
                self._futures[worker] = self._threads.submit(self._loop.run, worker)


_worker_pool = cache(WorkerPool)
os.register_at_fork(after_in_child=_worker_pool.cache_clear)


@cache
def _sched_yield() -> int | None:
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


class CommandList:
    """A sequence of launches, laid out as a table for the workers. Calling it runs them."""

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
        state = _shared_state.ctypes.data if self.parallel else 0
        addresses = self.header.ctypes.data, state, _sched_yield()
        self.caller_loop = scheduling.caller_loop.launch(TASKS_BETWEEN_SIGNALS, 1, *addresses)

    def __call__(self) -> None:
        header, pool = self.header, _worker_pool()
        with pool.lock, blas.single_threaded():
            header[CLAIMED] = header[DONE] = 0
            try:
                while header[CLAIMED] < header[TASKS]:
                    if self.parallel:
                        pool.wake()
                    self.caller_loop.run()
            finally:
                pool.drain()  # a task that was claimed is still finished
