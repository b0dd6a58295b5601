"""Pytrees: tensors nested in tuples, lists, dictionaries and dataclasses."""

from collections.abc import Callable, Hashable, Iterable
from copy import copy
from dataclasses import is_dataclass
from typing import Any

from engine.graph.tensor import Tensor


def _tree_map(function: Callable[[Tensor], Any], tree: Any) -> Any:
    match tree:
        case Tensor():
            return function(tree)
        case dict():
            (mapped := copy(tree)).update((key, _tree_map(function, x)) for key, x in tree.items())
            return mapped
        case tuple() | list():
            return getattr(tree, "_make", type(tree))([_tree_map(function, x) for x in tree])
        case _ if _is_record(tree):
            vars(mapped := copy(tree)).update(_tree_map(function, vars(tree)))
            return mapped
    return tree


def _is_record(tree: Any) -> bool:
    """Return whether to look inside a dataclass. A module may be one too, but is left whole."""
    return is_dataclass(tree) and hasattr(tree, "__dict__") and not callable(tree)


def tree_tensors(tree: Any) -> list[Tensor]:
    """Return a pytree's distinct tensors, in order."""
    found: dict[Tensor, None] = {}
    _tree_map(found.setdefault, tree)
    return list(found)


def tree_replace(tree: Any, tensors: Iterable[Tensor]) -> Any:
    """Return a copy of a pytree with `tensors` in the place of `tree_tensors(tree)`."""
    return _tree_map(dict(zip(tree_tensors(tree), tensors, strict=True)).__getitem__, tree)


def tree_structure(tree: Any, tensors: list[Tensor]) -> Hashable:
    """Return a key that is equal for pytrees that differ only in their tensors."""
    match tree:
        case Tensor():
            return Tensor, next(number for number, x in enumerate(tensors) if x is tree)
        case dict():
            return dict, tree_structure(list(tree.items()), tensors)
        case tuple() | list():
            return type(tree), *(tree_structure(x, tensors) for x in tree)
        case float():
            return float, repr(tree)  # -0.0 is not 0.0, and NaN is NaN
        case _ if _is_record(tree):
            return tree_structure([type(tree), vars(tree)], tensors)
        case Hashable():
            return type(tree), tree
    raise TypeError(f"a compiled function takes tensors and constants, not {type(tree).__name__}")
