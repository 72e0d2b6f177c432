"""Finds the captions among a row's columns, whichever kind of table or file the row comes from."""

import ast
import contextlib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from schemas.data import Source
from schemas.errors import UsageError
from schemas.text_files import decode_text
from workers.data.sources.files import normal_text

Row = dict[str, Any]

IMAGE_COLUMNS: tuple[str, ...] = (
    "file_name",
    "filename",
    "image",
    "image_path",
    "path",
    "file",
    "file_path",
    "filepath",
    "img",
)
IMAGE_COLUMNS += ("image_name", "image_file", "image_file_name", "img_path", "jpg", "jpeg", "png", "webp")
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt")
# Taken only where none of those is there.
RARER_CAPTION_COLUMNS = ("txt", "texts", "prompts", "description", "alt_text", "sentence", "sentences", "comment")
URL_COLUMNS = ("url", "image_url", "img_url", "photo_url")

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?")
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_SAVED_LIST = re.compile(rf"\[(?:(?:{_QUOTED})[,\s]*+)++\]")
_MOST_VALUES_KEPT = 256


class Cell(str):
    """Text that may be a number. It stays as it was written if it is a caption or a path."""

    __slots__ = ()


class SemicolonCell(Cell):
    """Spreadsheets use semicolons where the comma is the decimal mark."""

    __slots__ = ()


def column_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", normal_text(str(name)).strip("\ufeff \t\xa0").lower())


def tidy(captions: Iterable[str]) -> list[str]:
    cleaned = (normal_text(str(caption)).replace("\xa0", " ").strip("\ufeff\0 \t\r\n") for caption in captions)
    return list(dict.fromkeys(re.sub(r"\r\n?", "\n", caption) for caption in cleaned if caption.strip()))


def some(names: Iterable[str], most: int = 3) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def caption_columns(names: Iterable[str], source: Source) -> list[str]:
    names = set(names)
    if source.caption_column:
        return [name for name in map(column_name, source.caption_column) if name in names]
    return [name for name in CAPTION_COLUMNS if name in names] or [n for n in RARER_CAPTION_COLUMNS if n in names]


def take_captions(row: Row, source: Source, where: str, *, needed: bool) -> list[str]:
    """Removes them from the row. Unless they are `needed`, doubtful ones are passed over."""
    found = {name: _texts(row.pop(name)) for name in caption_columns(row, source)}
    if needed and (odd := [name for name, texts in found.items() if texts is None]):
        raise UsageError(
            f"data.caption_column: in {where}, `{odd[0]}` is neither text nor a list of texts. "
            "Correct it, or name another column."
        )
    filled = {name: texts for name, texts in found.items() if texts}
    if needed and not source.caption_column and len({tuple(texts) for texts in filled.values()}) > 1:
        raise UsageError(
            f"data.caption_column: in {where}, the captions in {' and '.join(f'`{name}`' for name in filled)} "
            "differ. "
            f"Name one, or use them all with `caption_column: [{', '.join(filled)}]`."
        )
    return list(dict.fromkeys(text for texts in filled.values() for text in texts))


def _texts(value: Any) -> list[str] | None:
    if isinstance(value, Cell) and _SAVED_LIST.fullmatch(value):  # as pandas writes a list or an array
        with contextlib.suppress(ValueError, SyntaxError):
            value = [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, value)]
    texts = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and isinstance(item.get("raw"), str):  # Karpathy's, beside its tokens
            texts.append(item["raw"])
        elif isinstance(item, bytes):
            texts.append(decode_text(item))
        elif isinstance(item, str | int | float) and not isinstance(item, bool):
            texts += [] if isinstance(item, float) and math.isnan(item) else [str(item)]
        elif item is not None:
            return None
    return tidy(texts)


def plain(value: Any, depth: int = 0) -> Any:
    """As JSON can hold it. Binary values and long lists, which are data of another kind, become None."""
    if isinstance(value, Cell):
        text = value.replace(",", ".") if isinstance(value, SemicolonCell) else value
        if number := _NUMBER.fullmatch(text.strip()):
            return float(text) if number[2] or number[3] else int(text)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, list | tuple | Mapping) and (len(value) > _MOST_VALUES_KEPT or depth > 4):
        return None
    if isinstance(value, Mapping):
        return {normal_text(str(key)): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    return None if isinstance(value, bytes) else normal_text(str(value)).strip() or None


def other_columns(row: Row) -> Row:
    return {name: kept for name, value in row.items() if name and (kept := plain(value)) is not None}


def is_url_list(names: Iterable[str]) -> bool:
    return not set(names).isdisjoint(URL_COLUMNS)
