"""The exchange of values between tensors and Python.

A compiled function's Python runs only while it is traced, but these take effect at every call.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import numpy as np

from engine.graph import dtypes, tape
from engine.graph.array import Array
from engine.graph.dtypes import DType
from engine.graph.shapes import caller_location
from engine.graph.tensor import Tensor

T = TypeVar("T")


def guard(getter: Callable[[], T]) -> T:
    """Return `getter()`, to branch on. A compiled function is retraced when the value changes."""
    value = getter()
    if trace := tape.trace.get():
        trace.guards.append((getter, value))
    return value


class GuardedAttr(Generic[T]):
    """An attribute that a compiled function may branch on. Every call replays writes to it."""

    def __init__(self, default: T):
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, owner: object, kind: type | None = None) -> T:
        if (trace := tape.trace.get()) and (id(owner), self.name) in trace.attr_writes:
            return cast(T, trace.attr_writes[id(owner), self.name][1])
        return guard(lambda: self._stored(owner))

    def __set__(self, owner: object, value: T) -> None:
        if trace := tape.trace.get():
            trace.attr_writes[id(owner), self.name] = owner, value
        else:
            vars(owner)[self.name] = value

    def reader(self, owner: object) -> Callable[[], T]:
        """Return a getter for `host_scalar`, with which a new value needs no new trace."""
        if (trace := tape.trace.get()) and (id(owner), self.name) in trace.attr_writes:
            value = self.__get__(owner)
            return lambda: value
        return lambda: self._stored(owner)

    def _stored(self, owner: object) -> T:
        return cast(T, getattr(owner, "__dict__", {}).get(self.name, self.default))


def host_scalar(getter: Callable[[], float], dtype: DType, like: Tensor) -> Tensor:
    """Return `getter()` as a scalar on the device of `like`. It is read again at every call."""
    if trace := tape.trace.get():
        trace.host_inputs[scalar := Tensor((), dtype)] = getter
        return scalar
    tape.realize([like])
    assert like.data is not None
    return Tensor.of(Array.holding(like.data.device, np.array(getter(), dtype)))


def host_callback(scalar: Tensor, callback: Callable[[Any], None]) -> None:
    """Call `callback` with the scalar's value, once that is known."""
    if trace := tape.trace.get():
        trace.callbacks.append((scalar, callback))
    else:
        callback(scalar.item())


def runtime_check(condition: Tensor, error: type[Exception], message: str) -> None:
    """Raise unless `condition` holds everywhere. A compiled call that fails changes no tensor."""
    all_hold, line = all_true(condition), caller_location()

    def check(passed: bool) -> None:
        if not passed:
            raise error(f"{message}, at {line}")

    if trace := tape.trace.get():
        trace.checks.append(all_hold)
    host_callback(all_hold, check)


def all_true(condition: Tensor) -> Tensor:
    return (~condition).to(dtypes.float32).sum() <= 0
