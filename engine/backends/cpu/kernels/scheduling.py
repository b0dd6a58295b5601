"""What each of the pool's workers runs; see `engine.backends.cpu.pool`."""

from engine.backends.cpu.compiler import kernel
from engine.backends.cpu.intrinsics import (
    call_kernel,
    call_without_arguments,
    fetch_add,
    int64_at,
    load_acquire,
)
from engine.backends.cpu.native import Task
from engine.backends.cpu.pool import CANCELLED, DONE, DRAWN

ENTRY, ARGUMENTS, ITEMS, CHUNK, FIRST_TASK, END_TASK = range(6)  # the columns of a schedule


@kernel
def work(task: Task, schedule: int, launches: int, counters: int, sched_yield: int) -> None:
    current = 0
    for _ in range(task.start, task.stop):
        if load_acquire(counters + 8 * CANCELLED):
            return
        ticket = fetch_add(counters + 8 * DRAWN, 1)
        launch = int64_at(schedule, current * (END_TASK + 1))
        while ticket >= launch[END_TASK]:
            current += 1
            if current == launches:
                return
            launch = int64_at(schedule, current * (END_TASK + 1))
        while load_acquire(counters + 8 * DONE) < launch[FIRST_TASK]:
            call_without_arguments(sched_yield)
        start = (ticket - launch[FIRST_TASK]) * launch[CHUNK]
        stop = min(start + launch[CHUNK], launch[ITEMS])
        call_kernel(launch[ENTRY], launch[ARGUMENTS], start, stop, task.worker)
        fetch_add(counters + 8 * DONE, 1)
