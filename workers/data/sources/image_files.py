"""Builds the entries of individual image files from their sidecar files and table annotations."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from schemas.errors import UsageError, some
from schemas.records.prepared import Split
from workers.data.images import looks_like_image
from workers.data.limits import UnusableExample
from workers.data.sources.catalog import Annotation, ListedFile
from workers.data.sources.entries import Entry, entry_for
from workers.data.sources.examples import NO_CAPTION, ReadOptions
from workers.data.sources.files import ARCHIVE_SUFFIXES, IMAGE_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES
from workers.data.sources.listing import Listing
from workers.data.sources.pairing import ending_of, is_embedding, is_mask, pair_by_name, pair_in_tar, sidecars_among
from workers.data.sources.skips import SkipCounter
from workers.data.sources.splits import split_in_column, strictest
from workers.data.sources.tables import TABLE_LAYOUTS, named_tables

_KNOWN = {"parquet", "cls", *IMAGE_SUFFIXES, *TEXT_SUFFIXES, *TABLE_SUFFIXES, *ARCHIVE_SUFFIXES}
_MAX_ENDINGS_TRIED = 20


@dataclass
class LooseImageStats:
    """Statistics on a source's individual image files, as opposed to those streamed from shards."""

    splits: Counter[Split] = field(default_factory=Counter)
    layouts: Counter[str] = field(default_factory=Counter)  # how many images get captions from each layout
    passed_over: Counter[str] = field(default_factory=Counter)  # the endings of the extra images in samples
    uncaptioned: int = 0
    skips: SkipCounter = field(default_factory=SkipCounter)
    masks: list[str] = field(default_factory=list)
    in_tars: int = 0
    repeats: str = ""


def image_suffixes(listing: Listing) -> tuple[set[str], Counter[str]]:
    """Returns the image suffixes, with any unusual ones in this source, and counts the files of unknown kinds."""
    suffixes = set(IMAGE_SUFFIXES)
    unknown = Counter({suffix: count for suffix, count in listing.catalog.suffixes().items() if suffix not in _KNOWN})
    for suffix, _ in unknown.most_common(_MAX_ENDINGS_TRIED):
        for file in list(listing.catalog.files([suffix], limit=5)):
            with contextlib.suppress(UnusableExample), listing.reader.open(file) as opened:
                if is_embedding(file, listing.source):
                    unknown.pop(suffix, None)
                elif looks_like_image(opened.read(16)):
                    suffixes.add(suffix)
                    unknown.pop(suffix, None)
    return suffixes, unknown


def loose_entries(
    listing: Listing, rules: ReadOptions, archives: set[str], suffixes: set[str], loose: LooseImageStats
) -> Iterator[Entry]:
    source = rules.source
    only_listed = bool(named_tables(listing))
    inside = f"{listing.images}/" if listing.images else ""
    must_have_caption = rules.needs_caption_files and not source.keep_uncaptioned and not source.embeddings

    def is_wanted(item: ListedFile) -> bool:
        if only_listed or listing.has_unread_rows:
            return bool(item.annotations)
        is_image = bool(item.annotations) or item.file.suffix in suffixes
        return is_image and (item.file.name.startswith(inside) if inside else item.chosen)

    for group in listing.catalog.groups():
        annotations = {item.file: item.annotations for item in group if is_wanted(item)}
        others = sidecars_among((item.file for item in group if item.file not in annotations), source)
        if source.layout in ("images", *TABLE_LAYOUTS) or only_listed:
            others = [file for file in others if is_embedding(file, source)]
        # A table says which files are examples, even in a tar.
        is_sample = group[0].file.in_tar and not any(annotations.values())
        pairs = (pair_in_tar if is_sample else pair_by_name)(list(annotations), others, source)
        loose.passed_over.update(map(ending_of, annotations.keys() - {image for image, _ in pairs}))
        for image, sidecars in pairs:
            if not (sidecars or annotations[image]) and is_mask(image.name, listing.catalog.has_image):
                loose.masks.append(image.name)
                continue
            entry = entry_for(image, sidecars, archives, rules.patterns)
            entry = _with_annotations(entry, annotations[image], rules, loose)
            loose.in_tars += image.in_tar
            loose.repeats = loose.repeats or "".join(re.findall(r"(?:^|/)(\d+_[^/]+)/[^/]*$", image.name))
            if must_have_caption and not (entry.captions or entry.sidecars) and entry.split != "test":
                loose.uncaptioned += 1
                loose.skips.add(image.name, NO_CAPTION)
            else:
                loose.splits[entry.split] += 1
            yield entry


def _with_annotations(entry: Entry, annotations: list[Annotation], rules: ReadOptions, loose: LooseImageStats) -> Entry:
    if files := [row.caption_file for row in annotations if row.caption_file]:
        if len({row.table for row in annotations if row.caption_file}) > 1:
            raise UsageError(
                f"data.path: {entry.image.name} has the caption files {some(file.name for file in files)}. "
                "Move all but one of their folders out of the data."
            )
        entry = entry._replace(sidecars=[*entry.sidecars, *files])
    captioned = [row for row in annotations if row.captions or row.embeddings is not None]
    if captioned or entry.sidecars:
        loose.layouts[captioned[0].layout if captioned else "sidecar"] += 1
    if not annotations:
        return entry
    if captioned and rules.needs_caption_files:
        _check_one_origin(entry, captioned)
    stated = strictest(split_in_column(row.columns.get("split")) for row in annotations)
    split = stated or strictest([entry.split, *(row.split for row in annotations)])
    return entry._replace(
        split=split,
        captions=list(dict.fromkeys(caption for row in annotations for caption in row.captions)),
        columns={name: value for row in reversed(annotations) for name, value in row.columns.items()},
        embeddings=next((row.embeddings for row in annotations if row.embeddings is not None), None),
    )


def _check_one_origin(entry: Entry, annotations: list[Annotation]) -> None:
    first, name = annotations[0], entry.image.name
    if conflicting := next((file for file in entry.sidecars if file.suffix in TEXT_SUFFIXES and file.size), None):
        raise UsageError(
            f"data.layout: {name} has captions both in {first.table} and in {conflicting.name}. "
            f"Set it to `{first.layout}` or `sidecar`."
        )
    by_table: dict[str, set[str]] = {}
    for row in annotations:
        by_table.setdefault(row.table, set()).update(row.captions)
    if other := next((row for row in annotations if by_table[row.table] != by_table[first.table]), None):
        remedy = f"Set it to `{first.layout}` or `{other.layout}`, or" if other.layout != first.layout else "Instead,"
        raise UsageError(
            f"data.layout: {name} has different captions in {first.table} and in {other.table}. "
            f"{remedy} point `data.path` at one of those files."
        )
