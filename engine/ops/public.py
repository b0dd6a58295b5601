"""Decorators that make a function built from several ops appear to its caller as one op."""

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


def named_op(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate an op to refuse NumPy arrays, and to report shape errors under its own name."""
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
    """Decorate a public op: like `named_op`, but an eager call also runs as one program.

    The op's intermediate values are not kept, so its gradient computes them again.
    """

    @wraps(function)
    def op(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if tape.is_tracing() or tape.lazy.get():
            return function(*args, **kwargs)
        with tape.set_mode(tape.lazy, True):
            result = function(*args, **kwargs)
        if given := [x for x in _tensors([*args, *kwargs.values()]) if x.data is not None]:
            tape.realize([*_tensors([result]), *given])
        return result

    return named_op(op)


def _tensors(values: Any) -> Iterator[Tensor]:
    for x in values:
        if isinstance(x, Tensor):
            yield x
        elif isinstance(x, tuple | list):
            yield from _tensors(x)


def check_choice(name: str, value: object, *known: str) -> None:
    if value not in known:
        raise ValueError(f"unknown {name} {value!r}; {suggestion(str(value), known)}")
