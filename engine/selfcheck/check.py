"""Comparing a device with the CPU, finding the tuned kernels that disagree, and remembering it."""

import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import Backend
from engine.cache import cache_folder, cache_key
from engine.errors import RunError, described
from engine.formats.files import written_aside
from engine.graph.dtypes import HostArray
from engine.runtime.devices import open_device
from engine.selfcheck.trial import Result, Trial

NARROW = 1024  # up to this width, NumPy has the results before Numba could compile its kernels


class SelfCheckError(RunError):
    """A device that cannot be trusted to train."""


class Disagreement(NamedTuple):
    what: str  # a result's name
    error: float
    tolerance: float

    def __str__(self) -> str:
        if np.isnan(self.error):
            return f"{self.what} is not finite"
        return f"{self.what} has a relative error of {self.error:.2g}, above {self.tolerance:g}"


class SelfCheck:
    """One trial on one back end."""

    def __init__(self, trial: Trial, backend: Backend):
        self.trial, self.backend = trial, backend
        settings = backend.versions(), backend.deterministic, sorted(backend.disabled)
        self._file: Path = cache_folder("self-check") / f"{cache_key(*settings, trial)}.json"
        self.largest_share = 0.0  # of its tolerance, that an error had in the last passed run

    def remembered(self) -> dict[str, str] | None:
        """What `run` returned, if it has passed on the same hardware, libraries and code."""
        with suppress(OSError, ValueError):
            found = json.loads(self._file.read_bytes())
            if isinstance(found, dict) and found.keys() <= set(self.backend.tuned()):
                return found
        return None

    def remember(self, wrong: Mapping[str, str]) -> None:
        with suppress(OSError), written_aside(self._file) as draft:
            draft.write_text(json.dumps(wrong))

    def run(self) -> dict[str, str]:
        """Returns the tuned kernels without which the trial passes, each with what it got wrong."""
        reference = open_device("reference" if self._takes_numpy() else "cpu")
        expected = {name: x.values for name, x in self.trial.as_reference().results(reference)}
        with self.backend.checking():
            return self._wrong_kernels(expected)

    def _takes_numpy(self) -> bool:
        is_quick = self.trial.config.width <= NARROW and not self.trial.config.nf4_group
        return is_quick or self.backend.name == "cpu"

    def _wrong_kernels(self, expected: Mapping[str, HostArray | float]) -> dict[str, str]:
        if (first_problem := self._problem(expected, [])) is None:
            return {}
        tuned = [name for name in self.backend.tuned() if name not in self.backend.disabled]
        if problem := self._problem(expected, tuned):
            raise SelfCheckError(f"even with plain kernels, {problem}")
        plain, wrong = set(tuned), dict[str, str]()

        def enable(names: Sequence[str]) -> None:
            """As many of them as the trial passes with, found by bisection."""
            if (problem := self._problem(expected, [*plain.difference(names)])) is None:
                plain.difference_update(names)
            elif len(names) == 1:
                wrong[names[0]] = problem
            else:
                enable(names[: len(names) // 2])
                enable(names[len(names) // 2 :])

        enable(tuned)
        if not wrong:
            raise SelfCheckError(
                f"its results vary from one run to the next: once, {first_problem}"
            )
        return wrong

    def _problem(
        self, expected: Mapping[str, HostArray | float], plain: Sequence[str]
    ) -> str | None:
        """The first thing that goes wrong when these kernels are disabled too, if anything does."""
        backend, before = self.backend, self.backend.disabled
        backend.disabled |= set(plain)
        try:
            return next(map(str, self._disagreements(expected)), None)
        except MemoryError:
            raise
        except Exception as error:  # each library has exceptions of its own
            return str(error) if isinstance(error, RunError) else f"it raised {described(error)}"
        finally:
            backend.disabled = before
            gc.collect()  # graphs are cyclic, and they hold the device's memory

    def _disagreements(self, expected: Mapping[str, HostArray | float]) -> Iterator[Disagreement]:
        largest = 0.0
        for name, result in self.trial.results(self.backend):
            error = _relative_error(result, expected[name])
            if not error <= result.tolerance:
                yield Disagreement(name, error, result.tolerance)
            largest = max(largest, error and error / result.tolerance)
        self.largest_share = largest


def _relative_error(result: Result, expected: HostArray | float) -> float:
    """The absolute error, where zeros are expected. NaN if the result is not finite."""
    values = np.asarray(result.values, np.float32)
    if not np.isfinite(values).all():
        return np.nan
    return float(np.linalg.norm(values - expected) / (np.linalg.norm(expected) or 1))
