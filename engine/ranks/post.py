"""Python objects between the leader and each follower.

It makes no MPI call that blocks, so threads can share it. Only `wait` and `deliver` wait.
"""

import pickle
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from mpi4py import MPI

from engine.signals import uninterrupted

LEADER = 0
LONGEST_NAP = 0.01  # seconds
NAP_SHARE = 0.05  # of the time waited so far


class Kind(IntEnum):
    PULSE = 0
    VALUE = 1  # for a roll call, or the leader's decision
    QUESTION = 2
    ANSWER = 3
    LEFT = 4  # a follower has done, or cannot go on
    END = 5  # the last letter each way, as MPI must have none under way when it closes


class Post:
    def __init__(self, world: MPI.Intracomm):
        self._world, self._lock, self.is_closed = world, threading.Lock(), False
        self.peers = [LEADER] if world.rank else list(range(1, world.size))
        self._sending: list[MPI.Request] = []
        self._arriving = deque[tuple[int, Kind, bytearray, MPI.Request]]()
        self._letters = {kind: defaultdict[int, deque[bytearray]](deque) for kind in Kind}
        self._heard: set[int] = set()

    def send(self, kind: Kind, content: object = None, only: int | None = None) -> None:
        ranks = self.peers if only is None else [only]
        data = pickle.dumps(content, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            if not self.is_closed:
                self._sending += [self._world.Isend(data, rank, kind) for rank in ranks]
                self.is_closed = kind is Kind.END

    def deliver(self, kind: Kind, content: object = None) -> None:
        """A long letter moves only while its sender attends to it."""
        self.send(kind, content)
        self.wait(lambda: not self._sending)

    def senders(self, kind: Kind) -> list[int]:
        """Of the letters that have come, and are not yet taken."""
        with self._lock:
            return sorted(rank for rank, letters in self._letters[kind].items() if letters)

    def read(self, rank: int, kind: Kind) -> Any:
        with self._lock:
            return pickle.loads(self._letters[kind][rank][0])

    def take(self, rank: int, kind: Kind) -> Any:
        with self._lock:
            return pickle.loads(self._letters[kind][rank].popleft())

    def heard(self) -> set[int]:
        """The ranks that have sent anything since the last call."""
        self._move()
        with self._lock:
            ranks, self._heard = self._heard, set()
        return ranks

    def wait(self, condition: Callable[[], object]) -> None:
        """For the main thread. MPI's own waiting would keep a core busy, and hear no signal."""
        started = time.monotonic()
        while True:
            with uninterrupted():
                self._move()
                if condition():
                    return
            time.sleep(min(LONGEST_NAP, NAP_SHARE * (time.monotonic() - started)))

    def _move(self) -> None:
        status = MPI.Status()
        with self._lock:
            self._sending = [request for request in self._sending if not request.Test()]
            while message := self._world.Improbe(status=status):
                data = bytearray(status.Get_count(MPI.BYTE))
                self._arriving.append((status.source, Kind(status.tag), data, message.Irecv(data)))
                self._heard.add(status.source)
            while self._arriving and self._arriving[0][-1].Test():
                rank, kind, data, _ = self._arriving.popleft()
                if kind is not Kind.PULSE:
                    self._letters[kind][rank].append(data)
