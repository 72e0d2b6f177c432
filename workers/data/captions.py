"""Extracts captions from caption files and table cells, and detects captions that are really instructions."""

import ast
import contextlib
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from schemas.errors import UsageError
from schemas.text_files import decode_text
from workers.data.limits import Unusable

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_SAVED_LIST = re.compile(rf"\[(?:(?:{_QUOTED})[,\s]*+)++\]")
# A bounding box is a class, which may be a word, followed by four or more coordinates.
_BOX = re.compile(r"([^\s,]++[\s,]++)?([-+]?\.?\d[\d.e-]*+([\s,]++|$)){4,}([^\s,]++([\s,]++\d)?)?")
_QUIZ_ANSWER = re.compile(r"(yes|no|\d+|[a-e])\.?", re.IGNORECASE)
# CUB and Oxford Flowers keep ten lower-case captions per file in such a folder.
_FOLDER_OF_ALTERNATIVES = re.compile(r"(^|/)text(_c10)?/")


class SeveralLines(UsageError):
    """A caption file has several lines, and the config does not say what they mean."""


def normalize_text(text: str) -> str:
    """Returns the text in Unicode NFC, since operating systems compose accents differently."""
    return text if text.isascii() else unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def clean_captions(captions: Iterable[str]) -> list[str]:
    cleaned = (normalize_text(str(caption)).replace("\xa0", " ").strip("\ufeff\0 \t\r\n") for caption in captions)
    return list(dict.fromkeys(re.sub(r"\r\n?", "\n", caption) for caption in cleaned if caption.strip()))


def captions_in_file(text: str, name: str, meaning: str) -> list[str]:
    """Returns the captions in a caption file. `meaning` is the value of `data.caption_lines`."""
    lines = clean_captions(re.split(r"[\r\n]", text))
    if lines and all(map(_BOX.fullmatch, lines)):
        raise Unusable("only rows of numbers, such as YOLO's boxes, and no caption")
    if len(lines) < 2 or meaning == "alternatives":
        return lines
    if meaning != "ask":
        return clean_captions([text]) if meaning == "whole" else lines[:1]
    if _FOLDER_OF_ALTERNATIVES.search(name) and all(line.lstrip()[:1].islower() for line in text.strip().splitlines()):
        return lines
    shown = "".join(f"\n    {line[:100]}" for line in lines[:4])
    raise SeveralLines(
        f"data.caption_lines: {name} has {len(lines)} lines, which begin:{shown}\nSay what they mean: `alternatives` "
        "(each line is a caption), `whole` (the file is one caption) or `first` (only its first line is)."
    )


def captions_in_cell(value: Any, encoding: str) -> list[str] | None:
    """Returns the captions in a table cell, or None if its value is not text."""
    if isinstance(value, str) and _SAVED_LIST.fullmatch(value):  # as pandas writes a list or an array
        with contextlib.suppress(ValueError, SyntaxError):
            value = [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, value)]
    items = value if isinstance(value, list) else [value]
    if any(map(_speaker, items)):  # LLaVA and ShareGPT: the first answer describes the image
        answer: Any = next((item for item in items if _speaker(item) in ("gpt", "assistant", "model")), {})
        said = answer.get("value") or answer.get("content")
        items = [part.get("text") for part in said if isinstance(part, dict)] if isinstance(said, list) else [said]
        items = [item for item in items if not _QUIZ_ANSWER.fullmatch(str(item).strip())]
    texts = []
    for item in items:
        if isinstance(item, dict) and isinstance(item.get("raw"), str):  # Karpathy's splits keep the text there
            texts.append(item["raw"])
        elif isinstance(item, bytes):
            texts.append(decode_text(item, encoding))
        elif isinstance(item, str | int | float) and not isinstance(item, bool):
            if not (isinstance(item, float) and math.isnan(item)):
                texts.append(str(item))
        elif item is not None:
            return None
    return clean_captions(texts)


def _speaker(turn: Any) -> str:
    return str(turn.get("from") or turn.get("role") or "").lower() if isinstance(turn, dict) else ""
