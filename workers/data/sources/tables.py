"""Reads a source's caption tables, and records their rows in the catalog as annotations of the images."""

import contextlib
import functools
import itertools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from schemas.errors import UsageError, some, suggest
from schemas.records.prepared import Skipped
from schemas.text_files import WrongEncoding
from workers.data.captions import captions_in_cell
from workers.data.limits import ENCODING_REMEDY, SEE_ENCODING, UnusableExample
from workers.data.sources.catalog import Annotation
from workers.data.sources.columns import IMAGE_COLUMNS, Row, caption_columns, column_name, other_columns, take_captions
from workers.data.sources.files import IMAGE_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES, File, suffix_of
from workers.data.sources.listing import Listing
from workers.data.sources.parquet import open_parquet, parquet_rows
from workers.data.sources.splits import split_of
from workers.data.sources.table_files import BadTable, Rows, delimited_rows, json_lines_rows, json_rows
from workers.data.sources.table_paths import TablePaths, normalize_path

TABLE_LAYOUTS = ("imagefolder", "table", "kohya", "coco")

_FIRST_ROWS = 100
# These match COCO's other annotations, img2dataset's statistics, and Flickr8k's lemmatised captions.
_NOT_CAPTIONS = re.compile(r"((instances|person_keypoints|panoptic|stuff|image_info)_.*|.*_stats)\.json|.*\.lemma\..*")
_TEXT_TABLE = re.compile(r"(^|[._-])(captions|metadata|tokens?)\.txt$")


@dataclass(frozen=True)
class TableResult:
    name: str
    layout: str = ""  # empty if no row led to an image
    captioned: bool = False
    remark: str = ""  # why it gave no captions
    lists_urls: bool = False


def suggests_captions(name: str) -> bool:
    return bool(re.search(r"meta|caption|annotation|prompt", posixpath.basename(name).lower()))


def may_be_table(file: File) -> bool:
    own = posixpath.basename(file.name).lower()
    return not _NOT_CAPTIONS.fullmatch(own) and (file.suffix != "txt" or bool(_TEXT_TABLE.search(own)))


def named_tables(listing: Listing) -> list[File]:
    """Returns the tables that `data.path` names, if it names nothing else. They then decide which images are used."""
    chosen = listing.catalog.suffixes(chosen=True).keys()
    if not listing.named_files or not chosen <= {"parquet", "txt", *TABLE_SUFFIXES}:
        return []
    return list(listing.catalog.files(chosen, chosen=True))


def read_tables(
    listing: Listing, image_suffixes: set[str], parquet_tables: list[File], *, needed: bool
) -> list[TableResult]:
    """Reads the tables that `data.path` names or, if it names none, every file that may be a table."""
    if listing.source.layout not in ("auto", *TABLE_LAYOUTS):
        return []
    if named := named_tables(listing):
        files = [file for file in named if file.suffix != "parquet" or file in parquet_tables]
    else:
        catalog = listing.catalog
        files = [*catalog.unaccompanied(["json", "txt"], image_suffixes), *catalog.files(TABLE_SUFFIXES - {"json"})]
        files = sorted([*filter(may_be_table, files), *parquet_tables])
    return [_read_table(file, listing, named=bool(named), needed=needed) for file in files]


def _read_table(file: File, listing: Listing, *, named: bool, needed: bool) -> TableResult:
    """Reads a table. Raises if it is unreadable and the user `named` it, or it seems to hold `needed` captions."""
    listing.catalog.index_names()
    reading = _TableReader(file, listing, needed)
    try:
        with _open(file, listing) as (shape, rows):
            table = reading.read(shape, itertools.islice(rows, listing.catalog.max_rows))
            listing.has_unread_rows |= bool(table.layout and next(rows, None))
            return table
    except WrongEncoding as error:
        with listing.reader.open(file) as opened:
            lists_images = re.search(rf"(?i)\.({'|'.join(IMAGE_SUFFIXES)})\b".encode(), opened.read(2**16))
        if named or lists_images or (needed and suggests_captions(file.name)):
            raise UsageError(f"data.encoding: in {listing.location(file.name)}, {error}. {ENCODING_REMEDY}.") from None
        return TableResult(file.name, remark=f"cannot be read: {error} {SEE_ENCODING}")
    except (BadTable, UnusableExample) as error:
        problem = str(error) if isinstance(error, BadTable) else f"{error}. Repair or remove it"
        if named or reading.has_begun or (needed and suggests_captions(file.name)):
            raise UsageError(f"data.path: cannot read {listing.location(file.name)}: {problem}.") from None
        return TableResult(file.name, remark=f"cannot be read: {problem}")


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
            yield None, json_lines_rows(opened, listing.source)
        else:
            yield None, delimited_rows(opened, listing.source, functools.partial(_names_an_image, listing))


