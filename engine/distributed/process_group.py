"""The group of processes that train one model, and the collectives on Python objects."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from operator import itemgetter
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.host.interrupts import MidUpdateInterrupt, uninterrupted

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

HOST_COLLECTIVES_BYTES = 64 << 20  # the copies that pass through the host, and MPI's libraries


class Collectives(Protocol):
    """In-place collectives on dense device arrays. A sharded array has a row for each rank."""

    def all_reduce(self, values: Array) -> None: ...

    def reduce_scatter(self, rows: Array) -> None:
        """Sum this rank's row over all ranks. The other rows may become anything."""

    def all_gather(self, rows: Array) -> None: ...


class ProcessGroup:
    """The processes of a run. This class is a group of one, and `MpiGroup` a larger one.

    All ranks call the same collectives in the same order. If a rank has exited, a collective
    raises instead of waiting for it. Only rank 0, the main process, writes and prints.
    """

    rank, size = 0, 1
    machine, local_rank = "", 0
    host_collectives: Collectives  # of a larger group; they belong within `transfer`

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_object(self, value: T, reduce: Callable[[list[T]], R]) -> R:
        """Return on every rank what rank 0 computes from the values of all."""
        return reduce([value])

    def all_gather_object(self, value: T) -> list[T]:
        return self.all_reduce_object(value, list)

    def broadcast_object(self, compute: Callable[[], T]) -> T:
        """Return on every rank the result of a function that only rank 0 calls."""
        return cast(T, self.all_reduce_object(compute() if self.is_main else None, itemgetter(0)))

    def barrier(self) -> None:
        self.all_reduce_object(None, len)

    def broadcast(self, values: HostArray) -> None:
        """Overwrite an array with rank 0's."""

    def serve(self, function: Callable[..., Any]) -> None:
        """Set the function that `call` runs on this rank, whenever the rank waits for rank 0."""

    def call(self, rank: int, *arguments: Any) -> Any:
        """From rank 0, run the function that another rank serves, and return its result."""
        raise ValueError(f"there is no rank {rank}")

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Run a block that changes the training state on all ranks, or on none if interrupted."""
        with uninterrupted():
            self.barrier()
            try:
                yield
            except KeyboardInterrupt as interrupt:
                raise MidUpdateInterrupt(*interrupt.args) from None

    def transfer(self, nbytes: int) -> AbstractContextManager[None]:
        """Run an `atomic` block of blocking collectives, and abort the job if it stalls."""
        return self.atomic()

    @contextmanager
    def local_main_first(self) -> Iterator[None]:
        """Run a block on each machine's first rank before its others, as when it fills a cache."""
        if self.local_rank:
            self.barrier()
        yield
        if not self.local_rank:
            self.barrier()

    def local_slice(self, count: int) -> slice:
        """Return this rank's contiguous part of `count` items."""
        return slice(*(count * rank // self.size for rank in (self.rank, self.rank + 1)))


SINGLE = _default = ProcessGroup()


def default_group() -> ProcessGroup:
    """Return the group that this process has joined, which by default has no other member."""
    return _default


def set_default_group(group: ProcessGroup) -> None:
    global _default
    _default = group


def rank_zero_only(function: Callable[P, T]) -> Callable[P, T | None]:
    """Make a function do nothing on the default group's other ranks."""

    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if _default.is_main else None

    return guarded
