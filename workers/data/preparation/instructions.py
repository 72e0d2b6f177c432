"""Detects captions that are the instruction that a vision model was given, and not its answer."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from schemas.config.data import Source
from schemas.errors import UsageError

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
