"""The checks of a call's arguments, whose errors name them as ‹argument›."""

import math
from collections.abc import Collection, Iterable
from typing import Any

from engine.errors import InputError, suggestion


def as_list(name: str, value: str | Iterable[str] | None) -> list[str]:
    """Return the texts of an argument that may be given once or several times."""
    is_single = isinstance(value, str) or not isinstance(value, Iterable | None)
    items: list[Any] = [value] if is_single else list(value or ())
    if others := [item for item in items if not isinstance(item, str)]:
        raise InputError(f"‹{name}› must be text, as on the command line, not {others[0]!r}")
    return items


def refuse_unknown(options: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"there is no option '{unknown[0]}'; {suggestion(unknown[0], known)}")


def refuse_given(reason: str, **arguments: object) -> None:
    """Refuse any of these arguments that was given, since it has no effect for that reason."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise InputError(f"‹{name}› has no effect {reason}")


def require_choice(name: str, value: str, choices: Iterable[str]) -> str:
    """Return an argument in lower case, if it is one of the choices."""
    if (choice := str(value).lower()) not in list(choices):
        raise InputError(f"‹{name}› cannot be '{value}'; {suggestion(choice, map(str, choices))}")
    return choice


def require_integers(least: int, **arguments: int | None) -> None:
    """Refuse any of these arguments that is given, and is no whole number of at least `least`."""
    for name, value in arguments.items():
        if value is not None and not (hasattr(value, "__index__") and value >= least):
            raise InputError(f"‹{name}› must be a whole number of at least {least}, not {value!r}")


def require_number(
    name: str, value: float | None, most: float = math.inf, least: float = 0
) -> None:
    """Refuse an argument that is given, and is no number from `least` to `most`."""
    if value is not None and not (hasattr(value, "__float__") and least <= value <= most):
        bounds = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise InputError(f"‹{name}› must be a number {bounds}, not {value!r}")
