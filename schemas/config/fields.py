"""Defines the base class of config sections, and the field types that they share."""

import os
import re
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter

from schemas.urls import secrets_in_urls


class Section(BaseModel):
    """The base class of every config section. It refuses unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    derived: ClassVar[tuple[str, ...]] = ()
    """The names of the lists whose defaults follow from other keys."""

    def with_defaults(self, **values: Any) -> Self:
        """Returns a copy with these values, which still count as left out."""
        copy = self.model_copy(update=values)
        copy.model_fields_set.intersection_update(self.model_fields_set)
        return copy

    def unless_given(self, **defaults: Any) -> Self:
        """Returns a copy with these defaults for the keys that were left out."""
        return self.with_defaults(**{key: value for key, value in defaults.items() if key not in self.model_fields_set})


def given_keys(section: Section, mode: Literal["python", "json"] = "python") -> dict[str, Any]:
    """Dumps a section without its defaults, so that a stored run can still put its own in their place."""
    dump = section.model_dump(mode=mode)
    for key in list(dump):
        value = getattr(section, key)
        is_given = key in section.model_fields_set
        if isinstance(value, Section):
            dump[key] = given_keys(value, mode)
            if key == "model" and is_given:
                dump[key]["kind"] = value.kind  # type: ignore[attr-defined]
            is_given = is_given or bool(dump[key])
        elif isinstance(value, list) and value and isinstance(value[0], Section):
            dump[key] = [given_keys(item, mode) for item in value]
            is_given = True
        elif isinstance(value, list | dict) and key not in section.derived:
            is_given = is_given or value != type(section).model_fields[key].default  # it may be changed in place
        if not is_given:
            del dump[key]
    return dump


def nested_types(*annotations: Any) -> list[Any]:
    """Returns the annotations and all types within them, such as the members of a union and the items of a list."""
    return [part for annotation in annotations for part in (annotation, *nested_types(*get_args(annotation)))]


def sections_in(*annotations: Any) -> list[type[BaseModel]]:
    return [part for part in nested_types(*annotations) if isinstance(part, type) and issubclass(part, BaseModel)]


class KeyProblem(ValueError):
    """A section's validator raises this to blame one key, which is given relative to that section."""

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

# This lets a single string stand for a list of one.
one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


def _holds_no_secret(path: str) -> str:
    if secrets_in_urls(path):
        raise ValueError(
            "holds a password or token, or may: it has a part before an @, or a query. That would be recorded in the "
            "run, so give it in `storage_options`, as `headers` or `params` for a web server."
        )
    return path


NAME_REMEDY = "Rename its folder or, if the locale is not one of UTF-8, set PYTHONUTF8=1."


def _as_utf8(path: Any) -> Any:
    """Refuses a path with surrogates, which stand in for undecodable bytes, since no record can hold them."""
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    try:
        if isinstance(path, str):
            path.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{path!a} is not UTF-8. {NAME_REMEDY}") from None
    return path


# This is a path or URL that is written into the run.
RecordedPath = Annotated[str, Field(min_length=1), BeforeValidator(_as_utf8), AfterValidator(_holds_no_secret)]


def _parse_size(value: Any) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(_refuse_booleans(value)))
    except (ValueError, OverflowError):
        raise ValueError(f"{value!r} is not a size. Write it as 500MB, 20GB or 1.5TB.") from None


Size = Annotated[int, Field(ge=1), BeforeValidator(_parse_size)]

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_duration(value: Any) -> Any:
    """Returns seconds, given a number of seconds, or text such as `1h30m` or `01:30:00`."""
    if not isinstance(value, str):
        return _refuse_booleans(value)
    text = value.replace(" ", "").lower()
    number = r"\d+(?:\.\d+)?"
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    if re.fullmatch(number, text):
        return float(text)
    if not re.fullmatch(f"({number}[dhms])+", text):
        raise ValueError(f"{value!r} is not a length of time. Write it as 90s, 15m, 1h30m, 2d or 01:30:00.")
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(f"({number})([dhms])", text))


Seconds = Annotated[float, Field(gt=0), BeforeValidator(parse_duration)]
