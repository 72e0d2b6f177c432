"""Reads a source's caption tables, and notes in its catalog what they say of each image."""

import contextlib
import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from schemas.errors import UsageError, suggest
from schemas.prepared import Skipped
from workers.data.limits import Unusable
from workers.data.sources.catalog import Claim
from workers.data.sources.columns import (
    IMAGE_COLUMNS,
    Row,
    caption_columns,
    column_name,
    is_url_list,
    other_columns,
    some,
    take_captions,
)
from workers.data.sources.files import IMAGE_SUFFIXES, File, suffix_of
from workers.data.sources.listing import Listing
from workers.data.sources.parquet import open_parquet, parquet_rows
from workers.data.sources.splits import split_of
from workers.data.sources.table_files import BadTable, Rows, delimited_rows, json_lines_rows, json_rows
from workers.data.sources.table_paths import TablePaths, normal_path

TABLE_LAYOUTS = ("imagefolder", "table", "kohya", "coco")

_FIRST_ROWS = 100
# COCO's other annotations, which are large and hold no captions.
_NOT_CAPTIONS = re.compile(r"(instances|person_keypoints|panoptic|stuff|image_info)_.*\.json|.*_stats\.json")


@dataclass(frozen=True)
class TableRead:
    name: str
    layout: str = ""
    """Empty if it gave nothing."""
    captioned: bool = False
    remark: str = ""
    """What keeps it from giving captions."""
    lists_urls: bool = False


def looks_meant(name: str) -> bool:
    """Whether a file's name says that it holds captions."""
    return bool(re.search(r"meta|caption|annotation|prompt", posixpath.basename(name).lower()))


def may_be_table(file: File) -> bool:
    own = posixpath.basename(file.name).lower()
    return own in ("captions.txt", "metadata.txt") if file.suffix == "txt" else not _NOT_CAPTIONS.fullmatch(own)


def read_table(file: File, listing: Listing, *, named: bool, needed: bool) -> TableRead:
    """`needed` says whether captions are. A file that is `named`, or looks meant, must then be readable."""
    listing.catalog.index_names()
    reading = _Reading(file, listing, needed)
    try:
        with _open(file, listing) as (shape, rows):
            return reading.read(shape, rows)
    except (BadTable, Unusable) as error:
        problem = str(error) if isinstance(error, BadTable) else f"{error}. Repair or remove it"
        if named or reading.has_begun or (needed and looks_meant(file.name)):
            raise UsageError(f"data.path: cannot read {listing.location(file.name)}: {problem}.") from None
        return TableRead(file.name, remark=f"cannot be read: {problem.partition('. ')[0]}")


@contextlib.contextmanager
def _open(file: File, listing: Listing) -> Iterator[tuple[str | None, Rows]]:
    if file.suffix == "parquet":
        with open_parquet(file, listing.reader) as parquet:
            yield None, ((f"row {number}", row) for number, row in enumerate(parquet_rows(parquet)))
        return
    with listing.reader.open(file) as opened:
        if file.suffix == "json":
            yield json_rows(opened, file.size, listing.source)
        elif file.suffix in ("jsonl", "ndjson", "jsonlines"):
            yield None, json_lines_rows(opened)
        else:
            yield None, delimited_rows(opened, listing.source)


