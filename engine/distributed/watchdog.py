"""A thread that ends a rank whose peers have failed or frozen, which MPI does not notice."""

import faulthandler
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from itertools import count
from typing import Any, NoReturn

from mpi4py import MPI

from engine.errors import EntrenarError, InputError, RunError
from engine.host import interrupts
from engine.host.processes import unread_bytes

MAIN = 0  # the rank
TICKS = 10  # a second. Time is counted in them, so that a job may be suspended
ABORT_SECONDS = 5
OUTPUT_DESCRIPTORS = (1, 2)

Tag = IntEnum("Tag", "VALUE REQUEST RESPONSE HEARTBEAT EXIT")


class Watchdog:
    """The thread that exchanges heartbeats and exit messages between rank 0 and the others."""

    def __init__(
        self, machines: Sequence[str], timeout: int, on_abort: Callable[[EntrenarError], None]
    ):
        self._machines, self._on_abort, self._rank = machines, on_abort, MPI.COMM_WORLD.rank
        self.peers = [MAIN] if self._rank else list(range(1, len(machines)))
        self.timeout, self.sends = timeout, deque[MPI.Request]()
        self.exits: dict[int, Any] = {}  # by rank: its error or interrupt; from rank 0, the status
        self._transfer: list[float] = []  # the ticks that a transfer may still take, during one
        self._interrupts, self._stopped = interrupts.current(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def send(self, value: object, tag: Tag) -> None:
        """Send a value to the peers, without waiting for them."""
        self.sends.extend([MPI.COMM_WORLD.issend(value, rank, tag) for rank in self.peers])

    @contextmanager
    def timing(self, nbytes: int) -> Iterator[None]:
        """Abort the job if a block takes over the timeout, and as long again for each gigabyte."""
        ticks = self.timeout * TICKS * (2 if self._rank else 1)  # so that rank 0 reports it
        self._transfer = [ticks * (1 + nbytes / 1e9)]
        try:
            yield
        finally:
            self._transfer = []

    def reason_to_stop(self) -> EntrenarError | KeyboardInterrupt | None:
        """Return the exception that a peer's exit calls for, if any does."""
        if self._rank:
            return KeyboardInterrupt() if self.exits else None
        causes = sorted(self.exits.copy().items())
        errors = (self.attribute(rank, x) for rank, x in causes if isinstance(x, EntrenarError))
        return next(errors, None) or next((x for _, x in causes if x), None)

    def attribute(self, rank: int, error: EntrenarError) -> EntrenarError:
        """Return a copy of an error that names the rank on which it happened."""
        kind = InputError if isinstance(error, InputError) else RunError
        message = f"rank {rank}, on {self._machines[rank]}: {error.message}"
        return kind(message, error.file, error.line).with_notes(getattr(error, "__notes__", ()))

    def _run(self) -> None:
        silence, stopping = Counter[int](), 0  # in ticks
        try:
            for tick in count():
                if self._stopped.wait(1 / TICKS):
                    return
                if tick % (TICKS // 2) == 0:
                    self.send(None, Tag.HEARTBEAT)
                self._receive(silence)
                if reason := self.reason_to_stop():
                    stopping += 1
                    if self._rank or stopping % TICKS == 0:  # rank 0 may yet meet the error itself
                        self._interrupts.request(reason)
                if transfer := self._transfer:
                    has_failed = bool(self._rank and reason) or isinstance(reason, EntrenarError)
                    limit = ABORT_SECONDS * TICKS if has_failed else math.inf
                    transfer[0] = min(transfer[0], limit) - 1
                    if transfer[0] < 0:
                        self._abort(self._rank, "its exchange with the others has stalled")
        except MPI.Exception as error:
            self._abort(self._rank, f"it has lost the others: {error}")

    def _receive(self, silence: Counter[int]) -> None:
        while self.sends and self.sends[0].Test():
            self.sends.popleft()
        for rank in self.peers:
            silence[rank] += 1
            while message := MPI.COMM_WORLD.improbe(rank, Tag.HEARTBEAT):
                message.recv()
                silence[rank] = 0
            if message := MPI.COMM_WORLD.improbe(rank, Tag.EXIT):
                self.exits[rank] = message.recv()
            if silence[rank] > self.timeout * TICKS * (1 if self._rank < 2 else 2):  # one reports
                self._abort(rank, f"no sign of life for {self.timeout} s")

    def _abort(self, rank: int, problem: str) -> NoReturn:
        if MAIN in self.exits:  # which has reported the job's outcome
            abort(self.exits[MAIN])
        reason = self.reason_to_stop()
        timeout = self.attribute(rank, RunError(f"{problem} (ENTRENAR_RANK_TIMEOUT)"))
        try:
            self._on_abort(reason if isinstance(reason, EntrenarError) else timeout)
        finally:
            abort(1)


def abort(status: int) -> NoReturn:
    """End every rank of the job, and this one even if the launcher is out of reach."""
    _await_output_read()
    # MPI then returns, or waits with Python's lock held.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    faulthandler.dump_traceback_later(ABORT_SECONDS, file=nowhere, exit=True)
    MPI.COMM_WORLD.Abort(status)
    os._exit(status)


def _await_output_read() -> None:
    """Wait a while for the launcher to empty our pipes, as an abort may discard what is in them."""
    for _ in range(ABORT_SECONDS * TICKS):
        if not any(map(unread_bytes, OUTPUT_DESCRIPTORS)):
            return
        time.sleep(1 / TICKS)
