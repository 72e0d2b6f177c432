"""Reads the examples of one unit: their image bytes, captions and other columns."""

import hashlib
import itertools
import posixpath
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from schemas.config.data import Source
from schemas.records.prepared import Skipped, Split
from schemas.text_files import WrongEncoding, decode_text
from workers.data import limits
from workers.data.captions import captions_in_file
from workers.data.limits import SEE_ENCODING, UnusableExample
from workers.data.sources.columns import Cell, Row, caption_columns, column_name, other_columns, take_captions
from workers.data.sources.entries import Entry, Unit, entry_for
from workers.data.sources.files import IMAGE_SUFFIXES, TEXT_SUFFIXES, File, key_of
from workers.data.sources.pairing import ending_of, is_embedding, is_mask, pair_in_tar, sidecars_among
from workers.data.sources.parquet import image_column, open_parquet, parquet_rows
from workers.data.sources.reader import Reader
from workers.data.sources.splits import Patterns, caption_from_name, split_in_column, split_of
from workers.data.sources.table_files import as_row, parse_json
from workers.data.sources.table_paths import OUTSIDE, normalize_path

NO_CAPTION = "no caption"
NO_EMBEDDINGS = "no embeddings"

_REMOTE_READ_CONCURRENCY = 16


@dataclass(frozen=True)
class ReadOptions:
    source: Source
    captioned: bool  # whether the run needs captions
    splits: bool = True  # whether names such as `val` and `test` select a split
    root: str = ""
    patterns: Patterns = ()
    train_classes: tuple[str, ...] = ()
    only_test: bool = False  # reads only the test split, and treats the other examples as the test split instead

    @property
    def needs_caption_files(self) -> bool:
        return self.captioned and self.source.captions == "auto"


class Example(NamedTuple):
    """One example as it was read from its source, before its image is decoded."""

    source: str
    identity: str  # decides whether it is held out with `split_by: path`
    stamp: str  # changes when its image does
    split: Split
    image: bytes | None = None  # None if the caller did not want it
    captions: Sequence[str] = ()
    columns: Row = {}
    embeddings: Any = None


