"""Repeated execution of a bound program, as a CUDA graph once it can be captured."""

from collections.abc import Callable, Sequence

from engine.backends.cuda.autotune import Autotuner
from engine.backends.cuda.launches import Work


class Replay:
    """A program's launches for one size of its inputs. Calling it runs them.

    The first run is eager, which spares a size seen only once any timing or capture, and lets the
    libraries do the setup that capture forbids. So is any run in which the autotuner chooses.
    """

    def __init__(self, autotuner: Autotuner, work: Sequence[Work], captures: bool):
        self._autotuner, self._work, self._captures = autotuner, work, captures
        self._has_run = False
        self._graph: Callable[[], None] | None = None
        self._prepare()

    def __call__(self) -> None:
        autotuner, gpu = self._autotuner, self._autotuner.gpu
        timing = self._awaits_timing and self._has_run and autotuner.has_time()
        if timing or self._awaits_comparison:
            autotuner.run(self._work, timing)
            self._prepare()
        elif self._has_run and self._captures:
            self._graph = self._graph or gpu.capture(self._calls)
            self._graph()
        else:
            gpu.run(self._calls)
        self._has_run = True

    def _prepare(self) -> None:
        are_timed = {item.is_timed for item in self._autotuner.undecided(self._work)}
        self._awaits_timing, self._awaits_comparison = True in are_timed, False in are_timed
        self._calls = self._autotuner.prepared(self._work)
        self._graph = None
