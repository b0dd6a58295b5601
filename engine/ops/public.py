"""To its user, an op is one thing, however many others it is made from."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from engine.errors import suggestion
from engine.graph import tape
from engine.graph.shapes import ShapeError
from engine.graph.tensor import Tensor

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def named(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Errors are told of this op."""
    name = function.__name__.rstrip("_")

    @wraps(function)
    def op(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        given = (*args, *kwargs.values())
        for x in given:
            if isinstance(x, np.ndarray):
                raise TypeError(f"{name}() takes tensors, not arrays; make one with engine.tensor")
        try:
            return function(*args, **kwargs)
        except ShapeError as error:
            raise error.of(name, (x.spec for x in _tensors(given))) from None

    return op


def public(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Also, an eager call is one program. A gradient computes the values inside it again."""

    @wraps(function)
    def op(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if tape.is_tracing() or tape.deferring.get():
            return function(*args, **kwargs)
        with tape.setting(tape.deferring, True):
            result = function(*args, **kwargs)
        if given := [x for x in _tensors([*args, *kwargs.values()]) if x.data is not None]:
            tape.realize([*_tensors([result]), *given])
        return result

    return named(op)


def _tensors(values: Any) -> Iterator[Tensor]:
    for x in values:
        if isinstance(x, Tensor):
            yield x
        elif isinstance(x, tuple | list):
            yield from _tensors(x)


def one_of(name: str, value: object, *known: str) -> None:
    if value not in known:
        raise ValueError(f"unknown {name} {value!r}; {suggestion(str(value), known)}")
