"""Parses the rows of CSV, TSV, JSON and JSON Lines files, as programs and spreadsheets save them."""

import collections
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from schemas.config.data import Source
from schemas.text_files import decode_lines, decode_text
from workers.data.limits import MAX_LINE_CHARACTERS, MAX_MEMBER_BYTES, too_large
from workers.data.sources.columns import KNOWN_COLUMNS, Cell, Row, SemicolonCell, caption_columns, column_name
from workers.data.sources.files import IMAGE_SUFFIXES, suffix_of

# Each row comes with its location in the file, for error messages.
Rows = Iterator[tuple[str, Row]]

_DELIMITERS = (",", "\t", ";", "|")
_LINES_BEFORE_HEADER = 50
_JSON_EXAMPLE = 'Each line should be like {"file_name": "a.png", "text": "a caption"}'
# Flickr's token files number the captions of an image, as in `x.jpg#0`.
_CAPTION_NUMBER = re.compile(r"^([^\t,;|]+\.\w+)#\d+(?=[\t,;|])")


class BadTable(Exception):
    """A table cannot be parsed. The message follows the table's name in the final error, and ends with a remedy."""


def _lines_of(file: IO[bytes], source: Source) -> Iterator[str]:
    for number, line in enumerate(decode_lines(file, source.encoding, MAX_LINE_CHARACTERS + 1), start=1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise BadTable(f"line {number} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. Split it")
        yield line


def parse_json(text: str) -> Any:
    """Parses JSON but keeps numbers as they were written, since a number may be a caption."""
    return json.loads(text, parse_int=Cell, parse_float=Cell, strict=False)


def as_row(parsed: dict[str, Any]) -> Row:
    return {column_name(key): value for key, value in parsed.items()}


def json_lines_rows(file: IO[bytes], source: Source) -> Rows:
    for number, line in enumerate(_lines_of(file, source), start=1):
        if line.strip("\0\x1a \t\n"):
            try:
                parsed = parse_json(line)
            except (ValueError, RecursionError):
                raise BadTable(f"line {number} is not valid JSON. {_JSON_EXAMPLE}") from None
            if not isinstance(parsed, dict):
                raise BadTable(f"line {number} is not a JSON object. {_JSON_EXAMPLE}")
            yield f"line {number}", as_row(parsed)


def json_rows(file: IO[bytes], size: int, source: Source) -> tuple[str | None, Rows]:
    """Returns the layout, if the file's structure reveals it, and the rows."""
    if size > MAX_MEMBER_BYTES:
        raise BadTable(f"it is {too_large(MAX_MEMBER_BYTES)}. Convert it to JSON Lines")
    data = file.read(size)
    try:
        parsed = parse_json(decode_text(data, source.encoding))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None, json_lines_rows(io.BytesIO(data), source)
        raise BadTable(f"line {error.lineno} is not valid JSON ({error.msg}). Correct it") from None
    except RecursionError:
        raise BadTable("it nests too deeply. Give a list of rows") from None
    if isinstance(parsed, dict) and all(isinstance(parsed.get(key), list) for key in ("images", "annotations")):
        return "coco", _coco_rows(parsed, source)
    if isinstance(parsed, dict):  # rows may stand under one key, as in Karpathy's splits
        lists = [value for value in parsed.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        parsed = lists[0] if len(lists) == 1 else parsed
    if isinstance(parsed, list):
        rows = enumerate(parsed, start=1)
        return None, ((f"entry {number}", as_row(row)) for number, row in rows if isinstance(row, dict))
    entries = parsed.items() if isinstance(parsed, dict) else ()
    return "kohya", ((f"'{path}'", _kohya_row(said) | {"image_path": path}) for path, said in entries)


def _kohya_row(said: Any) -> Row:
    if isinstance(said, dict):
        return as_row(said)
    is_text = all(type(item) is str for item in (said if isinstance(said, list) else [said]))
    return {"caption" if is_text else "value": said}


def _coco_rows(parsed: dict[str, Any], source: Source) -> Rows:
    said: dict[str, Row] = {}
    for annotation in (as_row(item) for item in parsed["annotations"] if isinstance(item, dict)):
        for name in caption_columns(annotation, source):
            said.setdefault(str(annotation.get("image_id")), {}).setdefault(name, []).append(annotation[name])
    for image in (as_row(item) for item in parsed["images"] if isinstance(item, dict)):
        yield f"image {image.get('id')}", image | said.pop(str(image.get("id")), {})
    for number, captions in said.items():
        yield f"image {number}", captions


def delimited_rows(file: IO[bytes], source: Source, names_an_image: Callable[[str], bool]) -> Rows:
    lines = (_CAPTION_NUMBER.sub(r"\1", line) if "#" in line else line for line in _lines_of(file, source))
    head = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
    delimiter, skipped, names = _header(head, source)
    used = len(names)
    kind = SemicolonCell if delimiter == ";" else Cell
    ends_in_caption = bool(caption_columns(names[-1:], source))
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise BadTable(f"two columns are named `{repeated}`. Rename one")
    for number, raw, cells in _records(itertools.chain(head[skipped:], lines), delimiter, skipped, names_an_image):
        if any(cell.strip() for cell in cells[used:]):
            if not ends_in_caption or cells[: used - 1] != [c.lstrip(" ") for c in raw.split(delimiter)[: used - 1]]:
                raise BadTable(
                    f"line {number} has {len(cells)} cells, and the header {used}. "
                    f"Put a caption that holds {delimiter!r} in double quotes"
                )
            cells[used - 1] = raw.split(delimiter, used - 1)[-1].rstrip(delimiter)  # its commas were not quoted
        filled = any(cell.strip("\x1a \xa0") for cell in cells)
        if filled and list(map(str.lower, cells[:1])) + cells[1:used] != names:  # joined files repeat their header
            yield f"line {number}", dict.fromkeys(names) | dict(zip(names, map(kind, cells), strict=False))


def _cells(line: str, delimiter: str) -> list[str]:
    """Splits one line into cells. Quotes that do not enclose a cell are kept as text."""
    line = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line.rstrip("\n"))
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return [cell.lstrip(" ") for cell in line.split(delimiter)]


def _header(head: list[str], source: Source) -> tuple[str, int, list[str]]:
    """Returns the delimiter, the lines before the first row, and the columns. A title may stand above the header."""
    known = KNOWN_COLUMNS | set(map(column_name, [source.image_column or "image", *(source.caption_column or ())]))
    best_known = best_width = 0
    best = (",", len(head), list[str]())
    for number, line in enumerate(head):
        splits = {delimiter: _cells(line, delimiter) for delimiter in _DELIMITERS}
        for delimiter, cells in splits.items():
            paths = [suffix_of(cell.strip()) in IMAGE_SUFFIXES for cell in cells]
            if any(paths) and (best_known or (len(cells) > 1 and best_width and best[0] == delimiter)):
                return best  # the rows have begun
            if len(cells) > 1 and paths[0]:
                _check_headerless([_cells(row, delimiter) for row in head[number:]], delimiter)
                return delimiter, number, ["image", "caption"]
        for delimiter, cells in splits.items():
            names = [column_name(cell) for cell in cells]
            while names and not names[-1]:
                names.pop()
            score = (len(known.intersection(names)), sum(map(bool, names)))
            is_lone_column = score[0] and number + 1 < len(head) and delimiter not in head[number + 1]
            if (len(names) > 1 or is_lone_column) and score > (best_known, best_width):
                best_known, best_width = score
                best = (delimiter, number + 1, names)
        if best_known > 1:
            break
    return best


def _check_headerless(rows: list[list[str]], delimiter: str) -> None:
    """Raises if a table without a header has more than an image and a caption, which need names to tell apart."""
    filled = [[cell for cell in row if cell.strip()] for row in rows]
    widths = {len(row) for row in filled if row}
    has_numbers = all(re.fullmatch(r"[-\d. ]+", row[1]) for row in filled if len(row) > 1)
    if has_numbers or (min(widths) > 2 and (delimiter != "," or (len(widths) == 1 and len(rows) > 3))):
        raise BadTable("it has no header, and holds more than images and captions. Add a line that names the columns")


def _records(
    lines: Iterator[str], delimiter: str, number: int, names_an_image: Callable[[str], bool]
) -> Iterator[tuple[int, str, list[str]]]:
    """Yields each row's line number, text and cells. `number` is the count of lines that came before."""
    taken: list[str] = []
    unread = collections.deque[str]()

    def next_line() -> str:
        taken.append(unread.popleft() if unread else next(lines))
        return taken[-1]

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(iter(next_line, ""), delimiter=delimiter, skipinitialspace=True, strict=True))
        except StopIteration:
            return
        except csv.Error:
            cells = None
        # A stray quote pulls the following rows into its cell, up to the next quote.
        inner = (part for cell in cells or () if "\n" in cell for part in re.split(f"[\n{delimiter}]", cell))
        if cells is None or (len(taken) > 1 and any(map(names_an_image, inner))):
            if len(taken) > 1 and delimiter != "\t":  # many programs write tabs without any quoting
                raise BadTable(f'line {number + 1} opens a quote that it does not close. Write a " in a caption as ""')
            unread.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = _cells(taken[0], delimiter)
        yield number + 1, "".join(taken).rstrip("\n"), cells
        number += len(taken)
