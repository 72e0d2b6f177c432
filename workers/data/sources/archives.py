"""Decides which archives and parquet files are opened like folders, and which are units of work of their own."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from schemas.errors import UsageError, some, suggest
from schemas.records.prepared import Skipped
from workers.data.limits import UnusableExample
from workers.data.sources.columns import caption_columns, column_name
from workers.data.sources.entries import Entry, Unit
from workers.data.sources.examples import ReadOptions, tar_entries
from workers.data.sources.files import ARCHIVE_SUFFIXES, IMAGE_SUFFIXES, TABLE_SUFFIXES, TAR_SUFFIXES, File, key_of
from workers.data.sources.listing import Listing
from workers.data.sources.parquet import image_column, is_self_contained, open_parquet
from workers.data.sources.reader import Reader
from workers.data.sources.skips import NoCaptions
from workers.data.sources.tables import TABLE_LAYOUTS, may_be_table, suggests_captions

_FEW_TARS = 4
_LARGE_TAR = 2**30
_UNIT_ROWS = 1024
_UNIT_BYTES = 2**27


@dataclass
class SourceShards:
    """The archives and parquet files of a source. The members of the `opened` archives are in the catalog."""

    opened: set[str] = field(default_factory=set)
    tars: list[Unit] = field(default_factory=list)
    parquet: list[Unit] = field(default_factory=list)
    parquet_tables: list[File] = field(default_factory=list)  # parquet files without images
    files: int = 0  # the number of tars, and of parquet files with images
    notes: list[str] = field(default_factory=list)


def find_shards(listing: Listing, rules: ReadOptions) -> SourceShards:
    catalog = listing.catalog
    found = SourceShards()
    has_loose = not IMAGE_SUFFIXES.isdisjoint(catalog.suffixes())
    # An archive beside a table that `data.path` names may hold its images. One beside named images is ignored.
    named_images = listing.named_files and not IMAGE_SUFFIXES.isdisjoint(catalog.suffixes(chosen=True))
    archives = list(catalog.files(ARCHIVE_SUFFIXES, chosen=named_images))
    tars = [file for file in archives if file.suffix in TAR_SUFFIXES]
    # Streaming a few large tars would keep only as many cores busy.
    are_few_and_large = len(tars) <= _FEW_TARS and any(tar.size > _LARGE_TAR for tar in tars)
    if len(tars) > 1 and not are_few_and_large and (streamed := _as_webdataset(tars, listing, rules, found.notes)):
        found.tars = streamed
        archives = [file for file in archives if file.suffix == "zip"]

    chosen = set(catalog.files(ARCHIVE_SUFFIXES, chosen=True))
    if has_loose and archives:
        catalog.index_names()
    for archive in archives:
        if _open_like_a_folder(archive, listing, chosen=archive in chosen):
            found.opened.add(archive.name)
        else:
            found.notes.append(f"Left out {archive.name}, whose images are there unpacked.")

    beside_tars = {key_of(tar.name) for tar in tars}  # img2dataset writes a redundant parquet file beside each tar
    found.files = len(tars)
    named_parquet = listing.named_files and "parquet" in catalog.suffixes(chosen=True)
    parquets = [f for f in catalog.files(["parquet"], chosen=named_parquet) if key_of(f.name) not in beside_tars]
    beside = listing.fingerprint if has_loose else ""
    with ThreadPoolExecutor(16) as pool:
        for file, units in zip(parquets, pool.map(lambda f: _parquet_units(f, listing, rules), parquets), strict=True):
            found.files += units is not None
            if isinstance(units, Skipped):
                catalog.skip(units)
            elif units is None:
                found.parquet_tables.append(file)
            elif named_parquet or not listing.named_files:
                found.parquet += [unit._replace(beside=beside) for unit in units]
    return found


def _open_like_a_folder(archive: File, listing: Listing, *, chosen: bool) -> bool:
    """Adds an archive's members to the catalog. Returns False instead if its images are there as loose files."""
    catalog = listing.catalog
    mark = catalog.mark()
    skipped = []
    images = unpacked = 0
    prefix = "" if listing.lone_archive and not archive.name.startswith("../") else f"{archive.name}/"
    for member in listing.reader.members(archive, prefix):
        if isinstance(member, Skipped):
            skipped.append(member)
        elif member.suffix in ARCHIVE_SUFFIXES:
            skipped.append(Skipped(source=member.name, reason="an archive within an archive; unpack the outer one"))
        else:
            catalog.add(member, chosen=chosen)
            if member.suffix in IMAGE_SUFFIXES:
                twins = catalog.ending_in(member.name.removeprefix(prefix))
                images += 1
                unpacked += any(catalog.file(number).size == member.size for number, _ in twins)
    if unpacked == images > 0:
        catalog.drop_since(mark)
        return False
    if unpacked:
        raise UsageError(
            f"data.path: {unpacked:,} of the {images:,} images in {archive.name} also lie unpacked in "
            f"{listing.source.path}. Point `data.path` at the archive or at the unpacked folder."
        )
    for item in skipped:
        catalog.skip(item)
    return True


