"""Turns pydantic's validation errors into sentences that name the key as the user wrote it."""

import difflib
import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from schemas.config.data import ListedSource, StageData
from schemas.config.fields import KeyProblem, sections_in
from schemas.config.models import MODELS
from schemas.config.run import Config
from schemas.config.transformer import TransformerConfig
from schemas.config.unet import UNetConfig
from schemas.errors import suggest

Location = Sequence[str | int]


def explain(error: ValidationError, raw: dict[str, Any]) -> str:
    found = error.errors()
    # A misspelt required key is also reported as missing, which only distracts.
    found = [details for details in found if details["type"] == "extra_forbidden"] or found
    by_key: dict[str, list[ErrorDetails]] = {}
    for details in found:
        by_key.setdefault(_key(_location(details), raw), []).append(details)
    return "\n".join(f"{key}: {_sentence(alternatives)}" for key, alternatives in by_key.items())


def _walk(location: Location) -> tuple[list[str | int], type[BaseModel]]:
    """Returns the location without pydantic's labels for a union's members, and the section of its last key."""
    path: list[str | int] = []
    owner: type[BaseModel] = Config
    section: type[BaseModel] | None = Config
    for before, part in zip(["", *location], location, strict=False):
        if isinstance(part, int) or before in ("(named)", "where"):
            path.append(part)
        elif before == "model" and part[1:-1] in MODELS:
            section = MODELS[part[1:-1]]
        elif part in ("(named)", "(share)"):
            continue
        elif section is not None:
            path.append(part)
            owner, field = section, section.model_fields.get(part)
            section = next(iter(sections_in(field.annotation)), None) if field else None
    return path, owner


def _location(details: ErrorDetails) -> Location:
    path, _ = _walk(details["loc"])
    cause = details.get("ctx", {}).get("error")
    return [*path, *cause.key.split(".")] if isinstance(cause, KeyProblem) else path


def _has(section: Any, path: Location) -> bool:
    for key in path:
        if isinstance(key, int):
            break
        if not isinstance(section, dict) or key not in section:
            return False
        section = section[key]
    return True


def _key(location: Location, raw: dict[str, Any]) -> str:
    parts = list(location)
    if len(parts) > 1 and parts[0] == "stages" and isinstance(parts[1], int):
        stage = list(raw["stages"])[parts[1]]
        if not _has(stage, parts[2:]) and _has(raw.get("defaults"), parts[2:]):
            parts[:2] = ["defaults"]
        elif isinstance(stage, dict) and isinstance(stage.get("name"), str) and parts[2:] != ["name"]:
            parts[1] = stage["name"]
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")


def _all_keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in sections_in(field.annotation):
            if inner not in (ListedSource, StageData):  # those repeat the keys of `data`
                yield from _all_keys(inner, "defaults." if name == "stages" else f"{prefix}{name}.")


def _unknown_key(location: Location) -> str:
    key = str(location[-1])
    _, section = _walk(location)
    known = [*section.model_fields, *(["defaults"] if section is Config else [])]
    meant = {"learning_rate": "lr", "grad_clip": "clip", "gpus": "devices"}.get(key, key)
    if section is UNetConfig and key not in known and key in TransformerConfig.model_fields:
        return "unknown key for a UNet, which a `model` without a kind is. Did you leave out `kind: transformer`?"
    if section is TransformerConfig and key not in known and key in UNetConfig.model_fields:
        return "unknown key for a transformer. It belongs to `kind: unet`, so remove it or change the kind."
    if meant not in known and not difflib.get_close_matches(key, known, cutoff=0.8):
        for elsewhere in _all_keys(Config):
            if elsewhere.endswith(f".{meant}") or elsewhere == meant:
                place = re.sub(r"^defaults\.(.*)", r"`\1` in a stage or under `defaults`", elsewhere)
                return f"unknown key here. Did you mean {place}?"
    return f"unknown key. {suggest(meant, known)}"


def _sentence(alternatives: list[ErrorDetails]) -> str:
    """Returns one sentence for a key. A value that fits no member of a union has an error for each member."""
    first = alternatives[0]
    given = "this" if "storage_options" in first["loc"] else reprlib.repr(first["input"])
    match first["type"]:
        case "extra_forbidden":
            return _unknown_key(first["loc"])
        case "missing":
            return "is missing. Add it."
        case "value_error":
            return str(first["ctx"]["error"])
        case _ if first["input"] is None:
            return "has no value. Give it one, or remove the line."
        case "string_type":
            return f"should be text, not {given}. Put it in quotes."
        case "model_type" | "dict_type":
            inner = next(iter(sections_in(_annotation(first["loc"]))), None)
            keys = f" ({', '.join(list(inner.model_fields)[:3])}, ...)" if inner else ""
            return f"should be a section with keys{keys}, not {given}."
    wanted = dict.fromkeys(re.sub(r"^\w+ should |, .*(pars|interpret|got|not ).*$", "", d["msg"]) for d in alternatives)
    return f"should {', or '.join(wanted)}, not {given}."


def _annotation(location: Location) -> Any:
    path, section = _walk(location)
    return section.model_fields[next(str(part) for part in reversed(path) if part in section.model_fields)].annotation
