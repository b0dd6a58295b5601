"""A thread pool that replays launches without returning to Python: the CPU's CUDA graph.

The tasks of all launches are numbered in order. A thread claims the next one only when it is ready,
so one that is waiting, asleep or preempted between tasks holds up no other. While no task ends, it
spins briefly and then sleeps, which gives its core to a thread that was preempted within a task.
How work is split into tasks never depends on timing, so results are the same from run to run.
"""

import math
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from engine.backends.cpu import blas
from engine.backends.cpu.native import KernelModule, Launch
from engine.host.libc import USLEEP
from engine.host.resources import worker_count

scheduling = KernelModule("scheduling")

# Indices of a queue's 64-bit words: the published table or 0, and the range of its tasks' numbers;
# then three counts of tasks, which never go down and each have a cache line to themselves.
TABLE, FIRST, END, READY, CLAIMED, DONE = 0, 1, 2, 16, 32, 48
TURNS_BETWEEN_SIGNALS = 256  # the calling thread then returns to Python, which handles Ctrl-C
SPINS = 2000  # polls before a thread sleeps: tens of microseconds
IDLE_POLLS = SPINS + 25  # several milliseconds, after which an idle worker waits to be woken

# On a busy machine, waiting for one preempted worker takes longer than a short command list does.
# So such a list runs on the calling thread alone, while that has less than BUSY_SHARE of a core.
SHORT_SECONDS, BUSY_SHARE = 0.015, 0.8
AVERAGED_SECONDS = 0.1

# One queue for the workers, and one that they never look at. Command lists hold their addresses.
_queues = np.zeros((2, DONE + 16), np.int64)
_SHARED, _PRIVATE = range(2)


class WorkerPool:
    """The threads that work beside the caller. Waking one is slow, so they poll for a while."""

    def __init__(self) -> None:
        _queues[:] = 0
        self._threads = ThreadPoolExecutor(worker_count(), thread_name_prefix="entrenar")
        self.core_share = 1.0  # the share of the recent time in which the calling thread ran
        self._futures: dict[int, Future[None]] = {}
        addresses = [(queue.ctypes.data, USLEEP) for queue in _queues]
        self._loop = scheduling.worker_loop.launch(IDLE_POLLS, 1, *addresses[_SHARED])
        self.drains = [scheduling.drain.launch(1, 1, *x).prepared() for x in addresses]

    def observe(self, running: float, elapsed: float) -> None:
        """Update `core_share` with the seconds for which the calling thread ran in a call."""
        self.core_share = (self.core_share * AVERAGED_SECONDS + running) / (
            AVERAGED_SECONDS + elapsed
        )

    def wake(self) -> None:
        for worker in range(1, worker_count()):
            if worker not in self._futures or self._futures[worker].done():
                self._futures[worker] = self._threads.submit(self._loop.run, worker)


_worker_pool = cache(WorkerPool)
_lock = threading.Lock()  # held to make the pool, and to run a command list


def _forget_parents_threads() -> None:
    global _lock
    _lock = threading.Lock()
    _worker_pool.cache_clear()


os.register_at_fork(after_in_child=_forget_parents_threads)


class CommandList:
    """A sequence of launches, laid out as a table for the workers. Calling it runs them."""

    def __init__(self, launches: Sequence[Launch], parallel: bool = True):
        self._words = [launch.words for launch in launches]  # which the table points into
        rows = [(x.entry, x.words.buffer_info()[0], x.items, x.chunk) for x in launches]
        counts = np.array([max(math.ceil(x.items / x.chunk), 1) for x in launches])
        ends = counts.cumsum()
        # A group is a launch and those that overlap it.
        starts_group = np.array([True, *(not x.overlaps for x in launches[1:])])
        groups, group_ends = starts_group.cumsum() - 1, ends[np.roll(starts_group, -1)]
        following = group_ends.take(groups + 1, mode="clip")
        self._table = np.column_stack([rows, ends - counts, ends, group_ends[groups], following])
        self._is_parallel, self._is_long = parallel and counts.max() > 1, True
        arguments = (self._table.ctypes.data, int(ends[-1]), USLEEP)
        loop = partial(scheduling.caller_loop.launch, TURNS_BETWEEN_SIGNALS, 1)
        self._take_turns = [loop(x.ctypes.data, *arguments).prepared() for x in _queues]

    def __call__(self) -> None:
        with _lock, blas.single_threaded():
            pool = _worker_pool()
            is_worth_sharing = self._is_long or pool.core_share > BUSY_SHARE
            number = _SHARED if self._is_parallel and is_worth_sharing else _PRIVATE
            queue, started, used = _queues[number], time.perf_counter(), time.thread_time()
            try:
                while not queue[TABLE] or queue[CLAIMED] < queue[END]:
                    if number == _SHARED:
                        pool.wake()
                    self._take_turns[number]()
            finally:
                pool.drains[number]()  # a task that was claimed is still finished
            used = time.thread_time() - used
            self._is_long = used * (worker_count() if number == _SHARED else 1) > SHORT_SECONDS
            pool.observe(used, time.perf_counter() - started)
