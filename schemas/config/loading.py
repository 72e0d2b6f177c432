"""Reads a config from a file or a mapping, with `--set` overrides and paths made absolute."""

import contextlib
import copy
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from schemas.config.code import LiveTarget, is_instance
from schemas.config.data import Source
from schemas.config.evaluation import INCEPTION
from schemas.config.fields import NAME_REMEDY, given_keys, nested_types, sections_in
from schemas.config.messages import explain
from schemas.config.objects import with_objects_as_targets
from schemas.config.run import Config
from schemas.config.stage import ALTERNATIVES
from schemas.errors import UsageError, suggest
from schemas.text_files import WrongEncoding, decode_text

CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]

_MAX_BYTES = 2**20
_MAX_DEPTH = 32
_MAX_VALUES = 100_000
_TOO_DEEP = f"it nests deeper than the limit of {_MAX_DEPTH} levels, or an alias contains itself"
# PyYAML lets the errors of a tagged value's conversion through, as for `!!bool x`.
_PARSE_ERRORS = (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError, TypeError)


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Config:
    """Returns the validated config. Paths are relative to the config file, or without one to the working directory."""
    folder = Path.cwd()
    if isinstance(source, Config):
        raw = given_keys(source)
    elif isinstance(source, Mapping):
        source = with_objects_as_targets(source)
        try:
            _check_size(source)
        except ValueError as error:
            raise UsageError(f"The config is refused: {error}.") from None
        raw = copy.deepcopy(source)
    else:
        raw = with_objects_as_targets(_read(Path(source)))
        folder = Path(source).absolute().parent
    for key, value in (overrides or {}).items():
        apply_override(raw, key, value)
    if isinstance(raw.get("store"), os.PathLike):
        raw["store"] = os.fspath(raw["store"])
    try:
        config = Config.model_validate(raw)
    except ValidationError as error:
        raise UsageError(explain(error, raw)) from None

    config.store = locate(config.store, folder)
    config.data.prepared = config.data.prepared and locate(config.data.prepared, folder)
    if config.data.cache and not config.data.cache.startswith("~"):  # each node has its own home
        config.data.cache = locate(config.data.cache, folder)
    for data in config.all_sources():
        _locate_source(data, folder)
    for stage in config.stages:
        if stage.init_from and stage.init_from.path:
            stage.init_from.path = locate(stage.init_from.path, folder)
        for plugin in stage.plugins().values():
            plugin.target = _located_target(plugin.target, folder)
        for section in filter(None, [stage.model.pretrained_model, stage.autoencoder]):
            section.pretrained = locate_model(section.pretrained, folder)
    for text in filter(None, [config.text, *(stage.text for stage in config.stages)]):
        if text.encoder and (encoder := locate_model(text.encoder, folder)) != text.encoder:
            text.encoder = encoder
    if config.evaluation and config.evaluation.network != INCEPTION:
        network = locate(config.evaluation.network, folder)
        if os.path.exists(network):  # noqa: PTH110 (pathlib raises on a long name)
            config.evaluation.network = network
    return config


def locate_model(name: str, folder: Path) -> str:
    """Returns the path of a folder. A name that is no folder is taken for a model on the Hub."""
    path = locate(name, folder)
    return path if os.path.isdir(path) else name  # noqa: PTH112 (pathlib raises on a long name)


def stores_named_in(folder: Path) -> set[str]:
    """Returns the `store` of every config in the folder, also of one that is not valid yet."""
    if not folder.is_dir():
        return set()
    stores = set()
    for path in folder.iterdir():
        with contextlib.suppress(UsageError):
            is_config = path.suffix.lower() in CONFIG_SUFFIXES and path.is_file()
            if is_config and isinstance(store := _read(path).get("store"), str):
                stores.add(locate(store, folder))
    return stores


def _located_target(target: str, folder: Path) -> str:
    """Names a module that lies beside the config by its file, since that folder is not on `sys.path`."""
    place, _, name = target.rpartition(":")
    if isinstance(target, LiveTarget) or is_instance(target):
        return target
    files = [place] if place.endswith(".py") else [place.replace(".", "/") + end for end in (".py", "/__init__.py")]
    found = (file for file in files if file == place or os.path.isfile(folder / file))  # noqa: PTH113
    return next((f"{locate(file, folder)}:{name}" for file in found), target)


def _locate_source(source: Source, folder: Path) -> None:
    if source.path:
        source.path = _locate_data(source.path, folder)
    # If `images` is not beside the config, it is looked for within the data.
    if source.images and os.path.lexists(images := _locate_data(source.images, folder)):
        source.images = images


def _locate_data(path: str, folder: Path) -> str:
    """Like `locate`, but a linked file keeps its name: in the Hub's cache, its target has no extension."""
    real = locate(path, folder)
    given = folder / os.path.expanduser(path)  # noqa: PTH111
    if os.path.islink(given) and os.path.isfile(given):  # noqa: PTH113, PTH114 (pathlib raises on a long name)
        return f"{locate(str(Path(path).parent), folder)}{os.sep}{Path(path).name}"
    return real


def locate(path: str, folder: Path) -> str:
    """Returns an absolute path, since workers run in other directories. URLs stay as they are."""
    if "\0" in path:
        raise UsageError(f"{path!r} is not a valid path. Remove its NUL character.")
    path = re.sub(r"^(file|local)://", "", path)
    if "://" in path:
        return path
    full = os.fspath(folder / os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on '~nobody')
    try:
        return os.path.realpath(full).encode().decode()  # a name with bytes that are not UTF-8 cannot be recorded
    except UnicodeEncodeError:
        raise UsageError(f"The path {full!a} is not UTF-8. {NAME_REMEDY}") from None


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise UsageError(f"--set {assignment}: expected KEY=VALUE, such as stages.base.steps=2000.")
        try:
            overrides[key.strip()] = yaml.load(text, _Loader)
        except _PARSE_ERRORS as error:
            raise UsageError(f"--set {key}: the value is not valid YAML ({_problem(error)}). Quote it.") from None
    return overrides


