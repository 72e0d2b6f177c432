"""Defines how a config names the user's code, and the form in which that code is sent to workers."""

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
    """A class or factory that was given as a Python object. A run records only its name."""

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
    """A config section that names a class or factory of the user's, and the keyword arguments to call it with."""

    target: Target
    options: Options = {}


def as_plugin(value: Any) -> Any:
    """Expands a bare target into a section with a `target` key."""
    return {"target": value} if isinstance(value, str) or callable(value) else value


target_shorthand = BeforeValidator(as_plugin)


class DatasetConfig(Plugin):
    """A map-style dataset of the user's."""

    validation: dict[str, Options] = {}
    """Maps each validation set's name to the options in which it differs from the training set."""
    workers: Natural = 0
    """The number of loader processes for each training worker."""


class SourceFile(BaseModel):
    path: str
    text: str


class Code(BaseModel):
    """The code that a config's targets need, as it was when the command began."""

    targets: dict[str, tuple[str, str]] = {}
    """Maps a config key to a module and a name in that module."""
    modules: dict[str, SourceFile] = {}
    folders: list[str] = []
    """The modules came from these folders, which go on `sys.path` for imports that parsing does not find."""
    live: dict[str, Any] = {}
    """Maps a config key to an object that was given in Python, or to its pickle."""
    stages: dict[str, Any] = {}
    """The stages that this process has constructed, by name. They are never sent to another process."""

    def __getstate__(self) -> dict[str, Any]:
        # A worker unpickles the live objects later, once it has the modules that they refer to.
        live = {key: item if isinstance(item, bytes) else cloudpickle.dumps(item) for key, item in self.live.items()}
        state = super().__getstate__()
        return state | {"__dict__": state["__dict__"] | {"live": live, "stages": {}}}

    def packed(self) -> str:
        return b64encode(zlib.compress(self.model_dump_json(exclude={"live", "stages"}).encode())).decode()

    @classmethod
    def unpacked(cls, text: str) -> Self:
        return cls.model_validate_json(zlib.decompress(b64decode(text)))
