"""Archives and parquet files: which are opened like folders, and which are units of work of their own."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from schemas.errors import UsageError, suggest
from schemas.prepared import Skipped
from workers.data.limits import Unusable
from workers.data.sources.columns import caption_columns, column_name, some
from workers.data.sources.entries import Unit
from workers.data.sources.examples import Rules, tar_entries
from workers.data.sources.files import (
    ARCHIVE_SUFFIXES,
    IMAGE_SUFFIXES,
    TABLE_SUFFIXES,
    TAR_SUFFIXES,
    File,
    key_of,
)
from workers.data.sources.listing import Listing
from workers.data.sources.parquet import image_column, open_parquet
from workers.data.sources.reader import Reader
from workers.data.sources.skips import NoCaptions
from workers.data.sources.tables import TABLE_LAYOUTS, may_be_table

_UNIT_ROWS = 1024
_UNIT_BYTES = 2**27


@dataclass
class Shards:
    opened: set[str] = field(default_factory=set)
    """The archives whose members are in the catalog."""
    tars: list[Unit] = field(default_factory=list)
    parquet: list[Unit] = field(default_factory=list)
    parquet_tables: list[File] = field(default_factory=list)
    """Those without images."""
    notes: list[str] = field(default_factory=list)


def find_shards(listing: Listing, rules: Rules) -> Shards:
    catalog, found = listing.catalog, Shards()
    suffixes, loose = catalog.suffixes(), catalog.mark()
    # Beside a named table, an archive may hold its images. Beside named images, it is not meant.
    named_images = listing.named_files and not IMAGE_SUFFIXES.isdisjoint(catalog.suffixes(chosen=True))
    archives = list(catalog.files(ARCHIVE_SUFFIXES, chosen=named_images))
    tars = [file for file in archives if file.suffix in TAR_SUFFIXES]
    if len(tars) > 1 and (streamed := _as_webdataset(tars, listing, rules)):
        found.tars, archives = streamed, [file for file in archives if file.suffix == "zip"]

    chosen = set(catalog.files(ARCHIVE_SUFFIXES, chosen=True))
    for archive in archives:
        mark, skipped = catalog.mark(), []
        is_lone = listing.lone_archive and not archive.name.startswith("../")
        for member in listing.reader.members(archive, "" if is_lone else f"{archive.name}/"):
            if isinstance(member, Skipped):
                skipped.append(member)
            elif member.suffix in ARCHIVE_SUFFIXES:
                skipped.append(Skipped(source=member.name, reason="an archive within an archive; unpack the outer one"))
            else:
                catalog.add(member, chosen=archive in chosen)
        if not IMAGE_SUFFIXES.isdisjoint(suffixes) and catalog.repeats_loose(mark, loose, IMAGE_SUFFIXES):
            catalog.drop_since(mark)
            found.notes.append(f"Left out {archive.name}, whose images are there unpacked.")
            continue
        found.opened.add(archive.name)
        for item in skipped:
            catalog.skip(item)

    beside_tars = {key_of(tar.name) for tar in tars}  # img2dataset's, which only repeat what the tars hold
    named_parquet = listing.named_files and "parquet" in catalog.suffixes(chosen=True)
    parquets = [f for f in catalog.files(["parquet"], chosen=named_parquet) if key_of(f.name) not in beside_tars]
    beside = "" if IMAGE_SUFFIXES.isdisjoint(suffixes) else listing.fingerprint
    with ThreadPoolExecutor(16) as pool:
        for file, units in zip(parquets, pool.map(lambda f: _parquet_units(f, listing, rules), parquets), strict=True):
            if isinstance(units, Skipped):
                catalog.skip(units)
            elif units is None:
                found.parquet_tables.append(file)
            elif named_parquet or not listing.named_files:
                found.parquet += [unit._replace(beside=beside) for unit in units]
    return found


def _as_webdataset(tars: list[File], listing: Listing, rules: Rules) -> list[Unit]:
    """Nothing if tables go with them, which takes a list of all of their members."""
    if rules.source.layout in TABLE_LAYOUTS:
        return []
    with Reader(listing.reader.workplace) as reader:
        for tar in tars[:3]:
            members = [m for m in reader.members(tar, f"{tar.name}/", download=True) if isinstance(m, File)]
            if members:
                break
    entries = list(tar_entries(tar, members, rules.source))
    images = {key_of(entry.image.name) for entry in entries}
    inner = [
        file for file in members if file.suffix in {"parquet", *TABLE_SUFFIXES} and key_of(file.name) not in images
    ]
    outer = listing.catalog.unaccompanied(TABLE_SUFFIXES, IMAGE_SUFFIXES)
    has_sidecars = any(entry.sidecars for entry in entries)
    if rules.source.layout == "auto" and not has_sidecars and any(map(may_be_table, inner + outer)):
        return []
    density = len(entries) / max(tar.size, 1)
    return [Unit(file.name, file.name, max(round(density * file.size), 1), shard=file) for file in tars]


def _parquet_units(file: File, listing: Listing, rules: Rules) -> list[Unit] | Skipped | None:
    try:
        with open_parquet(file, listing.reader) as opened:
            column = image_column(opened.schema_arrow, rules.source, file)
            if column is None:
                return None
            _check_columns(file, [column_name(name) for name in opened.schema_arrow.names], rules)
            groups = [opened.metadata.row_group(number) for number in range(opened.num_row_groups)]
    except Unusable as error:
        return Skipped(source=file.name, reason=str(error))
    return list(_in_units(file, groups))


def _check_columns(file: File, names: list[str], rules: Rules) -> None:
    source, listed = rules.source, some((f"`{name}`" for name in names), 8)
    if source.embeddings and (wanted := column_name(source.embeddings)) not in names:
        raise UsageError(f"data.embeddings: {file.name} has no column `{wanted}`. {suggest(wanted, names)}")
    if rules.needs_caption_files and not source.embeddings and not caption_columns(names, source):
        raise NoCaptions(
            f"data.caption_column: {file.name} has no captions; its columns are {listed}. "
            "Name the right one, or train with `text: null`.",
            near_miss=bool(source.caption_column),
        )


def _in_units(file: File, groups: list[Any]) -> Iterator[Unit]:
    numbers: list[int] = []
    first = rows = size = 0
    for number, group in enumerate(groups):
        numbers.append(number)
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if rows >= _UNIT_ROWS or size >= _UNIT_BYTES or number == len(groups) - 1:
            yield Unit(file.name, file.name, rows, shard=file, row_groups=numbers, first_row=first)
            numbers, first, rows, size = [], first + rows, 0, 0