class _Reading:
    def __init__(self, file: File, listing: Listing, needed: bool) -> None:
        self._file, self._listing, self._source, self._needed = file, listing, listing.source, needed
        self.has_begun = False

    def read(self, shape: str | None, rows: Rows) -> TableRead:
        name, head = self._file.name, list(itertools.islice(rows, _FIRST_ROWS))
        first = [row for _, row in head]
        columns = list(dict.fromkeys(column for row in first for column in row if column))
        listed = some((f"`{column}`" for column in columns), 8)
        column = self._image_column(first, columns)
        if column is None:
            if is_url_list(columns) or any(_is_url(value) for row in first[:1] for value in row.values()):
                return TableRead(name, remark="lists URLs", lists_urls=True)
            lacks = f"has no column that names an image (it has {listed}; see `data.image_column`)"
            return TableRead(name, remark=lacks if columns else "has no rows")

        is_metadata = posixpath.basename(name).lower().startswith("metadata.")
        layout = "kohya" if column == "image_path" and self._file.suffix == "jsonl" else "table"
        layout = shape or ("imagefolder" if is_metadata and layout == "table" else layout)
        if self._source.layout not in ("auto", layout):
            return TableRead(name, remark=f"has the layout `{layout}`")
        lists_urls = all(_is_url(row.get(column)) for row in first)
        with _open(self._file, self._listing) as (_, again):  # seldom read far
            paths = TablePaths(self._file, self._listing, _texts((row for _, row in again), column))
        found, captioned, missed = self._claim(itertools.chain(head, rows), column, paths, layout)
        if not found:
            self._listing.catalog.unskip(f"listed in {name}, ")
            remark = (
                f"leads to no image ({missed.source}: {missed.reason.partition(', but ')[2]}; see `data.images`)"
                if missed
                else ""
            )
            return TableRead(name, remark=remark, lists_urls=lists_urls)
        lacks = f"has no captions (it has {listed}; see `data.caption_column`)"
        return TableRead(name, layout, captioned, remark=lacks if self._needed and not captioned else "")

    def _image_column(self, first: list[Row], columns: list[str]) -> str | None:
        if self._source.image_column:
            wanted = column_name(self._source.image_column)
            if wanted not in columns and caption_columns(columns, self._source) and looks_meant(self._file.name):
                raise UsageError(
                    f"data.image_column: {self._file.name} has no column `{wanted}`. {suggest(wanted, columns)}"
                )
            return wanted if wanted in columns else None
        usual = [column for column in IMAGE_COLUMNS if column in columns]
        if len(usual) == 1:
            return usual[0]
        others = [c for c in columns if c not in caption_columns(columns, self._source) and not is_url_list([c])]
        if is_url_list(columns):  # img2dataset's keys name its files too, which have their own captions
            others = [c for c in others if suffix_of(str(first[0].get(c))) in IMAGE_SUFFIXES]
        leads = {column: self._leads_to(first, column) for column in usual or others}
        most = max(map(len, leads.values()), default=0)
        best = [column for column, files in leads.items() if 2 * len(files) > most]
        if len({tuple(leads[column]) for column in best}) > 1:
            names = " and ".join(f"`{column}`" for column in best)
            raise UsageError(f"data.image_column: {self._file.name} names images in {names}. Name one.")
        return next(iter(best or usual), None)

    def _leads_to(self, first: list[Row], column: str) -> list[int]:
        paths, found = TablePaths(self._file, self._listing, _texts(first, column)), []
        for text in _texts(first, column):
            with contextlib.suppress(Unusable, UsageError):
                if suffix_of(self._listing.catalog.file(number := paths.find(text)).name) in IMAGE_SUFFIXES:
                    found.append(number)
        return found

    def _claim(self, rows: Rows, column: str, paths: TablePaths, layout: str) -> tuple[int, bool, Skipped | None]:
        name, catalog, source = self._file.name, self._listing.catalog, self._source
        split, found, captioned, missed = split_of(name, self._listing.patterns), 0, False, None
        for where, row in rows:
            text = row.pop(column, None)
            embeddings = row.pop(column_name(source.embeddings), None) if source.embeddings else None
            try:
                if not isinstance(text, str) or not text.strip():
                    text = f"{name}, {where}"
                    raise Unusable(f"without a `{column}`")
                number = paths.find(text)
            except Unusable as error:
                item = Skipped(source=normal_path(text)[:1000], reason=f"listed in {name}, but {error}")
                missed = missed or item
                catalog.skip(item)
                continue
            self.has_begun = self._needed
            captions = take_captions(row, source, f"{name}, {where}", needed=self._needed)
            found, captioned = found + 1, captioned or bool(captions) or embeddings is not None
            if isinstance(embeddings, str):  # the path of a file
                with contextlib.suppress(Unusable):
                    embeddings = catalog.file(paths.find(embeddings))
            catalog.claim(number, Claim(name, layout, captions, other_columns(row), split, embeddings))
        return found, captioned, missed


def _texts(rows: Iterable[Row], column: str) -> Iterator[str]:
    return (row[column] for row in rows if isinstance(row.get(column), str))


def _is_url(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower().startswith(("http://", "https://"))
