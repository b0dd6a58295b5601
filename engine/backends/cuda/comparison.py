"""Comparison of two candidates' results on the GPU, without memory for a second copy.

Each output is reduced to a count sketch: sums of its values under fixed random signs. The distance
between two sketches estimates that between the outputs, and a NaN anywhere shows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.backends.cuda.launches import KernelLaunch, Operand, kernel_source
from engine.graph.dtypes import HostArray

if TYPE_CHECKING:
    from engine.backends.cuda.gpu import Gpu

BUCKETS, THREADS = 1 << 16, 256


class Comparison:
    """A helper that runs candidates on a GPU, and reduces their outputs to sketches."""

    def __init__(self, gpu: Gpu):
        self.gpu = gpu

    def sketch(self, run: Callable[[], None], outputs: Sequence[Operand]) -> list[HostArray]:
        """Run a candidate over outputs that are filled with NaN, and sketch them.

        An accumulated output starts as zeros instead. The candidate then runs twice, so that
        overwriting cannot pass for adding.
        """
        for output in outputs:
            self._launch("fill", output, 0.0 if output.accumulate else math.nan)
        for _ in range(1 + any(output.accumulate for output in outputs)):
            run()
        return [self._sums(output) for output in outputs]

    def randomize(self, inputs: Sequence[Operand]) -> None:
        for seed, matrix in enumerate(inputs):
            self._launch("randomize", matrix, seed)

    @contextmanager
    def preserving(self, matrices: Iterable[Operand]) -> Iterator[None]:
        """Save matrices on the host, so that the plan's peak holds, and restore them after."""
        saved = {x: np.empty((x.rows, x.columns), x.dtype) for x in matrices}
        for output, values in saved.items():
            self.gpu.download(output.address, values, output.pitch)
        yield
        for output, values in saved.items():
            self.gpu.upload(output.address, values, output.pitch)

    @cached_property
    def _buckets(self) -> tuple[int, Any]:
        return self.gpu.allocate(4 * BUCKETS)

    def _sums(self, output: Operand) -> HostArray:
        (address, _), sums = self._buckets, np.empty(_bucket_count(output), np.float32)
        self._launch("sketch", output, address)
        self.gpu.download(address, sums)
        return sums.astype(np.float64)

    def _launch(self, name: str, output: Operand, argument: float) -> None:
        source = kernel_source("sketch.cu", dtype=output.dtype)
        blocks = _bucket_count(output) // THREADS
        launch = KernelLaunch.of(source, name, blocks, THREADS, list(output[:4]), argument)
        self.gpu.run([self.gpu.prepare(launch)])


def relative_error(sketches: Sequence[HostArray], expected: Sequence[HostArray]) -> float:
    """Return the largest relative error among the outputs."""
    pairs = zip(sketches, expected, strict=True)
    return float(np.max([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs]))


def _bucket_count(output: Operand) -> int:
    return min(-(-output.rows * output.columns // THREADS) * THREADS, BUCKETS)
