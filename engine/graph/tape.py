"""The modes that decide what calling an op does: run it now or only record it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from engine.graph.tensor import Node, Tensor

T = TypeVar("T")


class Phase(Enum):
    OUTSIDE = auto()  # of any block, and of the backward pass
    BLOCK = auto()
    BACKWARD = auto()
    RECOMPUTED = auto()


@dataclass(frozen=True, eq=False)
class Scope:
    """The stretch of a step that a node belongs to."""

    phase: Phase


class Trace:
    """What a function did while it was traced. A replay must have the same effects."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.assignments: dict[Tensor, Tensor] = {}  # what each tensor is to hold afterwards
        self.grads_read: dict[Tensor, Tensor | None] = {}  # a stand-in for each earlier `.grad`
        self.grads_set: dict[Tensor, Tensor | None] = {}
        self.required_before: dict[Tensor, bool] = {}  # where `requires_grad` was set
        self.made: set[Tensor] = set()  # by `engine.tensor`, which a replay does not repeat
        # For the rest, see `engine.ops.host`.
        self.assumptions: list[tuple[Callable[[], object], object]] = []
        self.settings: dict[tuple[int, str], tuple[object, Any]] = {}  # by their owners' ids
        self.fetches: dict[Tensor, Callable[[], float]] = {}
        self.deliveries: list[tuple[Tensor, Callable[[Any], None]]] = []
        self.checks: list[Tensor] = []


OUTSIDE, BACKWARD = Scope(Phase.OUTSIDE), Scope(Phase.BACKWARD)

scope: ContextVar[Scope] = ContextVar("scope", default=OUTSIDE)
trace: ContextVar[Trace | None] = ContextVar("trace", default=None)  # None when eager
differentiating: ContextVar[bool] = ContextVar("differentiating", default=True)
deferring: ContextVar[bool] = ContextVar("deferring", default=False)  # see `engine.ops.public`

_executor: Callable[[Sequence[Tensor]], None]


def install_executor(executor: Callable[[Sequence[Tensor]], None]) -> None:
    """Set the function that gives recorded tensors their data."""
    global _executor
    _executor = executor


def realize(tensors: Sequence[Tensor]) -> None:
    _executor(tensors)


def is_tracing() -> bool:
    return trace.get() is not None


@contextmanager
def setting(mode: ContextVar[Any], value: T) -> Iterator[T]:
    token = mode.set(value)
    try:
        yield value
    finally:
        mode.reset(token)


def tracing() -> AbstractContextManager[Trace]:
    """Record ops without running them."""
    return setting(trace, Trace())


def within(stretch: Scope) -> AbstractContextManager[Scope]:
    return setting(scope, stretch)


def block() -> AbstractContextManager[Scope]:
    """What is computed inside is a block, the unit of checkpoint policies. The outermost counts."""
    return within(Scope(Phase.BLOCK) if scope.get() is OUTSIDE else scope.get())


@contextmanager
def no_grad() -> Iterator[None]:
    """Nothing computed inside requires a gradient. It can also decorate a function."""
    with setting(differentiating, False):
        yield