class UnitReader:
    """Reads the examples of a unit. An image file is read only if `wants_image` accepts its stamp."""

    def __init__(self, rules: ReadOptions, reader: Reader, wants_image: Callable[[str], bool] = lambda _: True) -> None:
        self._rules = rules
        self._source = rules.source
        self._reader = reader
        self._wants_image = wants_image

    def examples(self, unit: Unit) -> Iterator[Example | Skipped]:
        yield from (Skipped(source=source, reason=reason) for source, reason in unit.skipped)
        if unit.shard and unit.shard.suffix == "parquet":
            yield from self._from_parquet(unit, unit.shard)
        elif unit.shard:
            members = list(self._reader.members(unit.shard, f"{unit.shard.name}/", download=True))
            for found in tar_entries(unit.shard, members, self._rules):
                yield found if isinstance(found, Skipped) else self._from_entry(found)
        elif unit.entries and unit.entries[0].image.volume:
            with ThreadPoolExecutor(_REMOTE_READ_CONCURRENCY) as pool:
                for first in range(0, len(unit.entries), 4 * _REMOTE_READ_CONCURRENCY):
                    yield from pool.map(self._from_entry, unit.entries[first : first + 4 * _REMOTE_READ_CONCURRENCY])
        else:
            yield from map(self._from_entry, unit.entries)

    def _from_entry(self, entry: Entry) -> Example | Skipped:
        file = entry.image
        example = Example(file.name, entry.identity, f"{file.name}:{file.size}:{file.stamp}", entry.split)
        is_test = entry.split == "test" and self._rules.splits and not self._rules.only_test
        try:
            if not is_test:
                if isinstance(found := self._with_sidecars(example, entry), Skipped):
                    return found
                example = self._completed(found, file.name)
            if not self._wants_image(example.stamp) or (example.split == "test" and self._rules.only_test):
                return example
            return example._replace(image=self._reader.read(file, limits.MAX_IMAGE_BYTES))
        except UnusableExample as error:
            return example if is_test else Skipped(source=file.name, reason=str(error))

    def _with_sidecars(self, example: Example, entry: Entry) -> Example | Skipped:
        lines: dict[str, list[str]] = {}
        row: Row = {}
        embeddings = entry.embeddings
        problem = None
        for file in entry.sidecars:
            try:
                if is_embedding(file, self._source):
                    embeddings = file
                    continue
                text = decode_text(self._reader.read(file, limits.MAX_SIDECAR_BYTES), self._source.encoding)
                if file.suffix in TEXT_SUFFIXES:
                    lines[ending_of(file)] = captions_in_file(text, file.name, self._meaning_of_lines(entry, file))
                elif file.suffix == "cls":
                    row["cls"] = Cell(text)
                else:
                    row |= _json_row(text)
            except UnusableExample as error:
                problem = Skipped(source=entry.image.name, reason=f"its .{file.suffix} file: {error}")
            except WrongEncoding as error:
                problem = Skipped(source=file.name, reason=f"{error} {SEE_ENCODING}")
        if self._source.embeddings and embeddings is None:
            embeddings = row.pop(column_name(self._source.embeddings), None)
        if isinstance(embeddings, File):
            embeddings = self._reader.read(embeddings, limits.MAX_IMAGE_BYTES)

        if self._source.caption_column:  # it may name an ending as well as a key
            row |= {column_name(ending): texts for ending, texts in lines.items()}
            written = []
        else:
            written = list(dict.fromkeys(line for texts in lines.values() for line in texts))
        needed = self._rules.needs_caption_files and not (written or entry.captions)
        in_json = take_captions(row, self._source, f"the JSON of {entry.image.name}", needed=needed) if row else []
        if problem and needed and not in_json:
            return problem
        columns = other_columns(row) | entry.columns
        return example._replace(captions=entry.captions or written or in_json, columns=columns, embeddings=embeddings)

    def _meaning_of_lines(self, entry: Entry, file: File) -> str:
        """Returns `data.caption_lines`, but never "ask" for a file whose captions are not trained on."""
        source = self._source
        is_named = not source.caption_column or caption_columns([column_name(ending_of(file))], source)
        is_used = self._rules.needs_caption_files and is_named and not (entry.captions or source.embeddings)
        return source.caption_lines if is_used or source.caption_lines != "ask" else "whole"

    def _completed(self, example: Example, name: str) -> Example:
        source, rules = self._source, self._rules
        captions = example.captions
        if source.captions != "auto":
            captions = caption_from_name(name, source.captions, rules.train_classes)
        split = (split_in_column(example.columns.get("split")) or example.split) if rules.splits else ""
        if rules.only_test:
            split = "" if split == "test" else "test"
        limit = limits.MAX_CAPTION_CHARACTERS
        if any(len(caption) > limit for caption in captions):
            if rules.captioned:
                raise UnusableExample(f"a caption is longer than the limit of {limit:,} characters")
            captions = []
        lacking = example.embeddings is None if source.embeddings else not captions
        if rules.captioned and lacking and not source.keep_uncaptioned and split != "test":
            raise UnusableExample(NO_EMBEDDINGS if source.embeddings else NO_CAPTION)
        return example._replace(split=split, captions=captions)

    def _from_parquet(self, unit: Unit, file: File) -> Iterator[Example | Skipped]:
        number = unit.first_row
        try:
            with open_parquet(file, self._reader) as opened:
                column = image_column(opened.schema_arrow, self._source, file) or ""
                for row in parquet_rows(opened, unit.row_groups):
                    yield self._from_row(file, number, row.pop(column), row)
                    number += 1
        except UnusableExample as error:
            lost = range(number, unit.first_row + unit.rows)
            yield from (Skipped(source=f"{file.name}#{row}", reason=str(error)) for row in lost)

    def _from_row(self, file: File, number: int, image: Any, row: Row) -> Example | Skipped:
        data, path = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
        path = normalize_path(path) if isinstance(path, str) else ""
        label = f"{file.name}#{number}" + (f"/{path}" if path else "")
        embeddings = row.pop(column_name(self._source.embeddings), None) if self._source.embeddings else None
        where = f"{file.name}, row {number}"
        captions = take_captions(row, self._source, where, needed=self._rules.needs_caption_files)
        try:
            if data is None and path:
                data = self._reader.read(self._pointed_to(file, path), limits.MAX_IMAGE_BYTES)
            if not isinstance(data, bytes):
                raise UnusableExample("no image in its row" + (f" ({row['status']})" if row.get("status") else ""))
            # A row is identified by its image, since parquet files are renumbered when rows are added.
            contents = hashlib.sha256(data).hexdigest()[:32]
            split = split_of(file.name, self._rules.patterns)
            example = Example(label, contents, contents, split, data, captions, other_columns(row), embeddings)
            return self._completed(example, path)
        except UnusableExample as error:
            return Skipped(source=label, reason=str(error))

    def _pointed_to(self, file: File, path: str) -> File:
        if file.member:
            raise UnusableExample("its row has only a path; unpack the archive")
        volume = self._reader.volume(file.volume)
        root = self._rules.root.rstrip("/") + "/"
        folder = posixpath.dirname(file.path)
        starts = [folder, f"{folder}/images", root, f"{root}images"]
        if self._source.images:
            starts.insert(0, posixpath.join(root, self._source.images))
        for start in starts:
            full = posixpath.normpath(posixpath.join(start, path))
            is_allowed = full.startswith((root, starts[0] + "/")) or self._source.allow_outside
            if stat := volume.stat(full):
                if not is_allowed:
                    raise UnusableExample(OUTSIDE)
                return File(path, file.volume, full, stat.size, stat.stamp)
        raise UnusableExample("its row has only a path, which was not found")


def _json_row(text: str) -> Row:
    try:
        parsed = parse_json(text)
    except (ValueError, RecursionError):
        raise UnusableExample("not valid JSON") from None
    if isinstance(parsed, str):
        return {"caption": parsed}
    return as_row(parsed) if isinstance(parsed, dict) else {}


def tar_entries(tar: File, members: Sequence[File | Skipped], rules: ReadOptions) -> Iterator[Entry | Skipped]:
    yield from (member for member in members if isinstance(member, Skipped))
    files = sorted((m for m in members if isinstance(m, File)), key=lambda file: (key_of(file.name), file.name))
    paths = [f"/{file.name}".rpartition(".")[0].lower() for file in files if file.suffix in IMAGE_SUFFIXES]
    stems = {*paths, *(path.split("/", depth)[-1] for path in paths for depth in range(1, path.count("/")))}
    for key, grouped in itertools.groupby(files, key=lambda file: key_of(file.name)):
        group = list(grouped)
        sidecars = sidecars_among(group, rules.source)
        images = [file for file in group if file.suffix in IMAGE_SUFFIXES]
        if sidecars and not images:  # a file of another kind may be the image, which decoding will tell
            images = [file for file in group if file not in sidecars][:1]
            if not images:
                yield Skipped(source=key, reason="no image in its sample")
        for image, own in pair_in_tar(images, sidecars, rules.source):
            if own or not is_mask(image.name, stems.__contains__):
                yield entry_for(image, own, [tar.name], rules.patterns)
