"""What passes between tensors and Python.

A compiled function's Python runs only while it is traced. These ask and tell at every call.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import numpy as np

from engine.graph import dtypes, tape
from engine.graph.array import Array
from engine.graph.dtypes import DType
from engine.graph.shapes import callers_line
from engine.graph.tensor import Tensor

T = TypeVar("T")


def assumed(ask: Callable[[], T]) -> T:
    """`ask()`, to branch on. A compiled function is traced again for each new answer."""
    answer = ask()
    if trace := tape.trace.get():
        trace.assumptions.append((ask, answer))
    return answer


class Setting(Generic[T]):
    """An attribute that a compiled function may branch on, and that it sets at every call."""

    def __init__(self, default: T):
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, owner: object, kind: type | None = None) -> T:
        if (trace := tape.trace.get()) and (id(owner), self.name) in trace.settings:
            return cast(T, trace.settings[id(owner), self.name][1])
        return assumed(lambda: self._stored(owner))

    def __set__(self, owner: object, value: T) -> None:
        if trace := tape.trace.get():
            trace.settings[id(owner), self.name] = owner, value
        else:
            vars(owner)[self.name] = value

    def reader(self, owner: object) -> Callable[[], T]:
        """For `fetched`, so that a new value takes no new trace."""
        if (trace := tape.trace.get()) and (id(owner), self.name) in trace.settings:
            value = self.__get__(owner)
            return lambda: value
        return lambda: self._stored(owner)

    def _stored(self, owner: object) -> T:
        return cast(T, getattr(owner, "__dict__", {}).get(self.name, self.default))


def fetched(ask: Callable[[], float], dtype: DType, beside: Tensor) -> Tensor:
    """`ask()`, as a scalar on the device of `beside`."""
    if trace := tape.trace.get():
        trace.fetches[scalar := Tensor((), dtype)] = ask
        return scalar
    tape.realize([beside])
    assert beside.data is not None
    return Tensor.of(Array.holding(beside.data.device, np.array(ask(), dtype)))


def deliver(scalar: Tensor, receive: Callable[[Any], None]) -> None:
    """Call `receive` with its value, once that is known."""
    if trace := tape.trace.get():
        trace.deliveries.append((scalar, receive))
    else:
        receive(scalar.item())


def ensure(condition: Tensor, error: type[Exception], message: str) -> None:
    """Raise unless it holds everywhere. A compiled function that fails changes no tensor."""
    holds, line = everywhere(condition), callers_line()

    def judge(passed: bool) -> None:
        if not passed:
            raise error(f"{message}, at {line}")

    if trace := tape.trace.get():
        trace.checks.append(holds)
    deliver(holds, judge)


def everywhere(condition: Tensor) -> Tensor:
    return (~condition).to(dtypes.float32).sum() <= 0