def _as_webdataset(tars: list[File], listing: Listing, rules: ReadOptions, notes: list[str]) -> list[Unit]:
    """Returns a unit for each tar, or no units if there are caption tables, which need all members to be listed."""
    if rules.source.layout in TABLE_LAYOUTS:
        return []

    def look_into(tar: File) -> tuple[list[File], list[Entry]]:
        with Reader(listing.reader.worker_config) as reader:
            members = list(reader.members(tar, f"{tar.name}/", download=True))
        entries = [entry for entry in tar_entries(tar, members, rules) if isinstance(entry, Entry)]
        return [member for member in members if isinstance(member, File)], entries

    for tar in tars[:3]:
        members, entries = look_into(tar)
        if entries:
            break
    if rules.source.layout == "auto" and not any(entry.sidecars for entry in entries):
        suffixes = {"parquet", "txt", *TABLE_SUFFIXES}
        inner = [*members, *look_into(min(tars, key=lambda file: (not suggests_captions(file.name), file.size)))[0]]
        outer = listing.catalog.unaccompanied(suffixes, TAR_SUFFIXES)
        tables = (file for file in [*inner, *outer] if file.suffix in suffixes and may_be_table(file))
        if any(file.suffix != "parquet" or not is_self_contained(file, listing.reader) for file in tables):
            return []
    taken = {entry.image for entry in entries}
    if other := next((file for file in members if file.suffix in IMAGE_SUFFIXES and file not in taken), None):
        notes.append(f"Left out masks and further images, such as {other.name} (see `data.image_column`).")
    density = len(entries) / max(tar.size, 1)
    # All names of a tar's members sort between these two bounds, since "0" follows "/".
    return [Unit(f"{t.name}/", f"{t.name}0", max(round(density * t.size), 1), shard=t) for t in tars]


def _parquet_units(file: File, listing: Listing, rules: ReadOptions) -> list[Unit] | Skipped | None:
    try:
        with open_parquet(file, listing.reader) as opened:
            if image_column(opened.schema_arrow, rules.source, file) is None:
                return None
            _check_columns(file, [column_name(name) for name in opened.schema_arrow.names], rules)
            groups = [opened.metadata.row_group(number) for number in range(opened.num_row_groups)]
    except UnusableExample as error:
        return Skipped(source=file.name, reason=str(error))
    return list(_in_units(file, groups))


def _check_columns(file: File, names: list[str], rules: ReadOptions) -> None:
    source = rules.source
    listed = some((f"`{name}`" for name in names), 8)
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
        rows += group.num_rows
        size += group.total_byte_size
        if rows >= _UNIT_ROWS or size >= _UNIT_BYTES or number == len(groups) - 1:
            span = (f"{file.name}\1{row:012d}" for row in (first, first + rows - 1))
            yield Unit(next(span), next(span), rows, shard=file, row_groups=numbers, first_row=first)
            first += rows
            numbers = []
            rows = size = 0
