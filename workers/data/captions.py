"""Extracts captions from caption files and table cells, and detects captions that are really instructions."""

import ast
import contextlib
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from schemas.config.data import Source
from schemas.errors import UsageError
from schemas.text_files import decode_text
from workers.data.limits import UnusableExample

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_SAVED_LIST = re.compile(rf"\[(?:(?:{_QUOTED})[,\s]*+)++\]")
# A bounding box is a class, which may be a word, followed by four or more coordinates.
_BOX = re.compile(r"([^\s,]++[\s,]++)?([-+]?\.?\d[\d.e-]*+([\s,]++|$)){4,}([^\s,]++([\s,]++\d)?)?")
_QUIZ_ANSWER = re.compile(r"(yes|no|\d+|[a-e])\.?", re.IGNORECASE)
# CUB and Oxford Flowers keep ten lower-case captions per file in such a folder.
_FOLDER_OF_ALTERNATIVES = re.compile(r"(^|/)text(_c10)?/")


class AmbiguousCaptionLines(UsageError):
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
        raise UnusableExample("only rows of numbers, such as YOLO's boxes, and no caption")
    if len(lines) < 2 or meaning == "alternatives":
        return lines
    if meaning != "ask":
        return clean_captions([text]) if meaning == "whole" else lines[:1]
    if _FOLDER_OF_ALTERNATIVES.search(name) and all(line.lstrip()[:1].islower() for line in text.strip().splitlines()):
        return lines
    shown = "".join(f"\n    {line[:100]}" for line in lines[:4])
    raise AmbiguousCaptionLines(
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


_PROSE = re.compile(r"(?![{\[]).*?([^\W\d] [^\W\d]|[\u0e00-\u0e7f\u3040-\u9fff]{2})", re.DOTALL)
_ANSWER = re.compile(r"(^|_)(response|answer|output|completion|reply|assistant|generated)s?($|_)")
_INSTRUCTION = re.compile(
    r"<image>|^(please )?(describe|caption|write|give|provide|generate|what|how)\b.*\b(image|picture|photo)",
    re.IGNORECASE,
)


def is_prose(value: object) -> bool:
    """Returns whether a cell holds several words."""
    return isinstance(value, str) and bool(_PROSE.match(value))


def check_not_instructions(examples: Sequence[tuple[Sequence[str], Mapping[str, Any]]], source: Source) -> None:
    """Raises if another column looks more like the caption. Each example is its captions and its other columns."""
    captioned = [(captions[0], columns) for captions, columns in examples if captions]
    if source.caption_column or source.embeddings or source.captions != "auto" or not captioned:
        return
    captions = [caption for caption, _ in captioned]
    are_instructions = 2 * sum(bool(_INSTRUCTION.search(caption)) for caption in captions) > len(captions)
    for name in dict.fromkeys(name for _, columns in captioned for name in columns):
        texts = [columns[name] for _, columns in captioned if is_prose(columns.get(name))]
        says_more = len(set(captions)) == 1 < len(set(texts))
        if 2 * len(texts) > len(captions) and (are_instructions or says_more or _ANSWER.search(name)):
            raise UsageError(
                f'data.caption_column: the captions of {source.path}, such as "{captions[0][:80]}", may be '
                f'instructions, with their answers in `{name}`, such as "{texts[0][:80]}". Name the column that '
                "describes the images, or `txt` for caption files."
            )
