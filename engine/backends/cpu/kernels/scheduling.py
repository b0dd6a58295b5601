"""What each of the pool's workers runs; see `engine.backends.cpu.pool`."""

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import (
    call_kernel,
    call_without_arguments,
    fetch_add,
    int64_at,
    load_acquire,
)
from engine.backends.cpu.native import Task
from engine.backends.cpu.pool import DONE, DRAWN, HELPING, POSTED, TABLE, TASKS

ENTRY, ARGUMENTS, ITEMS, CHUNK, FIRST_TASK, END_TASK = range(6)  # the columns of a schedule


@helper
def run_next(header: int, current: int, worker: int, sched_yield: int) -> int:
    """Draws a task and runs it. Gives its launch, which is `current` or a later one; or -1."""
    ticket, table = fetch_add(header + 8 * DRAWN, 1), int64_at(header, TABLE)[0]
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
def work(task: Task, header: int, board: int, sched_yield: int) -> None:
    """The calling thread's share. It posts the schedule, if there is a board."""
    if board:
        fetch_add(board + 8 * POSTED, header - load_acquire(board + 8 * POSTED))
    current = 0
    for _ in range(task.start, task.stop):
        if current >= 0:
            current = run_next(header, current, task.worker, sched_yield)


@kernel
def help_out(task: Task, board: int, sched_yield: int) -> None:
    """Works on whatever is posted, until it has found nothing `task.stop` times in a row."""
    idle = 0
    while idle < task.stop:
        idle += 1
        header = load_acquire(board + 8 * POSTED)
        if header:
            fetch_add(board + 8 * HELPING, 1)
            current, idle = 0, 0
            # Read as `dismiss` writes, so that either it sees this helper or this helper stops.
            while current >= 0 and fetch_add(board + 8 * POSTED, 0) == header:
                current = run_next(header, current, task.worker, sched_yield)
            fetch_add(board + 8 * HELPING, -1)
        call_without_arguments(sched_yield)


@kernel
def dismiss(task: Task, board: int, sched_yield: int) -> None:
    fetch_add(board + 8 * POSTED, -load_acquire(board + 8 * POSTED))
    while fetch_add(board + 8 * HELPING, 0):
        call_without_arguments(sched_yield)