def read_caption_folders(listing: Listing, image_suffixes: set[str]) -> list[TableResult]:
    """Pairs text/a/x.txt with images/a/x.jpg, by reading each folder without images like a table of such paths."""
    catalog = listing.catalog
    files = catalog.unaccompanied(TEXT_SUFFIXES, image_suffixes)
    counts = catalog.suffixes()
    if listing.source.layout not in ("auto", "sidecar") or not 0 < len(files) == sum(counts[s] for s in TEXT_SUFFIXES):
        return []  # this layout needs text files, none of which lies beside its image
    folders: dict[str, list[File]] = {}
    results = {}
    catalog.index_names()
    for parent, inside in itertools.groupby(files, key=lambda file: posixpath.dirname(file.name)):
        ancestors = itertools.accumulate(parent.split("/"), posixpath.join)
        if top := next((folder for folder in ancestors if not catalog.has_images_in(folder)), ""):
            folders.setdefault(top, []).extend(inside)
    for top, texts in folders.items():
        stems = [file.name.removeprefix(f"{top}/").rpartition(".")[0] for file in texts]
        paths = TablePaths(texts[0]._replace(name=top), listing, stems)
        for file, stem in zip(texts, stems, strict=True):
            with contextlib.suppress(UnusableExample):
                catalog.annotate(paths.find(stem), Annotation(f"{top}/", "sidecar", [], {}, "", caption_file=file))
                results[top] = TableResult(f"{top}/", "sidecar", captioned=True)
    return list(results.values())


def _names_an_image(listing: Listing, text: str) -> bool:
    own = posixpath.basename(normalize_path(text))
    return suffix_of(own) in IMAGE_SUFFIXES and bool(listing.catalog.ending_in(own))


