"""A team on MPI. However one of its ranks ends, all end soon, and with the leader's status.

A follower that has done, fails or is interrupted tells the leader so, and waits to be dismissed.
The leader takes that failure or interruption for its own.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from mpi4py import MPI

from engine.graph.dtypes import HostArray
from engine.ranks.post import LEADER, Kind, Post
from engine.ranks.team import Failure, R, T, Team
from engine.ranks.watch import Dismissed, Patience, Watch
from engine.signals import STOPPING, SUMMONS, uninterrupted


class MpiTeam(Team):
    """It is its own `Network`."""

    def __init__(self, patience: Patience):
        self._world = world = MPI.COMM_WORLD
        self._neighbours = world.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank, self.size, self.local_rank = world.rank, world.size, self._neighbours.rank
        self.machine, self.network = MPI.Get_processor_name(), self
        self._post = Post(world)
        self._watch = Watch(self._post, self.rank, world.allgather(self.machine), patience)

    def from_neighbours(self, value: T) -> list[T]:
        """Those of the other ranks on this machine."""
        with self.together():
            values = self._neighbours.allgather(value)
        return [x for rank, x in enumerate(values) if rank != self.local_rank]

    def agree(self, value: T, decide: Callable[[list[T]], R]) -> R:
        post = self._post
        self._await_followers()
        with uninterrupted():
            if not self.leads:
                post.send(Kind.VALUE, value)
                self._answer_until(Kind.VALUE)
                return cast(R, post.take(LEADER, Kind.VALUE))
            decision = decide([value, *(post.take(rank, Kind.VALUE) for rank in post.peers)])
            post.deliver(Kind.VALUE, decision)
            return decision

    @contextmanager
    def together(self) -> Iterator[None]:
        self._await_followers()
        with super().together():
            yield

    @contextmanager
    def moving(self, nbytes: int) -> Iterator[None]:
        with self.together(), self._watch.timing(nbytes):
            yield

    def answer_with(self, function: Callable[..., Any]) -> None:
        self._answer = function

    @uninterrupted()
    def ask(self, rank: int, *question: Any) -> Any:
        self._post.send(Kind.QUESTION, question, only=rank)
        self._post.wait(lambda: self._post.senders(Kind.ANSWER))
        if isinstance(answer := self._post.take(rank, Kind.ANSWER), Failure):
            raise self._watch.blame(rank, answer)
        return answer

    def broadcast(self, values: HostArray) -> None:
        self._world.Bcast(values.view(np.uint8), LEADER)

    def all_reduce(self, values: HostArray) -> None:
        self._world.Allreduce(MPI.IN_PLACE, values)

    def reduce_scatter(self, rows: HostArray) -> HostArray:
        self._world.Reduce_scatter_block(rows, total := np.empty(rows.shape[1], rows.dtype))
        return total

    def all_gather(self, row: HostArray) -> HostArray:
        rows = np.empty((self.size, len(row)), row.dtype)
        self._world.Allgather(row.view(np.uint8), rows.view(np.uint8))  # MPI has no bfloat16
        return rows

    @contextmanager
    def working(self) -> Iterator[None]:
        """Within it, signals and other ranks' news are raised. After it, neither is."""
        try:
            for number in STOPPING:  # UCX, under MPI, takes SIGHUP for its own
                signal.signal(number, signal.getsignal(number))
            signal.signal(SUMMONS, self._watch.heed)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
            yield
        finally:
            for number in STOPPING:
                signal.signal(number, signal.SIG_IGN)

    def leave(self, cause: Failure | KeyboardInterrupt | None) -> int:
        """A follower's end. Returns the leader's status."""
        self._post.send(Kind.LEFT, cause)
        self._answer_until(Kind.END)
        self.close(None)
        return int(self._post.read(LEADER, Kind.END))

    def close(self, status: int | None) -> None:
        """The leader's `status` dismisses the followers, which have none to give."""
        post = self._post
        post.deliver(Kind.END, status)
        post.wait(lambda: post.senders(Kind.END) == post.peers)
        self._watch.stop()
        MPI.Finalize()

    def _await_followers(self) -> None:
        """Until it has answered them, the leader may be interrupted."""
        if not self.leads:
            return
        post = self._post
        post.wait(lambda: post.senders(Kind.LEFT) or post.senders(Kind.VALUE) == post.peers)
        with uninterrupted():
            if gone := post.senders(Kind.LEFT):
                early = Failure("it has ended before the others; give all ranks the same arguments")
                raise self._watch.news() or self._watch.blame(gone[0], early)

    def _answer_until(self, kind: Kind) -> None:
        post = self._post
        while True:
            post.wait(lambda: any(map(post.senders, (kind, Kind.QUESTION, Kind.END))))
            if post.senders(kind):
                return
            if post.senders(Kind.END):
                raise Dismissed
            try:
                answer = self._answer(*post.take(LEADER, Kind.QUESTION))
            except Exception as error:
                answer = Failure(f"its part of the weights cannot be read: {error!r}")
            post.send(Kind.ANSWER, answer)
