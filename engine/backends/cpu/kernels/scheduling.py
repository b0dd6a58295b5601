"""The loops that the worker pool's threads run; see `engine.backends.cpu.pool`."""

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import (
    call_kernel,
    call_without_arguments,
    fetch_add,
    int64_at,
    load_acquire,
)
from engine.backends.cpu.native import Task
from engine.backends.cpu.pool import BUSY, CLAIMED, DONE, POSTED, TABLE, TASKS

ENTRY, ARGUMENTS, ITEMS, CHUNK, FIRST_TASK, END_TASK = range(6)  # a CommandList's table columns


@helper
def run_next(header: int, current: int, worker: int, sched_yield: int) -> int:
    """Claim and run the next task. Return its launch's index, `current` or later, or -1 if done."""
    ticket, table = fetch_add(header + 8 * CLAIMED, 1), int64_at(header, TABLE)[0]
    if ticket >= int64_at(header, TASKS)[0]:
        return -1
    while ticket >= int64_at(table, current * (END_TASK + 1))[END_TASK]:
        current += 1
    launch = int64_at(table, current * (END_TASK + 1))
    while load_acquire(header + 8 * DONE) < launch[FIRST_TASK]:
        call_without_arguments(sched_yield)
    start = (ticket - launch[FIRST_TASK]) * launch[CHUNK]
    stop = min(start + launch[CHUNK], launch[ITEMS])
    call_kernel(launch[ENTRY], launch[ARGUMENTS], start, stop, worker)
    fetch_add(header + 8 * DONE, 1)
    return current


@kernel
def caller_loop(task: Task, header: int, state: int, sched_yield: int) -> None:
    """Run tasks on the calling thread. If `state` is not 0, first publish the command list."""
    if state:
        fetch_add(state + 8 * POSTED, header - load_acquire(state + 8 * POSTED))
    current = 0
    for _ in range(task.start, task.stop):
        if current >= 0:
            current = run_next(header, current, task.worker, sched_yield)


@kernel
def worker_loop(task: Task, state: int, sched_yield: int) -> None:
    """Run any published command list, until `task.stop` polls in a row have found none."""
    idle = 0
    while idle < task.stop:
        idle += 1
        header = load_acquire(state + 8 * POSTED)
        if header:
            fetch_add(state + 8 * BUSY, 1)
            current, idle = 0, 0
            # Read as `drain` writes, so that either it sees this worker or this worker stops.
            while current >= 0 and fetch_add(state + 8 * POSTED, 0) == header:
                current = run_next(header, current, task.worker, sched_yield)
            fetch_add(state + 8 * BUSY, -1)
        call_without_arguments(sched_yield)


@kernel
def drain(task: Task, state: int, sched_yield: int) -> None:
    """Withdraw the published command list, and wait until no worker is using it."""
    fetch_add(state + 8 * POSTED, -load_acquire(state + 8 * POSTED))
    while fetch_add(state + 8 * BUSY, 0):
        call_without_arguments(sched_yield)