class _Loader(yaml.SafeLoader):
    """Loads YAML safely, refuses repeated keys, and reads numbers as YAML 1.2 does."""

    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_int_or_time(self, node: yaml.ScalarNode) -> int | str:
        # YAML 1.1 would read `steps: 0100` as octal, and `time: 12:00:00` as a number in base 60.
        if ":" in node.value:
            return str(node.value)
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_int_or_time)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"'{key}' is given twice")
        mapping[key] = value
    return mapping


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            contents = file.read(_MAX_BYTES + 1)
    except OSError as error:
        remedy = "`cascade init DATA` writes one"
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}. {remedy}.") from None
    if len(contents) > _MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of 1 MiB for a config. Give the config file, not the data.")
    try:
        text = decode_text(contents)
    except WrongEncoding as error:
        raise UsageError(f"Cannot read {path}: {error}. Save it as UTF-8.") from None
    if stray := re.search(r"^ *(- +)?([\w.]+:)?\xa0", text, re.MULTILINE):  # YAML would take it for part of a key
        line = text.count("\n", 0, stray.start()) + 1
        raise UsageError(f"Cannot parse {path}: line {line}: there is a no-break space. Type an ordinary one.")
    try:
        if path.suffix.lower() == ".json":
            raw = json.loads(text, object_pairs_hook=_unique_keys)
        elif path.suffix.lower() == ".toml":
            raw = tomllib.loads(text)
            _false_to_null(raw, [Config])
        else:
            raw = yaml.load(text, _Loader)
        _check_size(raw)
    except _PARSE_ERRORS as error:
        raise UsageError(f"Cannot parse {path}: {_problem(error)}. Correct the file.") from None
    if not isinstance(raw, dict):
        raise UsageError(f"{path} should hold the keys `store`, `data` and `stages`. See `cascade init`.")
    return raw


def _problem(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        problem = str(error.problem)
        if "'\\t'" in problem:
            problem = "there is a tab where YAML needs spaces"
        elif "escape" in problem:
            problem = "a backslash in double quotes begins an escape, so put a Windows path in single quotes"
        return f"line {error.problem_mark.line + 1}: {problem}"
    return str(error).partition("\n")[0] or "a value does not suit its tag"


def _false_to_null(table: dict[str, Any], sections: Sequence[type[BaseModel]]) -> None:
    """TOML has no null, so this replaces `false` by None for each key that takes null and takes no boolean.

    `sections` are the classes that the table may be. It has none if it holds the user's own arguments.
    """
    for key, value in table.items():
        name = "stages" if key == "defaults" else key
        annotations = [section.model_fields[name].annotation for section in sections if name in section.model_fields]
        choices = [choice for annotation in annotations for choice in (annotation, *get_args(annotation))]
        if value is False and NoneType in choices and bool not in choices:
            table[key] = None
        children = value if isinstance(value, list) else [value]
        if isinstance(value, dict) and any(get_origin(part) is dict for part in nested_types(*annotations)):
            children = [value, *value.values()]  # it may hold sections by name
        for child in children:
            if isinstance(child, dict):
                _false_to_null(child, sections_in(*annotations))


def apply_override(raw: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key in a config that has not been validated yet."""
    section, rest = _stage_of(raw, key) if key.startswith("stages.") else (raw, key)
    *parents, leaf = rest.split(".")
    for parent in parents:
        child = section.get(parent) or {}
        if not isinstance(child, dict):
            raise UsageError(f"--set {key}: `{parent}` has no keys. Set it as a whole.")
        section[parent] = dict(child)  # a copy, since YAML anchors let stages share a section
        section = section[parent]
    if not parents or parents == ["defaults"]:
        for pair in ALTERNATIVES:
            if leaf in pair:
                section.pop(pair[1 - pair.index(leaf)], None)
    section[leaf] = value


def _stage_of(raw: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    listed = raw["stages"] if isinstance(raw.get("stages"), list) else []
    stages = {str(stage.get("name")): stage for stage in listed if isinstance(stage, dict)}
    for name in sorted(stages, key=len, reverse=True):  # names may contain dots
        if key.startswith(prefix := f"stages.{name}."):
            return stages[name], key.removeprefix(prefix)
    name = key.split(".")[1]
    if name in stages:
        raise UsageError(f"--set {key}: name a key of the stage, such as {key}.steps=2000.")
    raise UsageError(f"--set {key}: there is no stage '{name}'. {suggest(name, stages)}")


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, yaml.MappingNode):
        return [node for pair in value.value for node in pair]
    if isinstance(value, yaml.SequenceNode):
        return list(value.value)
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _check_size(root: Any) -> None:
    """Raises `ValueError` if a value, or a YAML node with its aliases expanded, is too deep or too large."""
    pending = [(root, 0)]
    seen = 0
    while pending:
        value, depth = pending.pop()
        if depth > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if (seen := seen + 1) + len(pending) > _MAX_VALUES:
            raise ValueError(f"it holds more than the limit of {_MAX_VALUES:,} values, counting what aliases repeat")
        pending += [(child, depth + 1) for child in _children(value)]
