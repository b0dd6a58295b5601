"""The autotuner, which chooses among candidate kernels for one result and caches its choices.

The first candidate is the plain one. No other is used before its result has been compared with that
one's, on this GPU and at the real sizes.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import numpy as np

from engine.backends.cuda.comparison import Comparison, relative_error
from engine.backends.cuda.launches import LEAST_TIMED, Alternatives, Gemm, Launch, Work
from engine.errors import described

if TYPE_CHECKING:
    from engine.backends.cuda.gpu import Gpu

REPEATS, ROUNDS = 2, 3  # the candidates take turns, as the GPU's clock drifts
# The first runs are timed at once. Later ones wait until timing is under this share of the time.
FIRST_RUNS, TIME_BUDGET = 3, 0.02


class Choice(NamedTuple):
    """The index of the candidate that the autotuner chose, and any rejection of another."""

    candidate: int
    rejection: str = ""  # why another was rejected, if one was
    raised: bool = False  # perhaps transiently, as on a full GPU, so the choice is not stored


class Autotuner:
    """A chooser among each op's candidates, which compares their results and then their times.

    It stores its choices as lines of `file`, to which several processes may append. Unless `timed`,
    it takes the first of any candidates that would be timed, which gives the same bits in every
    run. `report` is called with the kernel's name and each choice that has a rejection.
    """

    def __init__(
        self, gpu: Gpu, file: Path | None, timed: bool, report: Callable[[str, Choice], object]
    ):
        self.gpu, self._file, self._timed, self._report = gpu, file, timed, report
        self._choices = dict(_load_choices(file)) if file else {}
        self._comparison = Comparison(gpu)
        self._began, self._spent = time.monotonic(), list[float]()  # on each timed run

    def candidate(self, item: Alternatives | Gemm) -> int:
        if item.is_timed and not self._timed:
            return 0
        if (choice := self._choices.get(item.key, Choice(0))).rejection:
            self._report(item.kernel, choice)
        return choice.candidate

    def launches(self, work: Iterable[Work]) -> Iterator[Launch]:
        for item in work:
            if isinstance(item, Alternatives):
                yield from self.launches(self._chosen(item))
            elif isinstance(item, Gemm) and item.algorithm is None:
                yield item._replace(algorithm=self.candidate(item))
            else:
                yield item

    def prepared(self, work: Iterable[Work]) -> list[Callable[[], None]]:
        return [self.gpu.prepare(launch) for launch in self.launches(work)]

    def undecided(self, work: Iterable[Work]) -> Iterator[Alternatives | Gemm]:
        for item in work:
            if self._is_undecided(item):
                yield item
            if isinstance(item, Alternatives):
                yield from self.undecided(self._chosen(item))

    def has_time(self) -> bool:
        elapsed = time.monotonic() - self._began
        return len(self._spent) < FIRST_RUNS or sum(self._spent) < TIME_BUDGET * elapsed

    def run(self, work: Sequence[Work], timing: bool) -> None:
        """Run the work once, making each open choice as it is reached, and so on real inputs."""
        started = time.monotonic()
        self._run(work, timing)
        if timing:
            self._spent.append(time.monotonic() - started)

    def _run(self, work: Sequence[Work], timing: bool) -> None:
        for item in work:
            if self._is_undecided(item) and (timing or not item.is_timed):
                self._decide(item, timing)
            if isinstance(item, Alternatives):
                self._run(self._chosen(item), timing)
            else:
                self.gpu.run(self.prepared([item]))

    def _chosen(self, item: Alternatives) -> Sequence[Work]:
        return item.candidates[self.candidate(item) % len(item.candidates)]

    def _is_undecided(self, item: Work) -> TypeGuard[Alternatives | Gemm]:
        if not isinstance(item, Alternatives | Gemm):
            return False
        if isinstance(item, Gemm) and (item.algorithm is not None or item.size < LEAST_TIMED):
            return False
        return (self._timed or not item.is_timed) and item.key not in self._choices

    def _decide(self, item: Alternatives | Gemm, timing: bool) -> None:
        """Choose a candidate, unless these inputs cannot tell a right one from a wrong one."""
        if isinstance(item, Gemm):
            item = item.alternatives(self.gpu.algorithms(item))
        first, *others = (partial(self._run, x, timing) for x in item.candidates)
        totals = (output for output in item.outputs if output.accumulate)
        with self._comparison.preserving([*totals, *item.randomized]):
            self._comparison.randomize(item.randomized)
            self._run(item.setup, timing)
            expected = self._comparison.sketch(first, item.outputs)
            if not all(np.isfinite(x).all() and x.any() for x in expected):
                return  # a matmul with a new LoRA B, for one, is all zeros
            agreeing, rejection, raised = [0], "", False
            for index, run in enumerate(others, start=1):
                try:
                    error = relative_error(self._comparison.sketch(run, item.outputs), expected)
                    problem = f"differs from the plain kernel by {error:.2g}"
                except MemoryError:
                    raise
                except Exception as failure:  # each library has exceptions of its own
                    error, problem, raised = np.inf, f"raised {described(failure)}", True
                if error <= item.tolerance:
                    agreeing.append(index)
                else:
                    which = f"autotuner candidate {index}" if item.is_timed else "the tuned kernel"
                    rejection = f"{which} {problem}"
            best = self._fastest(item, agreeing) if item.is_timed else agreeing[-1]
            self._store(item.key, Choice(best, rejection, raised))

    def _fastest(self, item: Alternatives, indices: Sequence[int]) -> int:
        """Return the fastest of these candidates, timed as graphs to exclude launch overhead."""
        graphs = [self.gpu.capture(self.prepared(item.candidates[n]) * REPEATS) for n in indices]
        seconds = np.median([list(map(self.gpu.seconds, graphs)) for _ in range(ROUNDS)], 0)
        return indices[int(seconds.argmin())]

    def _store(self, key: str, choice: Choice) -> None:
        self._choices[key] = choice
        if self._file and not choice.raised:
            with suppress(OSError), self._file.open("a") as file:
                file.write(json.dumps([key, choice.candidate, choice.rejection]) + "\n")


def _load_choices(file: Path) -> Iterator[tuple[str, Choice]]:
    """Yield the keys and choices in a cache file, skipping damaged lines."""
    with suppress(OSError):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):
                match json.loads(line):
                    case [str(key), int(candidate), str(rejection)]:
                        yield key, Choice(candidate, rejection)
