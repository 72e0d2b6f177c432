"""Detects a source's layout, divides it into units of work, and explains what it found or could not find."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from schemas.errors import UsageError, some
from schemas.records.prepared import SkipCount, Split
from workers.data.sources.archives import find_shards
from workers.data.sources.entries import Unit, in_units
from workers.data.sources.examples import ReadOptions, UnitReader
from workers.data.sources.files import IMAGE_SUFFIXES, METADATA_FILE, NOT_UTF8, TABLE_SUFFIXES, TEXT_SUFFIXES, File
from workers.data.sources.image_files import LooseImageStats, image_suffixes, loose_entries
from workers.data.sources.listing import Listing
from workers.data.sources.skips import NoCaptions, SkipCounter, check_shards, check_usable, describe_skipped
from workers.data.sources.splits import split_of, splits_beside_classes, training_patterns
from workers.data.sources.tables import TABLE_LAYOUTS, TableResult, read_caption_folders, read_tables, suggests_captions

_SKIPPED_PER_UNIT = 10_000

# A source is read by its splits, as one set whatever its names say, or as its test split alone.
Reading = Literal["splits", "whole", "test"]


@dataclass(frozen=True)
class Scan:
    """A source's layout and units of work. Its counts are those known before any image is read."""

    listing: Listing
    rules: ReadOptions
    layout: str
    notes: list[str]
    splits: Counter[Split]
    skipped: list[SkipCount]
    shards: list[Unit]
    shard_files: int

    def units(self) -> Iterator[Unit]:
        yield from self.shards or self.listing.catalog.units()
        skipped = self.listing.catalog.skipped()
        while several := list(itertools.islice(skipped, _SKIPPED_PER_UNIT)):
            yield Unit("", "", 0, skipped=several)

    def loaded(self, unit: Unit) -> Unit:
        """Returns the unit with the contents of those files that a task could not read quickly itself."""
        return unit._replace(carried=self.listing.reader.to_carry(unit.files()))

    def check_usable(self, usable: int, skipped: Sequence[SkipCount]) -> None:
        check_shards(self.rules.source, self.shard_files, skipped)
        check_usable(self.rules.source, usable, skipped)

    @property
    def examples(self) -> int:
        return self.splits.total() - self.splits["test"]


def scan(listing: Listing, *, captioned: bool, reading: Reading = "splits") -> Scan:
    source = listing.source
    rules = ReadOptions(source, captioned, root=listing.root)
    shards = find_shards(listing, rules)
    listing.patterns = training_patterns(listing.catalog.names_with("train"))
    images = listing.catalog.files(IMAGE_SUFFIXES) if source.captions == "folders" else ()
    doubtful = splits_beside_classes(file.name for file in images)
    classes = tuple(folder for folder in doubtful if split_of(posixpath.basename(folder)) == "train")
    rules = replace(rules, patterns=listing.patterns, train_classes=classes)
    if listing.images:
        listing.images = _images_folder(listing, listing.images)
    packed = {name: units for name, units in (("webdataset", shards.tars), ("parquet", shards.parquet)) if units}
    suffixes, unknown = image_suffixes(listing)
    needed = rules.needs_caption_files and not packed
    tables = [] if source.layout in packed else read_tables(listing, suffixes, shards.parquet_tables, needed=needed)
    if needed and not any(table.captioned for table in tables):
        tables += read_caption_folders(listing, suffixes)
    loose = LooseImageStats()
    if source.layout not in packed:
        for unit in in_units(loose_entries(listing, rules, shards.opened, suffixes, loose)):
            listing.catalog.add_unit(unit)

    layout = _choose_layout(rules, packed, loose)
    notes = list(shards.notes)
    splits, skips = loose.splits, loose.skips
    if units := packed.get(layout, []):
        if loose.splits:
            notes.append(f"Left out {loose.splits.total():,} loose images beside the shards.")
        splits, skips = Counter(), SkipCounter()
        for unit in units:
            splits[split_of(unit.shard.name if unit.shard else "", rules.patterns)] += unit.rows
    for item in listing.catalog.skipped():
        skips.add(*item)
    if not splits and not loose.uncaptioned:
        raise no_images(listing, tables, skips.counts())
    if not units:
        if rules.needs_caption_files and not loose.layouts:
            error = no_captions(listing, tables, unknown)
            if error.near_miss or not listing.source.keep_uncaptioned:
                raise error
        notes += notes_on(listing, tables, unknown, loose)
    notes += [f"{name} is read as a split. For a class, put `_` before it." for name in doubtful if name not in classes]
    is_all_held_out = not (splits[""] or splits["train"])
    if reading == "test":  # a column may name the split, so the count is only known once it is read
        rules = replace(rules, only_test=True)
        splits = Counter({"": splits["test"] or splits.total()})
    elif reading == "whole" or (is_all_held_out and listing.named_files):  # a file that the user names is wanted
        rules = replace(rules, splits=False)
        splits = Counter({"": splits.total()})
    elif is_all_held_out and splits and not loose.uncaptioned:
        raise all_held_out(listing, tables)
    layout = layout if source.captions == "auto" else source.captions
    found = Scan(listing, rules, layout, notes, splits, skips.counts(), units, shards.files)
    _try_first_examples(found)
    return found


