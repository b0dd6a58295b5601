"""A process group on MPI. However one of its ranks ends, all end soon, with rank 0's status.

Python objects pass through rank 0, and ranks wait for them by polling, because a blocking MPI call
would keep a core busy and hear no signal. A rank that ends tells rank 0 why, and rank 0 raises that
error or interrupt as its own.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from mpi4py import MPI

from engine.distributed.process_group import ProcessGroup, R, T
from engine.distributed.watchdog import MAIN, Tag, Watchdog, abort
from engine.errors import EntrenarError, RunError
from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.host.interrupts import uninterrupted

BUCKET_SIZE = 1 << 21  # values in one collective, which bounds our copies of them and MPI's
LONGEST_SLEEP = 0.01  # seconds between polls
SLEEP_SHARE = 0.05  # of the time waited so far
ENDED_EARLY = "it has ended before the others; give all ranks the same arguments"

WORLD = MPI.COMM_WORLD


class MpiGroup(ProcessGroup):
    """The ranks of MPI's world. `on_abort` reports the error before a stuck job is aborted."""

    def __init__(self, timeout: int, on_abort: Callable[[EntrenarError], None]):
        self._node = WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size, self.local_rank = WORLD.rank, WORLD.size, self._node.rank
        self.machine, self.host_collectives = MPI.Get_processor_name(), MpiCollectives()
        self._watchdog = Watchdog(WORLD.allgather(self.machine), timeout, on_abort)

    def gather_from_machine(self, value: T) -> list[T]:
        """Return the values of the other ranks on this machine."""
        with self.atomic():
            values = self._node.allgather(value)
        return [x for rank, x in enumerate(values) if rank != self.local_rank]

    def all_reduce_object(self, value: T, reduce: Callable[[list[T]], R]) -> R:
        self._await_other_ranks()
        with uninterrupted():
            if not self.is_main:
                self._watchdog.send(value, Tag.VALUE)
                if not self._serve_until(lambda: WORLD.iprobe(MAIN, Tag.VALUE)):
                    raise KeyboardInterrupt
                return cast(R, WORLD.recv(source=MAIN, tag=Tag.VALUE))
            peers = self._watchdog.peers
            result = reduce([value, *(WORLD.recv(source=x, tag=Tag.VALUE) for x in peers)])
            for rank in peers:
                WORLD.send(result, rank, Tag.VALUE)
            return result

    def broadcast(self, values: HostArray) -> None:
        with self.transfer(values.nbytes):
            WORLD.Bcast(values.view(np.uint8), MAIN)

    def serve(self, function: Callable[..., Any]) -> None:
        self._served = function

    @uninterrupted()
    def call(self, rank: int, *arguments: Any) -> Any:
        WORLD.send(arguments, rank, Tag.REQUEST)
        _poll(lambda: WORLD.iprobe(rank, Tag.RESPONSE))
        if isinstance(result := WORLD.recv(source=rank, tag=Tag.RESPONSE), RunError):
            raise self._watchdog.attribute(rank, result)
        return result

    @contextmanager
    def atomic(self) -> Iterator[None]:
        self._await_other_ranks()
        with super().atomic():
            yield

    @contextmanager
    def transfer(self, nbytes: int) -> Iterator[None]:
        with self.atomic(), self._watchdog.timing(nbytes):
            yield

    def leave(self, cause: EntrenarError | KeyboardInterrupt | None) -> int:
        """On a rank other than 0, say why it ends, wait for the job's status, and return that."""
        self._watchdog.send(cause, Tag.EXIT)
        self._serve_until(lambda: False)
        self.close(status := self._watchdog.exits[MAIN])
        return int(status)

    def close(self, status: int) -> None:
        """End MPI, which allows no message to be in flight. Rank 0 sends the others its status."""
        watchdog, barrier = self._watchdog, None
        watchdog.stop()
        if self.is_main:
            watchdog.send(status, Tag.EXIT)
        for _ in range(round(watchdog.timeout / LONGEST_SLEEP)):
            while message := WORLD.improbe():
                message.recv()
            if barrier is None and MPI.Request.Testall(watchdog.sends):
                barrier = WORLD.Ibarrier()
            if barrier is not None and barrier.Test():
                return MPI.Finalize()
            time.sleep(LONGEST_SLEEP)
        abort(status)

    def _await_other_ranks(self) -> None:
        """On rank 0, wait for every rank's value. It can be interrupted until it replies."""
        if self.is_main:
            watchdog = self._watchdog
            _poll(lambda: watchdog.exits or all(WORLD.iprobe(x, Tag.VALUE) for x in watchdog.peers))
            if watchdog.exits:
                early = RunError(ENDED_EARLY)
                raise watchdog.reason_to_stop() or watchdog.attribute(min(watchdog.exits), early)

    def _serve_until(self, condition: Callable[[], bool]) -> bool:
        """Answer rank 0's calls until the condition holds. Return False if rank 0 exits first."""
        exits = self._watchdog.exits
        while True:
            _poll(lambda: condition() or exits or WORLD.iprobe(MAIN, Tag.REQUEST))
            if (holds := condition()) or exits:
                return holds
            try:
                result = self._served(*WORLD.recv(source=MAIN, tag=Tag.REQUEST))
            except Exception as error:
                result = RunError(f"its shard of the weights cannot be read: {error!r}")
            WORLD.send(result, MAIN, Tag.RESPONSE)


class MpiCollectives:
    """Collectives that copy device arrays through the host, a bucket at a time."""

    def all_reduce(self, values: Array) -> None:
        for (part,) in _buckets(values.reshape((1, values.size))):
            WORLD.Allreduce(MPI.IN_PLACE, total := part.device.read(part))
            part.device.write(part, total)

    def reduce_scatter(self, rows: Array) -> None:
        for parts in _buckets(rows):
            terms = np.stack([*map(rows.device.read, parts)])
            WORLD.Reduce_scatter_block(terms, total := np.empty_like(terms[0]))
            rows.device.write(parts[WORLD.rank], total)

    def all_gather(self, rows: Array) -> None:
        for parts in _buckets(rows):
            own = rows.device.read(parts[WORLD.rank])
            gathered = np.empty((len(parts), len(own)), own.dtype)
            WORLD.Allgather(own.view(np.uint8), gathered.view(np.uint8))  # MPI has no bfloat16
            for part, values in zip(parts, gathered, strict=True):
                rows.device.write(part, values)


def _buckets(rows: Array) -> Iterator[list[Array]]:
    """Yield the same few columns of each row at a time."""
    height, width = rows.shape
    for start in range(0, width, step := BUCKET_SIZE // height):
        columns = rows.narrow(1, start, min(step, width - start))
        yield [columns.select(row) for row in range(height)]


def _poll(condition: Callable[[], object]) -> None:
    started = time.monotonic()
    while not condition():
        time.sleep(min(LONGEST_SLEEP, SLEEP_SHARE * (time.monotonic() - started)))
