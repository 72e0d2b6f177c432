"""Defines how a config names the user's code, and the form in which that code is sent to workers."""

import functools
import hashlib
import operator
import os
import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Annotated, Any, Self

import cloudpickle
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    model_validator,
)

from schemas.config.evaluation import TRAINING_SET
from schemas.config.fields import KeyProblem, Natural, Section
from schemas.errors import UsageError

_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"


_CHANGED_BY_USE = ("training", "unet_being_trained_index")
_INSTANCE_MARKS = ("__getitem__", "__iter__", "state_dict", "after_step")


class LiveTarget(str):
    """A class, a factory or an instance that was given as a Python object. A run records only its name.

    An instance's name ends in brackets, as in `models:Flow(width=64)`, so that it is never taken for its class.
    """

    value: Any

    @classmethod
    def of(cls, value: Any) -> Self:
        named = value
        while isinstance(named, functools.partial):
            named = named.func
        brackets = ""
        if not isinstance(value, type) and (not callable(value) or any(hasattr(value, m) for m in _INSTANCE_MARKS)):
            named = type(value)
            brackets = f"({_settings_of(value)})"
        named = named if hasattr(named, "__qualname__") else type(named)
        target = cls(f"{named.__module__}:{named.__qualname__}{brackets}")
        target.value = value
        return target

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # the object may be a whole dataset


def _settings_of(model: Any) -> str:
    """Lists a model's numbers, and a digest of its layers and texts, which may be secret. They tell runs apart."""
    if not (hasattr(model, "build") or hasattr(model, "state_dict")):
        return ""
    public = {name: value for name, value in getattr(model, "__dict__", {}).items() if name[0] != "_"}
    public = {name: value for name, value in public.items() if name not in _CHANGED_BY_USE}
    settings = [f"{name}={value}" for name, value in public.items() if type(value) in (int, float, bool)]
    others = [
        value for value in (model, *public.values()) if isinstance(value, str | tuple) or hasattr(value, "state_dict")
    ]
    if others:
        text = re.sub(r" at 0x\w+", "", ascii(others))
        settings.append(f"#{hashlib.sha256(text.encode()).hexdigest()[:6]}")
    return ", ".join(settings)


def is_instance(target: str) -> bool:
    return target.endswith(")")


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

    @property
    def target_name(self) -> str:
        """The name of the class or function alone, which stays the same when its file moves."""
        return self.target.rpartition(":")[2].partition("(")[0]

    @model_validator(mode="after")
    def _instance_has_no_options(self) -> Self:
        if self.options and is_instance(self.target):
            raise KeyProblem("options", "are passed to a class or a factory, and `target` is an instance. Remove them.")
        return self


def as_plugin(value: Any) -> Any:
    """Expands a bare target into a section with a `target` key."""
    return {"target": value} if isinstance(value, str) or callable(value) else value


target_shorthand = BeforeValidator(as_plugin)


class DatasetConfig(Plugin):
    """A map-style dataset of the user's."""

    validation: dict[str, Options] = {}
    """Maps each validation set's name to the options in which it differs from the training set."""
    validation_objects: dict[str, Target] = Field(default={}, exclude_if=operator.not_)
    """The sets in `validation` that were given as datasets of their own, in Python."""
    workers: Natural = 0
    """The number of loader processes for each training worker."""

    @property
    def sets_of_objects(self) -> list[str]:
        """The names of the sets that were given as instances."""
        return [*([TRAINING_SET] if is_instance(self.target) else []), *self.validation_objects]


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

    def pickled(self) -> "Code":
        """Returns a copy for another process, which unpickles each object once it has the modules that it needs."""
        pickles: dict[int, bytes] = {}  # several stages may share one dataset
        for key, item in self.live.items():
            try:
                if id(item) not in pickles:
                    pickles[id(item)] = item if isinstance(item, bytes) else cloudpickle.dumps(item)
            except Exception as error:
                raise UsageError(
                    f"{key}: cannot be sent to another process ({error}). Give a class or a factory that creates it "
                    "there, or train with --backend sequential and without `dataset.workers`."
                ) from error
        return self.model_copy(
            update={"live": {key: pickles[id(item)] for key, item in self.live.items()}, "stages": {}}
        )

    def __getstate__(self) -> dict[str, Any]:
        return BaseModel.__getstate__(self.pickled())

    def packed(self) -> str:
        return b64encode(zlib.compress(self.model_dump_json(exclude={"live", "stages"}).encode())).decode()

    @classmethod
    def unpacked(cls, text: str) -> Self:
        return cls.model_validate_json(zlib.decompress(b64decode(text)))
