"""The modes that decide what calling an op does: run it now or only record it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.graph.tensor import Tensor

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
def no_grad() -> Iterator[None]:
    """Nothing computed inside requires a gradient."""
    token = differentiating.set(False)
    try:
        yield
    finally:
        differentiating.reset(token)
