"""Data parallelism: summing gradients over the ranks and, as in ZeRO-1, sharding the optimizer."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import cast

import numpy as np

from engine.backends.protocol import Backend
from engine.distributed.process_group import Collectives, ProcessGroup
from engine.errors import RunError
from engine.formats.weights import TensorInfo, Weights
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.nn.storage import TrainableWeights
from engine.train.step import Step

CHECKED = 1 << 10  # values for each rank, in the self-check


def bytes_sent(weights: TrainableWeights, ranks: int) -> int:
    """Return the bytes that each rank sends, and receives, in a step's ring collectives."""
    returned = weights.working if weights.is_sharded else weights.gradient
    return sum(x.spec.nbytes({}) for x in (weights.gradient, returned)) * (ranks - 1) // ranks


def _flat(tensor: Tensor, rows: int = 1) -> Array:
    array = cast(Array, tensor.data)
    return array.reshape((rows, array.size // rows))


def _checked_collectives(backend: Backend, group: ProcessGroup) -> Collectives:
    """Return the back end's collectives or, if they fail the self-check, the host's."""
    own = backend.collectives(group)
    if not backend.needs_self_check or not (wrong := _first_wrong(own, backend, group)):
        return own
    plain = group.host_collectives
    if _first_wrong(plain, backend, group):
        raise RunError(f"the ranks failed the self-check, so nothing was trained: {wrong} is wrong")
    backend.fallbacks["nccl"] = f"{wrong} is wrong for known values"
    return plain


def _first_wrong(collectives: Collectives, backend: Backend, group: ProcessGroup) -> str | None:
    """Try each collective on known values, and return the name of one that fails on any rank."""
    pattern = np.arange(group.size * CHECKED, dtype=np.float32).reshape(group.size, -1) % 251
    factors = np.arange(1, group.size + 1, dtype=np.float32)[:, None]  # of each rank's values
    own, everything = slice(group.rank, group.rank + 1), slice(None)
    cases = {
        "all_reduce": (pattern * factors.sum(), everything),
        "reduce_scatter": (pattern * factors.sum(), own),
        "all_gather": (pattern * factors, everything),
    }
    wrong = []
    for name, (expected, part) in cases.items():
        rows = Array.holding(backend, pattern * factors[group.rank])
        with group.transfer(pattern.nbytes):
            getattr(collectives, name)(rows)
            wrong += [] if np.allclose(backend.read(rows)[part], expected[part]) else [name]
    return next(chain(*group.all_gather_object(wrong)), None)


class DataParallel:
    """The traffic between ranks: gradients, updated weights, and the shards of a checkpoint."""

    def __init__(self, group: ProcessGroup, backend: Backend, step: Step):
        self._group, self._weights = group, step.weights
        self._collectives = _checked_collectives(backend, group) if group.size > 1 else None

        def read(kind: str, start: int, count: int) -> HostArray:
            return backend.read(_flat(step.state[kind]).select(0).narrow(0, start, count))

        self._read_own = read
        group.serve(read)

    def sum_gradient(self) -> None:
        """Sum the gradient over the ranks: an all-reduce or, if it is sharded, a reduce-scatter."""
        if not self._collectives:
            return
        rows = _flat(self._weights.gradient, self._weights.shards)
        with self._transfer(rows):
            if self._weights.is_sharded:
                self._collectives.reduce_scatter(rows)
            else:
                self._collectives.all_reduce(rows)

    def all_gather_params(self) -> None:
        """Gather sharded weights, once each rank has updated its shard."""
        weights = self._weights
        if not self._collectives or not weights.is_sharded:
            return
        with self._transfer(rows := _flat(weights.working, weights.shards)):
            self._collectives.all_gather(rows)
            if weights.exact is not weights.master:
                self._collectives.all_reduce(weights.own_exact_or_zeros())

    @contextmanager
    def _transfer(self, rows: Array) -> Iterator[None]:
        """Time a collective alone. Reading a value waits for the GPU's queue, before and after."""
        first = rows.select(0).narrow(0, 0, 1)
        rows.device.read(first)
        with self._group.transfer(rows.size * rows.dtype.itemsize):
            yield
            rows.device.read(first)

    def whole(self, kind: str) -> Weights:
        """On rank 0, return one of `Step.state`, whose shards are fetched as it is read."""

        def read(shard: int, start: int, count: int) -> HostArray:
            if shard:
                return cast(HostArray, self._group.call(shard, kind, start, count))
            return self._read_own(kind, start, count)

        return _Assembled(self._weights, read)

    def relayed(self, source: Callable[[], Weights]) -> Weights:
        """Broadcast weights that only rank 0 can read. All ranks must read the same rows alike."""
        return _Relayed(source, self._group) if self._group.size > 1 else source()


class _Assembled(Weights):
    def __init__(self, weights: TrainableWeights, read: Callable[[int, int, int], HostArray]):
        self._weights, self._read = weights, read
        self.infos = {k: TensorInfo(x.shape, dtypes.float32) for k, x in weights.slots.items()}

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        row, size = self.infos[name].shape[1:], self._weights.shard_size
        first, end = (self._weights.start_of(name) + x * math.prod(row) for x in (start, stop))
        parts = []
        while first < end:
            shard, offset = divmod(first, size)
            parts.append(self._read(shard, offset, min(end - first, size - offset)))
            first += len(parts[-1])
        return np.concatenate(parts).reshape(stop - start, *row)


class _Relayed(Weights):
    def __init__(self, source: Callable[[], Weights], group: ProcessGroup):
        self._group, self._source = group, source() if group.is_main else None
        self.infos = group.broadcast_object(lambda: cast(Weights, self._source).infos)

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        (_, *row), dtype = self.infos[name]
        values = np.empty((stop - start, *row), dtype)
        if self._source:
            values[...] = self._source.rows(name, start, stop)
        self._group.broadcast(values)
        return values
