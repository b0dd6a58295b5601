"""The base class and the value types of a recipe's sections."""

from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)
from pydantic import ValidationError as PydanticError

from entrenar.recipe.spellings import respelled


def expecting(description: str) -> WrapValidator:
    """Give a key that takes several forms one error message, instead of one for each form."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except PydanticError:
            raise ValueError(f"should be {description}") from None

    return WrapValidator(validate)


# For a name out of a set that is checked by a function, and so is no Literal.
ANY_CASE = BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)

FUNCTION = r".\.py:\w+$"  # file.py:function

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
