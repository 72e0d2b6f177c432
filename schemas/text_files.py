"""Decodes a user's text file by its byte-order mark, or else in the given encoding."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

import webencodings

# Only runs stored by 0.1.0 get this value. That release read files in both encodings, so those runs still do.
ENCODING_OF_FIRST_RELEASE = "utf-8+windows-1252"

# UTF-16 without a mark is often valid UTF-8, in which every other character is a control code.
_NOT_TEXT = re.compile(r"\x00[^\x00]|[\x01-\x06\x0e].[\x01-\x06\x0e]")


class WrongEncoding(ValueError):
    """A file's bytes are not text in the expected encoding."""

    def __init__(self, line: int, encoding: str, *, has_control_codes: bool = False) -> None:
        why = " text, as it holds NUL or other control codes" if has_control_codes else ""
        super().__init__(f"line {line} is not {encoding.upper()}{why}")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(ENCODING_OF_FIRST_RELEASE, _as_windows_1252)


def codec_of(label: str) -> tuple[webencodings.Encoding, str]:
    """Returns the codec and its error handler, for the web's labels (`windows-949`) and Python's (`cp949`)."""
    if label == ENCODING_OF_FIRST_RELEASE:
        return webencodings.UTF8, label
    return webencodings.lookup(label) or webencodings.Encoding(label, codecs.lookup(label)), "strict"


def decode_text(data: bytes, encoding: str = "utf-8") -> str:
    """Returns the text. Raises `WrongEncoding` if the bytes are not text in this encoding."""
    try:
        text: str = webencodings.decode(data, *codec_of(encoding))[0]
    except UnicodeDecodeError as error:
        raise WrongEncoding(_line_of(error), encoding) from None
    if odd := _NOT_TEXT.search(text):
        raise WrongEncoding(text.count("\n", 0, odd.start()) + 1, encoding, has_control_codes=True)
    return text


def decode_lines(file: IO[bytes], encoding: str, max_length: int) -> Iterator[str]:
    """Decodes a large file line by line. A line ends in \\n, or is cut at `max_length`."""
    codec, errors = codec_of(encoding)
    _, codec = webencodings.decode(file.read(3), codec, "ignore")
    file.seek(0)
    text = io.TextIOWrapper(file, codec.codec_info.name, errors)
    count = 0
    try:
        while line := text.readline(max_length):
            count += 1
            if _NOT_TEXT.search(line):
                raise WrongEncoding(count, encoding, has_control_codes=True)
            yield line.lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise WrongEncoding(count + _line_of(error), encoding) from None


def _line_of(error: UnicodeDecodeError) -> int:
    return len(error.object[: error.start + 1].splitlines())
