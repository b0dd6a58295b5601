"""A thread that keeps a rank from waiting, or working, for others that are gone."""

import faulthandler
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, NoReturn, TypeAlias, cast

from mpi4py import MPI

from engine.errors import EntrenarError, RankError
from engine.ranks.post import LEADER, Kind, Post
from engine.ranks.team import Failure
from engine.signals import SUMMONS

TICKS = 10  # a second. Time is counted in them, so that a job may be suspended
ABORT_SECONDS = 5
News: TypeAlias = RankError | KeyboardInterrupt


class Patience(NamedTuple):
    seconds: int
    last_words: Callable[[EntrenarError], None]  # once they are over, before the job is aborted


@dataclass
class _Transfer:
    """An object, so that the thread's late count cannot revive a transfer that has ended."""

    ticks: float  # that it may still take


class Dismissed(KeyboardInterrupt):
    """The leader has ended the job."""


class Watch:
    def __init__(self, post: Post, rank: int, machines: Sequence[str], patience: Patience):
        self._post, self._rank, self._machines, self._patience = post, rank, machines, patience
        # If the leader is lost, only rank 1 need say so.
        self._most_ticks = patience.seconds * TICKS * (1 if rank < 2 else 2)
        self._unheeded = 0  # ticks since the main thread last looked at the news
        self._transfer: _Transfer | None = None
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._over.set()
        self._thread.join()

    @contextmanager
    def timing(self, nbytes: int) -> Iterator[None]:
        """A transfer may take the usual time, and as long again for each gigabyte."""
        patience = self._most_ticks * (2 if self._rank == 1 else 1)  # the leader speaks first
        self._transfer = _Transfer(patience * (1 + nbytes / 1e9))
        try:
            yield
        finally:
            self._transfer = None

    def news(self) -> News | None:
        """Why this rank should stop."""
        post = self._post
        if self._rank:
            return Dismissed() if post.senders(Kind.END) else None
        causes = {rank: post.read(rank, Kind.LEFT) for rank in post.senders(Kind.LEFT)}
        failures = (self.blame(rank, x) for rank, x in causes.items() if isinstance(x, Failure))
        return next(failures, None) or next(filter(None, causes.values()), None)

    def blame(self, rank: int, failure: Failure) -> RankError:
        message, file, line, status = failure
        return RankError(f"rank {rank}, on {self._machines[rank]}: {message}", file, line, status)

    def heed(self, number: int, frame: object) -> None:
        """The handler of SUMMONS. A rank that is handling an exception is on its way out."""
        self._unheeded = 0
        if sys.exception() is None and (news := self.news()):
            raise news

    def _run(self) -> None:
        try:
            self._keep_watch()
        except MPI.Exception as error:
            self._abort(self.blame(self._rank, Failure(f"it has lost the others: {error}")))

    def _keep_watch(self) -> None:
        post, silence = self._post, Counter[int]()
        for tick in count():
            if self._over.wait(1 / TICKS):
                return
            if tick % (TICKS // 2) == 0:
                post.send(Kind.PULSE)
            silent = set(post.peers) - post.heard() - set(post.senders(Kind.END))
            silence = Counter({rank: silence[rank] + 1 for rank in sorted(silent)})
            if lost := [rank for rank, ticks in silence.items() if ticks > self._most_ticks]:
                problem = f"no sign of life for {self._patience.seconds} s (ENTRENAR_RANK_TIMEOUT)"
                self._abort(self.blame(lost[0], Failure(problem)))
            if news := self.news():
                self._summon(news)
            if (transfer := self._transfer) is not None:
                self._count_down(transfer, news)

    def _summon(self, news: News) -> None:
        """The leader is left a second in which to meet the same failure itself."""
        self._unheeded += 1
        if self._rank or self._unheeded % TICKS == 0:
            signal.pthread_kill(cast(int, threading.main_thread().ident), SUMMONS)
        if self._rank and self._unheeded > self._most_ticks:
            self._abort(None)

    def _count_down(self, transfer: _Transfer, news: News | None) -> None:
        """A rank that has failed will not do its part."""
        transfer.ticks -= 1
        if isinstance(news, RankError | Dismissed):
            transfer.ticks = min(transfer.ticks, ABORT_SECONDS * TICKS)
        if transfer.ticks < 0:
            stalled = Failure("its exchange with the others has stalled (ENTRENAR_RANK_TIMEOUT)")
            self._abort(news if isinstance(news, RankError) else self.blame(self._rank, stalled))

    def _abort(self, error: EntrenarError | None) -> NoReturn:
        post, status = self._post, 1
        try:
            if self._rank and post.senders(Kind.END):  # the job's outcome has been told
                status = post.read(LEADER, Kind.END)
            elif error and not post.is_closed:
                self._patience.last_words(error)
        finally:
            # The launcher may be out of reach. Then MPI returns, or waits with Python's lock held.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            faulthandler.dump_traceback_later(ABORT_SECONDS, file=nowhere, exit=True)
            MPI.COMM_WORLD.Abort(status)
            os._exit(status)
