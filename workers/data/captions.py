"""Finds each image's captions, in whichever way the folder keeps them."""

import json
import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from schemas.errors import UsageError
from schemas.records import Skipped
from schemas.text_files import decode_text
from workers.data.folder import normal_name

METADATA_FILE = "metadata.jsonl"
_SIDECAR_SUFFIXES = (".txt", ".caption")
_CAPTION_KEYS = ("text", "caption", "captions", "prompt")


@dataclass
class Captions:
    layout: str
    by_image: dict[str, list[str]]
    unmatched: list[Skipped] = field(default_factory=list)
    """Entries that lead to no image."""


def find_captions(files: dict[str, Path], images: list[str], mode: str) -> Captions:
    if mode == "folders":
        return Captions("folders", {name: _from_folder(name) for name in images})
    if mode == "filenames":
        return Captions("filenames", {name: _from_file_name(name) for name in images})
    sidecars = _from_sidecars(files, images)
    tables = [name for name in files if posixpath.basename(name).lower() == METADATA_FILE]
    if not tables:
        return Captions("sidecar", sidecars)
    found = Captions("imagefolder", {})
    for table in tables:
        _read_table(table, files, found)
    # A table's word stands; an image that no table captions may still have a file of its own.
    found.by_image = sidecars | {name: captions for name, captions in found.by_image.items() if captions}
    return found


def _read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise UsageError(f"data.path: cannot read {path}: {error.strerror}. Repair or remove it.") from None


def _lines(text: str) -> list[str]:
    # Not `splitlines`, which also breaks at separators that may stand inside a JSON string.
    return re.split(r"\r\n|\r|\n", text)


def _tidy(captions: list[str]) -> list[str]:
    return [tidy for caption in captions if (tidy := normal_name(caption).replace("\xa0", " ").strip())]


def _from_folder(image: str) -> list[str]:
    folder = posixpath.basename(posixpath.dirname(image))
    return _tidy([re.sub(r"^\d+_(?=.)", "", folder).replace("_", " ")])


def _from_file_name(image: str) -> list[str]:
    stem = posixpath.splitext(posixpath.basename(image))[0]
    return _tidy([re.sub(r"([_ -]\d+| ?\(\d+\))$", "", stem).replace("_", " ")])


def _from_sidecars(files: dict[str, Path], images: list[str]) -> dict[str, list[str]]:
    sidecars: dict[str, list[Path]] = {}
    for name, path in files.items():
        stem, suffix = posixpath.splitext(name)
        if suffix.lower() in _SIDECAR_SUFFIXES:
            sidecars.setdefault(stem, []).append(path)
    found = {}
    for image in images:
        paths = sidecars.get(image) or sidecars.get(posixpath.splitext(image)[0], [])
        found[image] = _tidy([line for path in paths for line in _lines(_read_text(path))])
    return found


def _read_table(table: str, files: dict[str, Path], found: Captions) -> None:
    for number, line in enumerate(_lines(_read_text(files[table])), start=1):
        if not line.strip():
            continue
        file_name, captions = _parse_row(line.lstrip("\ufeff"), f"{files[table]}, line {number}")
        path = normal_name(file_name.strip()).replace("\\", "/")
        if Path(path).is_relative_to(files[table].parent):
            path = Path(path).relative_to(files[table].parent).as_posix()
        image = posixpath.normpath(posixpath.join(posixpath.dirname(table), path))
        if image in files:
            found.by_image.setdefault(image, []).extend(captions)
        else:
            found.unmatched.append(Skipped(source=image, reason=f"listed in {table}, but not in the folder"))


def _parse_row(line: str, where: str) -> tuple[str, list[str]]:
    example = 'Each line should be like {"file_name": "a.png", "text": "a caption"}.'
    try:
        # Numbers stay as they were written, since a caption is text.
        parsed = json.loads(line, parse_int=str, parse_float=str, strict=False)
    except (ValueError, RecursionError):
        raise UsageError(f"data.path: {where} is not valid JSON. {example}") from None
    row: dict[str, Any] = {k.strip().lower(): v for k, v in parsed.items()} if isinstance(parsed, dict) else {}
    if not isinstance(row.get("file_name"), str):
        raise UsageError(f"data.path: {where} has no `file_name`. {example}")
    value: Any = next((row[key] for key in _CAPTION_KEYS if row.get(key) is not None), [])
    captions = value if isinstance(value, list) else [value]
    if not all(isinstance(caption, str) for caption in captions):
        raise UsageError(f"data.path: {where} has a caption that is neither text nor a list of texts. {example}")
    return row["file_name"], _tidy(captions)