def _images_folder(listing: Listing, images: str) -> str:
    """Finds the folder that `data.images` names, which may lie below an archive's top-level folder."""
    pattern = re.compile(rf"(^|.*?/){re.escape(images)}(?=/)")
    matches = (pattern.match(file.name) for file in listing.catalog.files(IMAGE_SUFFIXES))
    if match := next(filter(None, matches), None):
        return match[0]
    if listing.catalog.suffixes().keys() <= {"parquet"}:  # its rows point into a folder that was not listed
        return images
    raise UsageError(
        f"data.images: there are no images in {listing.source.images}. "
        "Give their folder, relative to the config file or to the data."
    )


def _choose_layout(rules: ReadOptions, packed: dict[str, list[Unit]], loose: LooseImageStats) -> str:
    source = rules.source
    own = loose.layouts.most_common(1)[0][0] if loose.layouts else "images"
    own = next((layout for layout in TABLE_LAYOUTS if layout in loose.layouts), own)
    own = "webdataset" if own == "sidecar" and loose.in_tars else own
    if source.layout != "auto":
        fits_loose = loose.splits and source.layout in ("images", "sidecar", "webdataset")
        is_there = fits_loose or source.layout in (*packed, own)
        if not is_there and (packed or source.layout in ("parquet", "webdataset")):
            seen = f"It looks like {' or '.join(f'`{name}`' for name in packed)}" if packed else "Remove the key"
            raise UsageError(f"data.layout: there are no `{source.layout}` data in {source.path}. {seen}.")
        return source.layout
    candidates = {name: f"such as {units[0].shard and units[0].shard.name}" for name, units in packed.items()}
    in_shards = sum(unit.rows for units in packed.values() for unit in units)
    # A few pictures beside shards illustrate a README, or are what their rows point to.
    if loose.layouts or (loose.splits.total() > in_shards and not rules.needs_caption_files) or not packed:
        candidates[own] = f"{loose.splits.total():,} loose images"
    if len(candidates) > 1:
        found = " and ".join(f"`{name}` ({what})" for name, what in candidates.items())
        raise UsageError(f"data.layout: {source.path} holds {found}. Name one, or point `data.path` at it.")
    return next(iter(candidates))


def _try_first_examples(found: Scan) -> None:
    """Reads a few examples, so that ambiguous columns raise an error before anything is written."""
    unit = next(found.units(), None)
    if unit and (unit.entries or unit.row_groups):
        reader = UnitReader(found.rules, found.listing.reader, wants_image=lambda _: False)
        list(itertools.islice(reader.examples(unit._replace(entries=unit.entries[:8])), 8))


_SPLIT_LIST = re.compile(r"(^|[/._])test(images|_split|_list)?\.txt$", re.IGNORECASE)


