"""Tensors within tuples, lists, dictionaries and dataclasses."""

from collections.abc import Callable, Hashable, Iterable
from copy import copy
from dataclasses import is_dataclass
from typing import Any

from engine.graph.tensor import Tensor


def _mapped(function: Callable[[Tensor], Any], nest: Any) -> Any:
    match nest:
        case Tensor():
            return function(nest)
        case dict():
            (mapped := copy(nest)).update((key, _mapped(function, x)) for key, x in nest.items())
            return mapped
        case tuple() | list():
            return getattr(nest, "_make", type(nest))([_mapped(function, x) for x in nest])
        case _ if _is_record(nest):
            vars(mapped := copy(nest)).update(_mapped(function, vars(nest)))
            return mapped
    return nest


def _is_record(nest: Any) -> bool:
    """A module may be a dataclass too, and is passed as it is."""
    return is_dataclass(nest) and hasattr(nest, "__dict__") and not callable(nest)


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
        case float():
            return float, repr(nest)  # -0.0 is not 0.0, and NaN is NaN
        case _ if _is_record(nest):
            return outline([type(nest), vars(nest)], tensors)
        case Hashable():
            return type(nest), nest
    raise TypeError(f"a compiled function takes tensors and constants, not {type(nest).__name__}")
