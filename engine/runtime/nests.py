"""Tensors within tuples, lists and dictionaries."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from engine.graph.tensor import Tensor


def _mapped(function: Callable[[Tensor], Any], nest: Any) -> Any:
    match nest:
        case Tensor():
            return function(nest)
        case dict():
            return {key: _mapped(function, value) for key, value in nest.items()}
        case tuple() | list():
            return getattr(nest, "_make", type(nest))([_mapped(function, x) for x in nest])
    return nest


def tensors_in(nest: Any) -> list[Tensor]:
    """Each once, in order."""
    found: dict[Tensor, None] = {}
    _mapped(found.setdefault, nest)
    return list(found)


def with_tensors(nest: Any, tensors: Iterable[Tensor]) -> Any:
    """With these in the place of `tensors_in(nest)`."""
    return _mapped(dict(zip(tensors_in(nest), tensors, strict=True)).__getitem__, nest)


def outline(nest: Any, tensors: list[Tensor]) -> Hashable:
    """Equal for nests that differ only in their tensors."""
    match nest:
        case Tensor():
            return Tensor, next(number for number, x in enumerate(tensors) if x is nest)
        case dict():
            return dict, outline(list(nest.items()), tensors)
        case tuple() | list():
            return type(nest), *(outline(x, tensors) for x in nest)
        case Hashable():
            return type(nest), nest
    raise TypeError(f"a compiled function takes tensors and constants, not {type(nest).__name__}")