def notes_on(listing: Listing, tables: list[TableResult], unknown: Counter[str], loose: LooseImageStats) -> list[str]:
    notes = []
    if names := some(table.name for table in tables if table.captioned):
        notes.append(f"Captions from {names}.")
    notes += [f"{table.name} {table.remark}." for table in tables if table.remark and suggests_captions(table.name)][:5]
    if unknown:
        kinds = (f"{count:,} {'.' + end if end else 'without an ending'}" for end, count in unknown.most_common())
        notes.append(f"Ignored files of other kinds: {some(kinds, 5)}.")
    if loose.masks:
        notes.append(f"Masks are no examples: left out {len(loose.masks):,}, such as {loose.masks[0]}.")
    if tables and (name := next(listing.catalog.names_with(NOT_UTF8), None)):
        notes.append(f"No table can list a name that is not UTF-8, such as {name}. Rename it.")
    if name := next(filter(_SPLIT_LIST.search, listing.catalog.names_with("test%.txt")), None):
        notes.append(f"{name} is not read. Name splits in folders or a `split` column.")
    if loose.passed_over:
        notes.append(f"Each sample gives one image. Ignored: {some(loose.passed_over)} (see `data.image_column`).")
    if loose.repeats:
        notes.append(f"Numbers as in `{loose.repeats}` repeat nothing here. Weight folders in `data.sources`.")
    return notes


def no_images(listing: Listing, tables: list[TableResult], skipped: list[SkipCount]) -> UsageError:
    where = listing.source.path
    if urls := next((table for table in tables if table.lists_urls), None):
        return UsageError(
            f"data.path: {listing.location(urls.name)} lists URLs, and holds no pixels. Download the images with "
            "img2dataset, and point `data.path` at its output."
        )
    names = [file.name for file in listing.catalog.files(listing.catalog.suffixes(), limit=4)]
    seen = f"It holds {', '.join(names[:3])}" if names else "It is empty"
    if len(names) > 3:
        seen += " and more"
    if remarks := [f"{table.name} {table.remark}" for table in tables if table.remark]:
        seen = f"{'; '.join(remarks[:3])}. If the images lie elsewhere, set `data.images`"
    elif skipped:
        seen = f"Skipped: {describe_skipped(skipped)}"
    return UsageError(f"data.path: there are no images in {where}. {seen}. Give a folder, archive or table of images.")


def all_held_out(listing: Listing, tables: list[TableResult]) -> UsageError:
    places = itertools.chain((table.name for table in tables if table.layout), listing.catalog.names_with(""))
    parts = (part for place in places for part in place.split("/"))
    name = next((part for part in parts if split_of(part, listing.patterns) in ("validation", "test")), None)
    return UsageError(
        f"data.path: {f'the name {name}' if name else 'a `split` column'} puts all images of {listing.source.path} in "
        "a validation or test split, leaving none to train on. Change it, add a `train` split, or point `data.path` "
        "at the split's own folder or file."
    )


def no_captions(listing: Listing, tables: list[TableResult], unknown: Counter[str]) -> NoCaptions:
    source, catalog = listing.source, listing.catalog
    if source.embeddings:
        return NoCaptions(
            f"data.embeddings: no image in {source.path} has a `{source.embeddings}` column or file. "
            "Give the column's name, or the ending of the files beside the images, such as `npy`.",
            near_miss=True,
        )
    seen = [f"{table.name} {table.remark}" for table in tables if table.remark]
    others = catalog.files({*unknown, *TEXT_SUFFIXES, *TABLE_SUFFIXES} - {""}, limit=1000)
    near = [file.name for file in others if _may_hold_captions(file) and file.name not in {t.name for t in tables}]
    if near:
        seen.append(f"Found {some(near)}, which gave no image a caption")
    return NoCaptions(
        f"data.path: no image in {source.path} has a caption. {''.join(f'{text}. ' for text in seen[:4])}"
        f"Put x.txt beside x.png or list them in {METADATA_FILE} or captions.csv; or set `data.captions` to "
        "`folders` or `filenames`; or train with `text: null`, or for a pretrained model "
        "`data.keep_uncaptioned: true`.",
        near_miss=bool(seen),
    )


def _may_hold_captions(file: File) -> bool:
    own = posixpath.basename(file.name).lower()
    is_text = file.suffix in (*TEXT_SUFFIXES, *TABLE_SUFFIXES, "xlsx", "xls", "ods", "rtf", "docx", "text", "captions")
    return (is_text or suggests_captions(own)) and not own.startswith(("readme", "licen"))
