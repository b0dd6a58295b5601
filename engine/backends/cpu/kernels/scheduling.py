"""The loops that the worker pool's threads run; see `engine.backends.cpu.pool`."""

from engine.backends.cpu.compiler import helper, kernel
from engine.backends.cpu.intrinsics import (
    call_kernel,
    call_usleep,
    compare_exchange,
    fetch_add,
    int64_at,
    load_acquire,
    pause,
)
from engine.backends.cpu.native import Task
from engine.backends.cpu.pool import CLAIMED, DONE, END, FIRST, READY, SPINS, TABLE

# The columns of a table. Once all tasks before AWAITED are done, those before NEXT are ready.
ENTRY, ARGUMENTS, ITEMS, CHUNK, FIRST_TASK, END_TASK, AWAITED, NEXT = range(8)
COLUMNS = 8
SLEEP_STEP, LONGEST_SLEEP = 20, 1000  # microseconds


@helper
def wait(polls: int, usleep: int) -> None:
    """Wait after this many polls in a row have seen no progress, the longer the more there were."""
    if polls <= SPINS:
        pause()
    else:
        call_usleep(usleep, min((polls - SPINS) * SLEEP_STEP, LONGEST_SLEEP))


@helper
def claim(queue: int) -> int:
    """Claim the next task and return its number, or return -1 if none is ready."""
    ticket = load_acquire(queue + 8 * CLAIMED)
    is_ready = ticket < load_acquire(queue + 8 * READY)
    return ticket if is_ready and compare_exchange(queue + 8 * CLAIMED, ticket, ticket + 1) else -1


@helper
def run(queue: int, ticket: int, current: int, worker: int) -> int:
    """Run a claimed task, and return its launch's index, which is `current` or later."""
    table, first = int64_at(queue, TABLE)[0], int64_at(queue, FIRST)[0]
    while ticket - first >= int64_at(table, current * COLUMNS)[END_TASK]:
        current += 1
    launch = int64_at(table, current * COLUMNS)
    start = (ticket - first - launch[FIRST_TASK]) * launch[CHUNK]
    stop = min(start + launch[CHUNK], launch[ITEMS])
    call_kernel(launch[ENTRY], launch[ARGUMENTS], start, stop, worker)
    awaited, following = first + launch[AWAITED], first + launch[NEXT]  # while the table exists
    if fetch_add(queue + 8 * DONE, 1) + 1 == awaited:
        compare_exchange(queue + 8 * READY, awaited, following)  # unless the list was withdrawn
    return current


@helper
def work(queue: int, worker: int, usleep: int, end: int, turns: int, patience: int) -> None:
    """Run tasks until the one before `end` is claimed, `turns` tasks and sleeps have passed, or
    `patience` polls in a row have seen no task end and none left to claim."""
    first, current, done, polls = -1, 0, -1, 0
    while turns > 0 and load_acquire(queue + 8 * CLAIMED) < end:
        ticket = claim(queue)
        if ticket >= 0:
            current = current if first == int64_at(queue, FIRST)[0] else 0
            first = int64_at(queue, FIRST)[0]
            current, turns = run(queue, ticket, current, worker), turns - 1
        else:
            earlier, done = done, load_acquire(queue + 8 * DONE)
            polls = polls + 1 if done == earlier else 0
            if polls >= patience and load_acquire(queue + 8 * CLAIMED) >= int64_at(queue, END)[0]:
                return
            turns -= polls > SPINS
            wait(polls, usleep)


@kernel
def caller_loop(task: Task, queue: int, table: int, tasks: int, usleep: int) -> None:
    """Publish a command list, unless it is published, and take `task.stop` turns at it."""
    words = int64_at(queue, 0)
    if not words[TABLE]:
        words[TABLE], words[FIRST], words[END] = table, words[END], words[END] + tasks
        fetch_add(queue + 8 * READY, int64_at(table, 0)[AWAITED])
    work(queue, task.worker, usleep, words[END], task.stop, 1 << 62)


@kernel
def worker_loop(task: Task, queue: int, usleep: int) -> None:
    """Run the tasks of any command list, until there has been none for `task.stop` polls."""
    work(queue, task.worker, usleep, 1 << 62, 1 << 62, task.stop)


@kernel
def drain(task: Task, queue: int, usleep: int) -> None:
    """Withdraw the tasks that are not claimed, and wait until the others are done."""
    end, claimed, polls = int64_at(queue, END)[0], load_acquire(queue + 8 * CLAIMED), 0
    while not compare_exchange(queue + 8 * CLAIMED, claimed, end):
        claimed = load_acquire(queue + 8 * CLAIMED)
    while load_acquire(queue + 8 * DONE) < claimed:
        polls += 1
        wait(polls, usleep)
    fetch_add(queue + 8 * DONE, end - claimed)
    while not compare_exchange(queue + 8 * READY, load_acquire(queue + 8 * READY), end):
        pause()
    int64_at(queue, TABLE)[0] = 0
