"""The base class of a recipe's sections, their value types, and the spellings that those accept."""

import re
from collections.abc import Callable, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator, field_validator
from pydantic_core import ValidationError
from pydantic_core.core_schema import ValidationInfo


def expecting(description: str) -> WrapValidator:
    """Give a key that takes several forms one error message, instead of one for each form."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {description}") from None

    return WrapValidator(validate)


def one_of(choices: Sequence[str], problem: str) -> BeforeValidator:
    """Refuse any other value with this message, in place of pydantic's."""

    def validate(value: Any) -> Any:
        if value not in choices:
            raise ValueError(problem)
        return value

    return BeforeValidator(validate)


def checked_by(parse: Callable[[Any], object]) -> Callable[[Any], Any]:
    """Return a validator that keeps a value as it was written, if `parse` raises no error."""

    def validate(value: Any) -> Any:
        parse(value)
        return value

    return validate


def short_for(key: str) -> BeforeValidator:
    """Let a single value stand for a section that has only this key."""
    return BeforeValidator(lambda x: x if isinstance(x, dict | Section) else {key: x})


# For a name out of a set that is checked by a function, and so is no Literal.
ANY_CASE = BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)

FUNCTION = r".\.py:\w+$"  # file.py:function
WHOLE = r"^[-+]?[0-9]{1,18}(\.0*)?$"
NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _respelled(cls, value: Any, info: ValidationInfo) -> Any:
        return respelled(value, cls.model_fields[str(info.field_name)].annotation)


def respelled(value: Any, annotation: Any) -> Any:
    """Return a value as a key of this type has it, or unchanged if the type has no such value.

    It accepts other spellings that can mean only one thing, such as 3.0 or "3" for 3.
    """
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
