"""The processes of a run, as each of them sees the others."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from engine.graph.dtypes import HostArray
from engine.signals import uninterrupted

T = TypeVar("T")
R = TypeVar("R")


class Network(Protocol):
    """What moves weights. Its collectives block, so they belong within `moving`."""

    def moving(self, nbytes: int) -> AbstractContextManager[None]:
        """As `Team.together`, and the job is aborted if those bytes take far too long."""

    def answer_with(self, function: Callable[..., Any]) -> None: ...

    def ask(self, rank: int, *question: Any) -> Any:
        """For the leader. A follower answers while it waits at a roll call, or once it has left."""

    def broadcast(self, values: HostArray) -> None:
        """From the leader."""

    def all_reduce(self, values: HostArray) -> None: ...

    def reduce_scatter(self, rows: HostArray) -> HostArray:
        """Of a row for each rank, the sum of this rank's."""

    def all_gather(self, row: HostArray) -> HostArray: ...


class Failure(NamedTuple):
    """An error, as one rank tells it to another."""

    message: str
    file: str | None = None
    line: int | None = None
    status: int = 1


class Team:
    """This class is a team of one. Rank 0 leads: only it writes and prints.

    All ranks make the same roll calls in the same order. `agree` is one, and so is each method
    that is built on it. If a rank has left, a roll call raises instead of waiting for it.
    """

    rank, size = 0, 1
    machine, local_rank = "", 0
    network: Network | None = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def agree(self, value: T, decide: Callable[[list[T]], R]) -> R:
        """What the leader decides from everyone's value."""
        return decide([value])

    def gather(self, value: T) -> list[T]:
        return self.agree(value, list)

    def meet(self) -> None:
        self.agree(None, len)

    def told(self, find: Callable[[], T]) -> T:
        """What the leader finds."""
        return cast(T, self.agree(find() if self.leads else None, itemgetter(0)))

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work that all ranks do, or none, whenever a signal comes."""
        with uninterrupted():
            self.meet()
            yield

    @contextmanager
    def one_per_machine_first(self) -> Iterator[None]:
        """For work that fills a cache."""
        if self.local_rank:
            self.meet()
        yield
        if not self.local_rank:
            self.meet()

    def part_of(self, count: int) -> slice:
        """This rank's run of that many things."""
        return slice(*(count * rank // self.size for rank in (self.rank, self.rank + 1)))


ALONE = Team()
