"""The user's own code: how a config names it, and the form in which it travels to workers."""

import functools
import os
import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

import cloudpickle
from pydantic import BaseModel, BeforeValidator, JsonValue, PlainSerializer, PlainValidator, SerializationInfo

from schemas.config.fields import Natural, Section

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"


class LiveTarget(str):
    """A class or factory that was given in Python. A run records its name alone."""

    value: Callable[..., Any]

    @classmethod
    def of(cls, value: Callable[..., Any]) -> Self:
        named = value
        while isinstance(named, functools.partial):
            named = named.func
        named = named if hasattr(named, "__qualname__") else type(named)
        target = cls(f"{named.__module__}:{named.__qualname__}")
        target.value = value
        return target


def _as_target(value: Any) -> str:
    if callable(value):
        return LiveTarget.of(value)
    module, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if not name or not (module.endswith(".py") or re.fullmatch(_DOTTED, module) or isinstance(value, LiveTarget)):
        raise ValueError(f"{value!r} does not name a class. Write it as file.py:Class or package.module:Class.")
    return value if isinstance(value, LiveTarget) else str(value)


def _dump_target(value: str, info: SerializationInfo) -> Any:
    return str(value) if info.mode_is_json() else value


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if value is None or isinstance(value, str | int | float | os.PathLike):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    raise ValueError(
        f"holds a {type(value).__name__}, which a run cannot record. Give numbers, text, lists and sections with "
        "text for keys; in Python, bind anything else in a factory."
    )


Target = Annotated[str, PlainValidator(_as_target), PlainSerializer(_dump_target, return_type=Any)]
Options = Annotated[dict[str, JsonValue], BeforeValidator(_as_json)]


class Plugin(Section):
    target: Target
    """A class or a factory."""
    options: Options = {}
    """Its keyword arguments."""


def as_plugin(value: Any) -> Any:
    """Lets a target alone stand for its whole section."""
    return {"target": value} if isinstance(value, str) or callable(value) else value


target_shorthand = BeforeValidator(as_plugin)


class DatasetConfig(Plugin):
    validation: dict[str, Options] = {}
    """Sets by name, each with the options in which it differs."""
    workers: Natural = 0
    """Processes that load ahead, for each worker."""


class SourceFile(BaseModel):
    path: str
    text: str


class Code(BaseModel):
    """All that a config's targets need, as it was when the command began. It is never written into a run."""

    targets: dict[str, tuple[str, str]] = {}
    """By config key: a module, and a name in it."""
    modules: dict[str, SourceFile] = {}
    folders: list[str] = []
    """Where the modules came from, for imports that a reading of them does not show."""
    live: dict[str, Any] = {}
    """By config key: objects that were given in Python, or their pickles."""
    stages: dict[str, Any] = {}
    """By name, the stages that this process has constructed. They are never sent to another process."""

    def __getstate__(self) -> dict[str, Any]:
        # Only a worker unpickles them, once it has the modules that they refer to.
        live = {key: item if isinstance(item, bytes) else cloudpickle.dumps(item) for key, item in self.live.items()}
        state = super().__getstate__()
        return state | {"__dict__": state["__dict__"] | {"live": live, "stages": {}}}

    def packed(self) -> str:
        return b64encode(zlib.compress(self.model_dump_json(exclude={"live", "stages"}).encode())).decode()

    @classmethod
    def unpacked(cls, text: str) -> Self:
        return cls.model_validate_json(zlib.decompress(b64decode(text)))
