"""Finding the fastest of several ways to a result on this card, and remembering it."""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from engine.backends.cuda.launches import LEAST_TIMED, Alternatives, Extent, Gemm, Launch, Work
from engine.cache import cache_folder

if TYPE_CHECKING:
    from engine.backends.cuda.gpu import Gpu

REPEATS, ROUNDS = 2, 3  # the ways take turns, as the card's clock drifts
# So many bindings are timed at once. Others wait until timing is no more than this share of a run.
FIRST_BINDINGS, SHARE = 2, 0.02


class Choices:
    """Always the first way, which gives the same bits in every run."""

    def __init__(self, gpu: Gpu):
        self.gpu = gpu

    def way(self, name: str) -> int:
        return 0

    def launches(self, work: Iterable[Work]) -> Iterator[Launch]:
        for item in work:
            if isinstance(item, Alternatives):
                yield from self.launches(item.ways[self.way(item.name) % len(item.ways)])
            elif isinstance(item, Gemm) and item.algorithm is None:
                yield item._replace(algorithm=self.way(item.name))
            else:
                yield item

    def prepared(self, work: Iterable[Work]) -> list[Callable[[], None]]:
        return [self.gpu.prepare(launch) for launch in self.launches(work)]

    def is_open(self, item: Work) -> bool:
        return False

    def has_time(self) -> bool:
        return False

    def run(self, work: Sequence[Work]) -> None:
        self.gpu.run(self.prepared(work))


class TimedChoices(Choices):
    """They are kept as lines of a file, to which several processes may append."""

    def __init__(self, gpu: Gpu):
        super().__init__(gpu)
        card = hashlib.sha256(gpu.identity.encode()).hexdigest()[:16]
        self._file = cache_folder("cuda") / f"choices-{card}.txt"
        self._chosen: dict[str, int] = {}
        self._began, self._spent = time.monotonic(), list[float]()  # on each binding
        with suppress(OSError):
            lines = re.findall(r"(?m)^(\d{1,2}) (.+)\n", self._file.read_text(errors="replace"))
            self._chosen = {name: int(way) for way, name in lines}

    def way(self, name: str) -> int:
        return self._chosen.get(name, 0)

    def is_open(self, item: Work) -> bool:
        if isinstance(item, Gemm):
            is_large = max(item.m * item.n, item.m * item.k, item.n * item.k) >= LEAST_TIMED
            return item.algorithm is None and is_large and item.name not in self._chosen
        return isinstance(item, Alternatives) and item.name not in self._chosen

    def has_time(self) -> bool:
        elapsed = time.monotonic() - self._began
        return len(self._spent) < FIRST_BINDINGS or sum(self._spent) < SHARE * elapsed

    def run(self, work: Sequence[Work]) -> None:
        """Each choice is made when its turn comes, so on real inputs, whose values affect speed."""
        started = time.monotonic()
        for item in work:
            self._decide(item)
            super().run([item])
        self._spent.append(time.monotonic() - started)

    def _decide(self, item: Work) -> None:
        if not self.is_open(item):
            return
        if isinstance(item, Gemm):
            ways = [[item._replace(algorithm=i)] for i in range(self.gpu.algorithms(item))]
            item = Alternatives(item.name, ways, item.added_to)
        assert isinstance(item, Alternatives)
        for inner in chain(*item.ways):
            self._decide(inner)
        with self._preserved(item.added_to):
            graphs = list(map(self._warmed, item.ways))
            seconds = np.median([list(map(self.gpu.seconds, graphs)) for _ in range(ROUNDS)], 0)
        self._chosen[item.name] = way = int(seconds.argmin())
        with suppress(OSError), self._file.open("a") as file:
            file.write(f"{way} {item.name}\n")

    def _warmed(self, way: Sequence[Work]) -> Callable[[], None]:
        """As a graph, since Python takes longer to launch a small kernel than that does to run."""
        self.gpu.run(calls := self.prepared(way))
        return self.gpu.capture(calls * REPEATS)

    @contextmanager
    def _preserved(self, extents: Sequence[Extent]) -> Iterator[None]:
        """On the host, so that the plan's peak holds."""
        saved = [(address, np.empty(nbytes, np.uint8)) for address, nbytes in extents]
        for address, values in saved:
            self.gpu.download(address, values)
        yield
        for address, values in saved:
            self.gpu.upload(address, values)
