"""What passes between the ranks: gradients, weights, and the state that checkpoints hold."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import numpy as np

from engine.backends.protocol import Backend
from engine.errors import RunError
from engine.formats.weights import Form, Weights
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.nn.storage import TrainableWeights
from engine.ranks.collectives import Collectives, ThroughHost, first_wrong
from engine.ranks.team import Team


def bytes_sent(weights: TrainableWeights, ranks: int) -> int:
    """By each rank in a step, around a ring. It receives as many."""
    returned = weights.working if weights.is_sharded else weights.gradient
    return sum(x.spec.nbytes({}) for x in (weights.gradient, returned)) * (ranks - 1) // ranks


def _flat(tensor: Tensor, rows: int = 1) -> Array:
    array = cast(Array, tensor.data)
    return array.reshape((rows, array.size // rows))


def _checked_collectives(backend: Backend, team: Team) -> Collectives:
    """The back end's own or, if those fail the self-check, the ones that go through the host."""
    assert team.network is not None
    own = backend.collectives(team)
    if not backend.needs_self_check or not (wrong := first_wrong(own, backend, team)):
        return own
    plain = ThroughHost(team.network, team.rank)
    if first_wrong(plain, backend, team):
        raise RunError(f"the ranks failed the self-check, so nothing was trained: {wrong} is wrong")
    backend.fallbacks["nccl"] = f"{wrong} is wrong for known values"
    return plain


class Exchange:
    def __init__(
        self, team: Team, backend: Backend, weights: TrainableWeights, state: Mapping[str, Tensor]
    ):
        self._team, self._weights = team, weights
        self._collectives = _checked_collectives(backend, team) if team.network else None

        def read(kind: str, start: int, count: int) -> HostArray:
            return backend.read(_flat(state[kind]).select(0).narrow(0, start, count))

        self._read_own = read
        if team.network and not team.leads:
            team.network.answer_with(read)

    def sum_gradient(self) -> None:
        """Into each rank's shard of it."""
        if not self._collectives:
            return
        rows = _flat(self._weights.gradient, self._weights.shards)
        with self._moving(rows):
            if self._weights.is_sharded:
                self._collectives.reduce_scatter(rows)
            else:
                self._collectives.all_reduce(rows)

    def spread_weights(self) -> None:
        """Once each rank has updated its shard."""
        weights = self._weights
        if not self._collectives or not weights.is_sharded:
            return
        with self._moving(rows := _flat(weights.working, weights.shards)):
            self._collectives.all_gather(rows)
            if weights.exact is not weights.master:
                self._collectives.all_reduce(weights.own_exact_or_zeros())

    @contextmanager
    def _moving(self, rows: Array) -> Iterator[None]:
        """Reading a value waits for a GPU's queue, so that the transfer is timed, and it alone."""
        assert self._team.network is not None
        first = rows.select(0).narrow(0, 0, 1)
        rows.device.read(first)
        with self._team.network.moving(rows.size * rows.dtype.itemsize):
            yield
            rows.device.read(first)

    def whole(self, kind: str) -> Weights:
        """For the leader: one of `Step.state`, as it will be whenever it is read."""

        def read(shard: int, start: int, count: int) -> HostArray:
            if shard and self._team.network:
                return cast(HostArray, self._team.network.ask(shard, kind, start, count))
            return self._read_own(kind, start, count)

        return _Assembled(self._weights, read)

    def relayed(self, source: Callable[[], Weights]) -> Weights:
        """What only the leader can read. All ranks must read the same rows in the same order."""
        return _Relayed(source, self._team) if self._team.network else source()


class _Assembled(Weights):
    def __init__(self, weights: TrainableWeights, read: Callable[[int, int, int], HostArray]):
        self._weights, self._read = weights, read
        self.forms = {name: Form(x.shape, dtypes.float32) for name, x in weights.slots.items()}

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        row, size = self.forms[name].shape[1:], self._weights.shard_size
        first, end = (self._weights.start_of(name) + x * math.prod(row) for x in (start, stop))
        parts = []
        while first < end:
            shard, offset = divmod(first, size)
            parts.append(self._read(shard, offset, min(end - first, size - offset)))
            first += len(parts[-1])
        return np.concatenate(parts).reshape(stop - start, *row)


class _Relayed(Weights):
    def __init__(self, source: Callable[[], Weights], team: Team):
        self._team, self._source = team, source() if team.leads else None
        self.forms = team.told(lambda: cast(Weights, self._source).forms)

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        (_, *row), dtype = self.forms[name]
        values = np.empty((stop - start, *row), dtype)
        if self._source:
            values[...] = self._source.rows(name, start, stop)
        assert self._team.network is not None
        with self._team.network.moving(values.nbytes):
            self._team.network.broadcast(values)
        return values
