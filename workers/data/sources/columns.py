"""Finds the captions among a row's columns, whatever kind of table or file the row comes from."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from schemas.config.data import Source
from schemas.errors import UsageError
from schemas.text_files import WrongEncoding
from workers.data.captions import captions_in_cell, normalize_text

Row = dict[str, Any]

IMAGE_COLUMNS = ["file_name", "filename", "image", "image_path", "path", "file", "file_path", "filepath", "img"]
IMAGE_COLUMNS += ["image_name", "image_file", "image_file_name", "img_path", "images", "jpg", "jpeg", "png", "webp"]
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt")
# These are used only if none of the usual caption columns is present.
RARER_CAPTION_COLUMNS = ["txt", "texts", "prompts", "description", "alt_text", "sentence", "sentences", "comment"]
RARER_CAPTION_COLUMNS += ["conversations", "conversation", "messages"]
KNOWN_COLUMNS = {*IMAGE_COLUMNS, *CAPTION_COLUMNS, *RARER_CAPTION_COLUMNS, "url", "image_url", "img_url", "photo_url"}

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?")
_MAX_VALUES_KEPT = 256


class Cell(str):
    """Text from a table that may be a number. It stays as it was written if it is a caption or a path."""

    __slots__ = ()


class SemicolonCell(Cell):
    """A cell from a table with semicolons, which spreadsheets write where the comma is the decimal mark."""

    __slots__ = ()


def column_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", normalize_text(str(name)).strip("\ufeff \t\xa0").lower())


def caption_columns(names: Iterable[str], source: Source) -> list[str]:
    names = set(names)
    if source.caption_column:
        return [name for name in map(column_name, source.caption_column) if name in names]
    return [name for name in CAPTION_COLUMNS if name in names] or [n for n in RARER_CAPTION_COLUMNS if n in names]


def take_captions(row: Row, source: Source, where: str, *, needed: bool) -> list[str]:
    """Removes the captions from a row and returns them. Ambiguous ones raise only if captions are `needed`."""
    try:
        found = {name: captions_in_cell(row.pop(name), source.encoding) for name in caption_columns(row, source)}
    except WrongEncoding:
        if not needed:
            return []
        raise UsageError(f"data.encoding: a caption in {where} is not {source.encoding}. Name its encoding.") from None
    if needed and (odd := [name for name, texts in found.items() if texts is None]):
        raise UsageError(
            f"data.caption_column: in {where}, `{odd[0]}` is neither text nor a list of texts. "
            "Correct it, or name another column."
        )
    filled = {name: texts for name, texts in found.items() if texts}
    if needed and not source.caption_column and len({tuple(texts) for texts in filled.values()}) > 1:
        raise UsageError(
            f"data.caption_column: in {where}, the captions in {' and '.join(f'`{name}`' for name in filled)} differ. "
            f"Name one, or use them all with `caption_column: [{', '.join(filled)}]`."
        )
    return list(dict.fromkeys(text for texts in filled.values() for text in texts))


def to_json_value(value: Any, depth: int = 0) -> Any:
    """Converts a value for JSON. Binary values and long lists, which are not metadata, become None."""
    if isinstance(value, Cell):
        text = value.replace(",", ".") if isinstance(value, SemicolonCell) else value
        if number := _NUMBER.fullmatch(text.strip()):
            return float(text) if number[2] or number[3] else int(text)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, list | tuple | Mapping) and (len(value) > _MAX_VALUES_KEPT or depth > 4):
        return None
    if isinstance(value, Mapping):
        return {normalize_text(str(key)): to_json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item, depth + 1) for item in value]
    return None if isinstance(value, bytes) else normalize_text(str(value)).strip() or None


def other_columns(row: Row) -> Row:
    return {name: kept for name, value in row.items() if name and (kept := to_json_value(value)) is not None}