@dataclass
class _TableReader:
    file: File
    listing: Listing
    needed: bool
    has_begun: bool = False

    def read(self, shape: str | None, rows: Rows) -> TableResult:
        name = self.file.name
        head = list(itertools.islice(rows, _FIRST_ROWS))
        first = [row for _, row in head]
        columns = list(dict.fromkeys(column for row in first for column in row if column))
        listed = some((f"`{column}`" for column in columns), 8)
        column = self._image_column(first, columns)
        if column is None:
            if any(_is_url(value) for row in first for value in row.values()):
                return TableResult(name, remark="lists URLs", lists_urls=True)
            lacks = f"has no column that names an image (it has {listed}; see `data.image_column`)"
            return TableResult(name, remark=lacks if columns else "has no rows")

        is_metadata = posixpath.basename(name).lower().startswith("metadata.")
        layout = "kohya" if column == "image_path" and self.file.suffix == "jsonl" else "table"
        layout = shape or ("imagefolder" if is_metadata and layout == "table" else layout)
        if self.listing.source.layout not in ("auto", layout):
            return TableResult(name, remark=f"has the layout `{layout}`")
        lists_urls = all(_is_url(row.get(column)) for row in first)
        with _open(self.file, self.listing) as (_, again):  # seldom read far
            rows_again = (row for _, row in itertools.islice(again, self.listing.catalog.max_rows))
            paths = TablePaths(self.file, self.listing, _texts(rows_again, column))
        found, captioned, missed = self._annotate(itertools.chain(head, rows), column, paths, layout)
        if not found:
            self.listing.catalog.unskip(f"listed in {name}, ")
            remark = f"leads to no image ({missed}; see `data.images`)" if missed else ""
            return TableResult(name, remark=remark, lists_urls=lists_urls)
        lacks = f"has no captions (it has {listed}; see `data.caption_column`)"
        return TableResult(name, layout, captioned, remark=lacks if self.needed and not captioned else "")

    def _image_column(self, first: list[Row], columns: list[str]) -> str | None:
        name, source = self.file.name, self.listing.source
        if source.image_column:
            wanted = column_name(source.image_column)
            if wanted not in columns and caption_columns(columns, source) and suggests_captions(name):
                raise UsageError(f"data.image_column: {name} has no column `{wanted}`. {suggest(wanted, columns)}")
            return wanted if wanted in columns else None
        has_urls = {column for column in columns if any(map(_is_url, _texts(first, column)))}
        others = [c for c in columns if c not in has_urls and not caption_columns([c], source)]
        paths = {column: list(map(normalize_path, _texts(first, column))) for column in columns}

        def mostly(test: Callable[[str], object]) -> list[str]:
            return [c for c in others if 2 * sum(bool(test(path)) for path in paths[c]) > len(paths[c])]

        usual = [c for c in IMAGE_COLUMNS if c in columns]
        naming = mostly(lambda path: suffix_of(path) in IMAGE_SUFFIXES)
        # Beside URLs, the names without an ending are img2dataset's keys, and its files have their own captions.
        best = [c for c in usual if c in naming] or naming or usual
        best = best or ([] if has_urls else mostly(self.listing.catalog.ending_in))
        fullest = max(best, key=lambda column: sum(map(len, paths[column])), default=None)
        pairs = (pair for column in best for pair in zip(paths[fullest or column], paths[column], strict=False))
        if not all(f"/{whole}".endswith(f"/{end}") for whole, end in pairs):
            names = " and ".join(f"`{column}`" for column in best)
            raise UsageError(f"data.image_column: {name} names images in {names}. Name one.")
        return fullest

    def _annotate(self, rows: Rows, column: str, paths: TablePaths, layout: str) -> tuple[bool, bool, str]:
        """Annotates the images. Returns whether any was found, whether any has a caption, and the first failure."""
        name, catalog, source = self.file.name, self.listing.catalog, self.listing.source
        split = split_of(name, self.listing.patterns)
        found = captioned = False
        missed = ""
        for where, row in rows:
            text = _path_in(row.pop(column, None))
            if not catalog.would_list(text):
                continue
            embeddings = row.pop(column_name(source.embeddings), None) if source.embeddings else None
            try:
                if not text:
                    text = f"{name}, {where}"
                    raise UnusableExample(f"without one path in `{column}`")
                number = paths.find(text)
            except UnusableExample as error:
                item = Skipped(source=normalize_path(text)[:1000], reason=f"listed in {name}, but {error}")
                missed = missed or f"{item.source}: {error}"
                catalog.skip(item)
                continue
            self.has_begun = self.needed
            captions = take_captions(row, source, f"{name}, {where}", needed=self.needed)
            if layout == "kohya" and not source.caption_column and (tags := captions_in_cell(row.get("tags"), "utf-8")):
                captions = [", ".join([caption, *tags]) for caption in captions] or [", ".join(tags)]
            found = True
            captioned = captioned or bool(captions) or embeddings is not None
            if isinstance(embeddings, str):  # the path of a file
                with contextlib.suppress(UnusableExample):
                    embeddings = catalog.file(paths.find(embeddings))
            catalog.annotate(number, Annotation(name, layout, captions, other_columns(row), split, embeddings))
        return found, captioned, missed


def _texts(rows: Iterable[Row], column: str) -> Iterator[str]:
    return filter(None, (_path_in(row.get(column)) for row in rows))


def _path_in(value: object) -> str:
    path = value[0] if isinstance(value, list) and len(value) == 1 else value  # as in ShareGPT's `images`
    return path.strip() if isinstance(path, str) else ""


def _is_url(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower().startswith(("http://", "https://"))
