"""The modes that decide what calling an op does: run it now or only record it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.graph.tensor import Tensor


class Phase(Enum):
    OUTSIDE = auto()  # of any block, and of the backward pass
    BLOCK = auto()
    BACKWARD = auto()
    RECOMPUTED = auto()


@dataclass(frozen=True, eq=False)
class Scope:
    """The stretch of a step that a node belongs to."""

    phase: Phase


OUTSIDE, BACKWARD = Scope(Phase.OUTSIDE), Scope(Phase.BACKWARD)

scope: ContextVar[Scope] = ContextVar("scope", default=OUTSIDE)
# While tracing, the value that each assigned tensor is to hold afterwards. None when eager.
assignments: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("assignments", default=None)
differentiating: ContextVar[bool] = ContextVar("differentiating", default=True)

_executor: Callable[[Sequence[Tensor]], None]


def install_executor(executor: Callable[[Sequence[Tensor]], None]) -> None:
    """Set the function that gives recorded tensors their data."""
    global _executor
    _executor = executor


def realize(tensors: Sequence[Tensor]) -> None:
    _executor(tensors)


def is_tracing() -> bool:
    return assignments.get() is not None


@contextmanager
def tracing() -> Iterator[dict[Tensor, Tensor]]:
    """Record ops without running them. Yields the assignments made meanwhile."""
    recorded: dict[Tensor, Tensor] = {}
    token = assignments.set(recorded)
    try:
        yield recorded
    finally:
        assignments.reset(token)


@contextmanager
def within(stretch: Scope) -> Iterator[None]:
    token = scope.set(stretch)
    try:
        yield
    finally:
        scope.reset(token)


def block() -> AbstractContextManager[None]:
    """What is computed inside is a block, the unit of checkpoint policies. The outermost counts."""
    return within(Scope(Phase.BLOCK) if scope.get() is OUTSIDE else scope.get())


@contextmanager
def no_grad() -> Iterator[None]:
    """Nothing computed inside requires a gradient."""
    token = differentiating.set(False)
    try:
        yield
    finally:
        differentiating.reset(token)
