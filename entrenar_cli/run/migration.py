"""Bringing the state of a run that an earlier release stored up to the current format."""

from typing import Any


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a state.json in the current format."""
    if state.get("format_version") == 1:
        _from_format_1(state)
    return state


def _from_format_1(state: dict[str, Any]) -> None:
    """Pin each choice whose default has changed since to what the run was started with.

    A pin holds when the recipe leaves that choice to us (see `resuming.pinnable`), and a resumed
    run keeps its pins.
    """
    recipe, pins = state["identity"]["recipe"], state["identity"]["pins"]
    if isinstance(recipe["data"].get("val"), float):
        pins["split prompt"] = "row"
    pins["special tokens error"] = "token"
    pins["chat setup auto"] = recipe["model"]["chat_setup"] = "none"
