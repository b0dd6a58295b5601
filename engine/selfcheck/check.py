"""Comparing a device with the CPU, and finding the tuned kernels that disagree."""

from __future__ import annotations

import gc
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import Backend
from engine.errors import SelfCheckError, described
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.runtime.device_record import DeviceRecord
from engine.runtime.devices import open_device
from engine.selfcheck.trial import Result, Trial

BUCKETS = 1 << 16  # of a sketch
ROUNDING_MARGIN = 3  # times the error that the CPU has in the same 16-bit precision
NARROW = 1024  # up to this width, NumPy has the results before Numba could compile its kernels


class Problem(NamedTuple):
    """What went wrong in a trial."""

    reason: str
    raised: bool = False  # an exception, whose cause may pass; otherwise a result was wrong


def reference_for(trial: Trial) -> Backend:
    """The back end on the CPU that has a trial's results soonest."""
    is_small = trial.config.width <= NARROW and not trial.config.nf4_group
    return open_device("reference" if is_small else "cpu")


class SelfCheck:
    """One trial on one back end. Making it computes the results that are expected."""

    def __init__(self, trial: Trial, backend: Backend, reference: Backend):
        self.trial, self.backend, self._expected = trial, backend, _Expected(trial, reference)
        self.largest_share = 0.0  # of its tolerance, that an error had in the last passed trial

    def run(self) -> dict[str, str]:
        """Returns the tuned kernels without which the trial passes, each with what it got wrong.

        Those that gave a GPU a wrong result go into its record.
        """
        with self.backend.checking():
            first = self._problem_without(set())
            wrong = self._wrong_kernels(first) if first else {}
        if self.backend.needs_self_check:
            lasting = {name: x.reason for name, x in wrong.items() if not x.raised}
            DeviceRecord(self.backend).add_wrong_kernels(lasting)
        return {name: problem.reason for name, problem in wrong.items()}

    def _wrong_kernels(self, first: Problem) -> dict[str, Problem]:
        tuned = [name for name in self.backend.tuned() if name not in self.backend.disabled]
        plain, wrong = set(tuned), dict[str, Problem]()

        def require_pass() -> None:
            """After a fault such as an illegal address, a CUDA context fails every call."""
            if (problem := self._problem_without(plain)) is None:
                return
            causes = [] if problem == first else [first.reason]
            causes += [f"with {name}, {x.reason}" for name, x in islice(wrong.items(), 1)]
            raise SelfCheckError("; ".join([*causes, f"even with plain kernels, {problem.reason}"]))

        def enable(names: Sequence[str]) -> None:
            """As many of them as the trial passes with, found by bisection."""
            if (problem := self._problem_without(plain.difference(names))) is None:
                plain.difference_update(names)
            elif len(names) == 1:
                wrong[names[0]] = problem
            else:
                enable(names[: len(names) // 2])
                enable(names[len(names) // 2 :])

        require_pass()
        enable(tuned)
        if not wrong:
            raise SelfCheckError(f"its results vary between runs: in one, {first.reason}")
        require_pass()
        return wrong

    def _problem_without(self, disabled: Set[str]) -> Problem | None:
        """The first thing that goes wrong when these kernels are disabled too, if anything does."""
        backend, expected, before = self.backend, self._expected, self.backend.disabled
        backend.disabled, shares = before.union(disabled), []
        try:
            for name, result in self.trial.results(backend):
                error = expected.error(name, result)
                if np.isnan(error):
                    return Problem(f"{name} is not finite")
                if error > (tolerance := expected.tolerance(name, result, error)):
                    excess = f"a relative error of {error:.2g}, above {tolerance:.2g}"
                    return Problem(f"{name} has {excess}")
                shares.append(error / tolerance)
        except MemoryError:
            raise
        except SelfCheckError as error:
            return Problem(error.message)
        except Exception as error:  # each library has exceptions of its own
            return Problem(f"it raised {described(error)}", raised=True)
        finally:
            backend.disabled = before
            gc.collect()  # graphs are cyclic, and they hold the device's memory
        self.largest_share = max(shares)
        return None


class _Expected:
    """A trial's results in float32, on the CPU."""

    def __init__(self, trial: Trial, cpu: Backend):
        self._trial, self._cpu = trial.for_the_cpu(), cpu
        exact = replace(self._trial, dtype=dtypes.float32)
        self._values = {name: _sketch(result) for name, result in exact.results(cpu)}

    def error(self, name: str, result: Result) -> float:
        """Relative, unless zeros are expected. NaN if the result is not finite."""
        values, expected = _sketch(result), self._values[name]
        if not np.isfinite(values).all():
            return np.nan
        return float(np.linalg.norm(values - expected) / (np.linalg.norm(expected) or 1))

    def tolerance(self, name: str, result: Result, error: float) -> float:
        """The result's own or, if the error is above that, one that allows for the CPU's error."""
        if error <= result.tolerance or self._trial.dtype not in dtypes.HALVES:
            return result.tolerance
        return max(result.tolerance, ROUNDING_MARGIN * self._rounding_errors[name])

    @cached_property
    def _rounding_errors(self) -> dict[str, float]:
        """The CPU's errors in the trial's precision, which some models' softmax magnifies."""
        return {name: self.error(name, result) for name, result in self._trial.results(self._cpu)}


def _sketch(result: Result) -> HostArray:
    """Its values or, if they are many, sums of them under fixed signs, which keep distances."""
    values = np.asarray(result.values, np.float32).ravel()
    rows = len(values) // BUCKETS
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), rows)
    with np.errstate(all="ignore"):
        sums = signs @ values[: rows * BUCKETS].reshape(rows, BUCKETS if rows else 0)
    return np.concatenate([sums, values[rows * BUCKETS :]], dtype=np.float64)
