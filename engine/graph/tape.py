"""The context that decides whether calling an op runs it (eager mode) or only records it."""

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
    """The part of a step in which a node runs."""

    OUTSIDE = auto()  # of any block, and of the backward pass
    BLOCK = auto()
    BACKWARD = auto()
    RECOMPUTED = auto()


@dataclass(frozen=True, eq=False)
class Scope:
    """A run of nodes in one phase. Scopes compare by identity, so each block has its own."""

    phase: Phase


class Trace:
    """The nodes and side effects recorded while tracing a function, for each call to replay."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.assignments: dict[Tensor, Tensor] = {}  # what each tensor is to hold afterwards
        self.grads_read: dict[Tensor, Tensor | None] = {}  # a placeholder for each earlier `.grad`
        self.grads_set: dict[Tensor, Tensor | None] = {}
        self.old_requires_grad: dict[Tensor, bool] = {}  # for each tensor on which it was set
        self.created: set[Tensor] = set()  # by `engine.tensor`, which a replay does not repeat
        self.derived_inputs: list[Tensor] = []  # see `engine.graph.graph.DerivedInput`
        # For the rest, see `engine.ops.host`.
        self.guards: list[tuple[Callable[[], object], object]] = []
        self.attr_writes: dict[tuple[int, str], tuple[object, Any]] = {}  # by their owners' ids
        self.host_inputs: dict[Tensor, Callable[[], float]] = {}
        self.callbacks: list[tuple[Tensor, Callable[[Any], None]]] = []
        self.checks: list[Tensor] = []


OUTSIDE, BACKWARD = Scope(Phase.OUTSIDE), Scope(Phase.BACKWARD)

scope: ContextVar[Scope] = ContextVar("scope", default=OUTSIDE)
trace: ContextVar[Trace | None] = ContextVar("trace", default=None)  # None when eager
grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)
lazy: ContextVar[bool] = ContextVar("lazy", default=False)  # see `engine.ops.public`

# Computes the data of recorded tensors. `engine` sets it to the runtime's, which is a layer above.
realize: Callable[[Sequence[Tensor]], None]


def is_tracing() -> bool:
    return trace.get() is not None


@contextmanager
def set_mode(mode: ContextVar[Any], value: T) -> Iterator[T]:
    token = mode.set(value)
    try:
        yield value
    finally:
        mode.reset(token)


def tracing() -> AbstractContextManager[Trace]:
    """Return a context in which ops are recorded without being run."""
    return set_mode(trace, Trace())


def in_scope(new_scope: Scope) -> AbstractContextManager[Scope]:
    return set_mode(scope, new_scope)


def block() -> AbstractContextManager[Scope]:
    """Mark the enclosed ops as a block, the unit of checkpoint policies. Nested blocks merge."""
    return in_scope(Scope(Phase.BLOCK) if scope.get() is OUTSIDE else scope.get())


def without_blocks() -> AbstractContextManager[Scope]:
    """Keep the enclosed ops, which have no backward pass, out of checkpoint policies."""
    return in_scope(Scope(Phase.OUTSIDE))


@contextmanager
def no_grad() -> Iterator[None]:
    """Disable gradient tracking, as a context manager or as a decorator."""
    with set_mode(grad_enabled, False):
        yield
