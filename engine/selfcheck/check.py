"""The comparison of a device with the CPU, and the search for tuned kernels that disagree."""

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

BUCKETS = 1 << 16  # of a count sketch
ROUNDING_MARGIN = 3  # times the error that the CPU has in the same 16-bit precision
SMALL_HIDDEN_SIZE = 1024  # up to which NumPy finishes before Numba could compile its kernels


class Failure(NamedTuple):
    """The reason why a trial failed."""

    reason: str
    raised: bool = False  # an exception, which may be transient; otherwise a result was wrong


def reference_for(trial: Trial) -> Backend:
    """Return the CPU back end that computes a trial's expected results soonest."""
    is_small = trial.config.hidden_size <= SMALL_HIDDEN_SIZE and not trial.config.nf4_group
    return open_device("reference" if is_small else "cpu")


class SelfCheck:
    """A check of one back end on one trial. Creating it computes the CPU's float32 results."""

    def __init__(self, trial: Trial, backend: Backend, reference: Backend):
        self.trial, self.backend, self._cpu = trial, backend, reference
        # Neither recomputation nor embedding offload changes a result.
        self._cpu_trial = replace(trial, recomputes=False, embeddings_on_host=False)
        exact = replace(self._cpu_trial, dtype=dtypes.float32)
        self._expected = {name: _sketch(result) for name, result in exact.results(reference)}
        self.max_error_ratio = 0.0  # of an error to its tolerance, in the last passed trial

    def run(self) -> dict[str, str]:
        """Run the check, and return the tuned kernels that make it fail, each with the reason.

        On a GPU, those that gave a wrong result are also saved in its `DeviceRecord`.
        """
        with self.backend.checking():
            first = self._failure_without(set())
            wrong = self._wrong_kernels(first) if first else {}
        if self.backend.needs_self_check:
            persistent = {name: x.reason for name, x in wrong.items() if not x.raised}
            DeviceRecord(self.backend).add_wrong_kernels(persistent)
        return {name: failure.reason for name, failure in wrong.items()}

    def _wrong_kernels(self, first: Failure) -> dict[str, Failure]:
        tuned = [name for name in self.backend.tuned() if name not in self.backend.disabled]
        plain, wrong = set(tuned), dict[str, Failure]()

        def require_pass() -> None:
            """Raise unless the trial passes. After an illegal address, all CUDA calls fail."""
            if (failure := self._failure_without(plain)) is None:
                return
            causes = [] if failure == first else [first.reason]
            causes += [f"with {name}, {x.reason}" for name, x in islice(wrong.items(), 1)]
            raise SelfCheckError("; ".join([*causes, f"even with plain kernels, {failure.reason}"]))

        def enable(names: Sequence[str]) -> None:
            """Enable as many of these kernels as the trial passes with, by bisection."""
            if (failure := self._failure_without(plain.difference(names))) is None:
                plain.difference_update(names)
            elif len(names) == 1:
                wrong[names[0]] = failure
            else:
                enable(names[: len(names) // 2])
                enable(names[len(names) // 2 :])

        require_pass()
        enable(tuned)
        if not wrong:
            raise SelfCheckError(f"its results vary between runs: in one, {first.reason}")
        require_pass()
        return wrong

    def _failure_without(self, disabled: Set[str]) -> Failure | None:
        """Run the trial with these kernels disabled too, and return its first failure, if any."""
        backend, before = self.backend, self.backend.disabled
        backend.disabled, ratios = before.union(disabled), []
        try:
            for name, result in self.trial.results(backend):
                error = self._error(name, result)
                if np.isnan(error):
                    return Failure(f"{name} is not finite")
                if error > (tolerance := self._tolerance(name, result, error)):
                    excess = f"a relative error of {error:.2g}, above {tolerance:.2g}"
                    return Failure(f"{name} has {excess}")
                ratios.append(error / tolerance)
        except MemoryError:
            raise
        except SelfCheckError as error:
            return Failure(error.message)
        except Exception as error:  # each library has exceptions of its own
            return Failure(f"it raised {described(error)}", raised=True)
        finally:
            backend.disabled = before
            gc.collect()  # graphs are cyclic, and they hold the device's memory
        self.max_error_ratio = max(ratios)
        return None

    def _error(self, name: str, result: Result) -> float:
        """Return the relative error; absolute if zeros are expected; NaN if it is not finite."""
        values, expected = _sketch(result), self._expected[name]
        if not np.isfinite(values).all():
            return np.nan
        return float(np.linalg.norm(values - expected) / (np.linalg.norm(expected) or 1))

    def _tolerance(self, name: str, result: Result, error: float) -> float:
        """Return the result's tolerance, widened by the CPU's rounding error if it is exceeded."""
        if error <= result.tolerance or self.trial.dtype not in dtypes.HALVES:
            return result.tolerance
        return max(result.tolerance, ROUNDING_MARGIN * self._rounding_errors[name])

    @cached_property
    def _rounding_errors(self) -> dict[str, float]:
        """The CPU's errors in the trial's precision, which some models' softmax magnifies."""
        results = self._cpu_trial.results(self._cpu)
        return {name: self._error(name, result) for name, result in results}


def _sketch(result: Result) -> HostArray:
    """Return a result's values or, if there are many, a count sketch that preserves distances."""
    values = np.asarray(result.values, np.float32).ravel()
    rows = len(values) // BUCKETS
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), rows)
    with np.errstate(all="ignore"):
        sums = signs @ values[: rows * BUCKETS].reshape(rows, BUCKETS if rows else 0)
    return np.concatenate([sums, values[rows * BUCKETS :]], dtype=np.float64)
