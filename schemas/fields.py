"""The base class and the number types that config sections share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class KeyProblem(ValueError):
    """Raised by a section's validator to blame one key, given relative to that section."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}.")
    return value


_number = BeforeValidator(_refuse_booleans)

Count = Annotated[int, Field(ge=1), _number]
Natural = Annotated[int, Field(ge=0), _number]
Positive = Annotated[float, Field(gt=0), _number]
NonNegative = Annotated[float, Field(ge=0), _number]
Share = Annotated[float, Field(ge=0, le=1), _number]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1), _number]
Byte = Annotated[int, Field(ge=0, le=255), _number]
