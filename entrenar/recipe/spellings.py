"""Other spellings of a key's value that can mean only one thing, such as 3.0 or "3" for 3."""

import re
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

WHOLE = r"^[-+]?[0-9]{1,18}(\.0*)?$"
NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"


def respelled(value: Any, annotation: Any) -> Any:
    """Return a value as a key of this type has it, or unchanged if the type has no such value."""
    forms = _forms(annotation)
    inner = {get_origin(x): get_args(x)[-1] for x in forms if get_origin(x) in (list, dict)}
    if isinstance(value, dict) and dict in inner:
        return {key: respelled(item, inner[dict]) for key, item in value.items()}
    if isinstance(value, list) and list in inner:
        return [respelled(item, inner[list]) for item in value]
    value = _scalar(value, forms)
    is_only_listed = all(x is type(None) or get_origin(x) in (list, Literal) for x in forms)
    if list in inner and is_only_listed and isinstance(value, str | dict):
        return value if value in _choices(forms) else [respelled(value, inner[list])]
    return value


def _scalar(value: Any, forms: list[Any]) -> Any:
    if isinstance(value, str):
        for choice in _choices(forms):
            if value.lower() == str(choice).lower():
                return choice
        if str not in forms and int in forms and re.fullmatch(WHOLE, value):
            return int(value.partition(".")[0])
        if str not in forms and float in forms and re.fullmatch(NUMBER, value):
            return float(value)
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and int in forms else value


def _choices(forms: list[Any]) -> list[Any]:
    listed = [choice for form in forms if get_origin(form) is Literal for choice in get_args(form)]
    return [*listed, True, False] if bool in forms else listed


def _forms(annotation: Any) -> list[Any]:
    """Return the alternatives of a type, without their constraints."""
    if get_origin(annotation) is Annotated:
        return _forms(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [form for member in get_args(annotation) for form in _forms(member)]
    return [annotation]
