"""Detects a source's layout, and divides it into units of work."""

import contextlib
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from schemas.errors import UsageError
from schemas.prepared import SkipCount, Split
from workers.data.images import looks_like_image
from workers.data.limits import Unusable
from workers.data.sources.catalog import Claim, Listed
from workers.data.sources.columns import some
from workers.data.sources.entries import Entry, Unit, entry_for, in_units, is_embedding, pair
from workers.data.sources.examples import NO_CAPTION, Rules, UnitReader
from workers.data.sources.files import (
    ARCHIVE_SUFFIXES,
    IMAGE_SUFFIXES,
    METADATA_FILE,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
    File,
    split_of_file,
)
from workers.data.sources.listing import Listing
from workers.data.sources.shards import Shards, find_shards
from workers.data.sources.skips import NoCaptions, Skips, describe_skipped
from workers.data.sources.tables import TABLE_LAYOUTS, TableRead, looks_meant, may_be_table, read_table

_KNOWN = {"parquet", "cls", *IMAGE_SUFFIXES, *TEXT_SUFFIXES, *TABLE_SUFFIXES, *ARCHIVE_SUFFIXES}
_SKIPPED_IN_A_UNIT = 10_000
_MOST_ENDINGS_TRIED = 20


@dataclass(frozen=True)
class Scan:
    listing: Listing
    rules: Rules
    layout: str
    notes: list[str]
    splits: Counter[Split]
    """How many examples each has, before any is read."""
    skipped: list[SkipCount]
    """Those known so far."""
    shards: list[Unit]

    def units(self) -> Iterator[Unit]:
        yield from self.shards or self.listing.catalog.units()
        skipped = self.listing.catalog.skipped()
        while several := list(itertools.islice(skipped, _SKIPPED_IN_A_UNIT)):
            yield Unit("", "", 0, skipped=several)

    @property
    def examples(self) -> int:
        return self.splits.total() - self.splits["test"]


@dataclass
class _Loose:
    """The images that are files of their own."""

    splits: Counter[Split] = field(default_factory=Counter)
    layouts: Counter[str] = field(default_factory=Counter)
    """How many images each layout gives captions."""
    uncaptioned: list[str] = field(default_factory=list)
    in_tars: int = 0
    repeats: bool = False


def scan(listing: Listing, *, captioned: bool, for_validation: bool = False) -> Scan:
    source = listing.source
    rules = Rules(source, captioned, root=listing.root)
    shards = find_shards(listing, rules)
    if listing.images:
        listing.images = _images_folder(listing, listing.images)
    packed = {name: units for name, units in (("webdataset", shards.tars), ("parquet", shards.parquet)) if units}
    suffixes, unknown = _image_suffixes(listing)
    tables = [] if source.layout in packed else _read_tables(listing, rules, shards, suffixes)
    loose, skips = _Loose(), Skips()
    if source.layout not in packed:
        for unit in in_units(_entries(listing, rules, shards, suffixes, loose, skips)):
            listing.catalog.add_unit(unit)

    layout, notes = _choose(listing, rules, packed, loose), list(shards.notes)
    units, splits = packed.get(layout, []), loose.splits
    if units:
        notes += [f"Left out {loose.splits.total():,} loose images beside the shards."] * bool(loose.splits)
        splits, skips = Counter(), Skips()
        for unit in units:
            splits[split_of_file(unit.first)] += unit.rows
    for item in listing.catalog.skipped():
        skips.add(*item)
    if not splits and not loose.uncaptioned:
        raise _no_images(listing, tables, skips.counts())
    if not units and rules.needs_caption_files and not loose.layouts:
        raise _no_captions(listing, tables, unknown)

    if not units:
        notes += _notes(listing, tables, unknown, loose)
    is_all_held_out = not (splits[""] or splits["train"])
    if for_validation or (is_all_held_out and listing.named_files):  # whoever names a file means it
        rules, splits = replace(rules, splits=False), Counter({"": splits.total()})
    found = Scan(
        listing, rules, layout if source.captions == "auto" else source.captions, notes, splits, skips.counts(), units
    )
    _try_first_examples(found)
    return found


def _images_folder(listing: Listing, images: str) -> str:
    """It may lie below the folder that an archive puts around everything."""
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


def _image_suffixes(listing: Listing) -> tuple[set[str], Counter[str]]:
    """With the unusual endings that images have here. Also counts the files that are not understood."""
    counts, suffixes = listing.catalog.suffixes(), set(IMAGE_SUFFIXES)
    unknown = Counter({suffix: count for suffix, count in counts.items() if suffix not in _KNOWN})
    for suffix, _ in unknown.most_common(_MOST_ENDINGS_TRIED):
        for file in list(listing.catalog.files([suffix], most=5)):
            with contextlib.suppress(Unusable), listing.reader.open(file) as opened:
                if is_embedding(file, listing.source) or looks_like_image(opened.read(16)):
                    suffixes |= set() if is_embedding(file, listing.source) else {suffix}
                    unknown.pop(suffix, None)
    return suffixes, unknown


def _read_tables(listing: Listing, rules: Rules, shards: Shards, suffixes: set[str]) -> list[TableRead]:
    if rules.source.layout not in ("auto", *TABLE_LAYOUTS):
        return []
    catalog = listing.catalog
    files = [*catalog.unaccompanied(["json", "txt"], suffixes), *catalog.files(TABLE_SUFFIXES - {"json"})]
    files = sorted([*filter(may_be_table, files), *shards.parquet_tables])
    named = _named_tables(listing)
    needed = rules.needs_caption_files and not (shards.tars or shards.parquet)
    return [read_table(file, listing, named=bool(named), needed=needed) for file in named or files]


def _named_tables(listing: Listing) -> list[File]:
    """Those that `data.path` names without any image, which then say which images there are."""
    chosen = listing.catalog.suffixes(chosen=True).keys()
    if not listing.named_files or not chosen <= {"parquet", "txt", *TABLE_SUFFIXES}:
        return []
    return list(listing.catalog.files(chosen, chosen=True))


def _entries(
    listing: Listing, rules: Rules, shards: Shards, suffixes: set[str], loose: _Loose, skips: Skips
) -> Iterator[Entry]:
    source, only_listed = rules.source, bool(_named_tables(listing))
    inside = f"{listing.images}/" if listing.images else ""
    must_have_caption = rules.needs_caption_files and not source.keep_uncaptioned and not source.embeddings

    def is_wanted(item: Listed) -> bool:
        if only_listed:
            return bool(item.claims)
        is_image = bool(item.claims) or item.file.suffix in suffixes
        return is_image and (item.file.name.startswith(inside) if inside else item.chosen)

    for group in listing.catalog.groups():
        claims = {item.file: item.claims for item in group if is_wanted(item)}
        others = [item.file for item in group if source.layout != "images" or is_embedding(item.file, source)]
        if any(claims.values()):  # a table says which files are examples, even in a tar
            pairs = [found for image in claims for found in pair([image._replace(member=None)], others, source)]
            pairs = [(image, sidecars) for image, (_, sidecars) in zip(claims, pairs, strict=True)]
        else:
            pairs = pair(list(claims), others, source)
        for image, sidecars in pairs:
            if source.layout in TABLE_LAYOUTS or only_listed:
                sidecars = [file for file in sidecars if is_embedding(file, source)]
            entry = _with_claims(entry_for(image, sidecars, shards.opened), claims[image], rules, loose)
            loose.in_tars += image.in_tar
            loose.repeats = loose.repeats or bool(re.search(r"(^|/)\d+_[^/]+/[^/]*$", image.name))
            if must_have_caption and not (entry.captions or entry.sidecars) and entry.split != "test":
                loose.uncaptioned[:] = [image.name]
                skips.add(image.name, NO_CAPTION)
            else:
                loose.splits[entry.split] += 1
            yield entry


def _with_claims(entry: Entry, claims: list[Claim], rules: Rules, loose: _Loose) -> Entry:
    captioned = [claim for claim in claims if claim.captions or claim.embeddings is not None]
    if captioned or entry.sidecars:
        loose.layouts[captioned[0].layout if captioned else "sidecar"] += 1
    if not claims:
        return entry
    if captioned and rules.needs_caption_files:
        _check_one_origin(entry, captioned)
    # One table's training image may be another's test image. It is then never trained on.
    splits = {claim.split for claim in claims}
    split = next((s for s in ("test", "validation", "train") if s in splits), entry.split)
    return entry._replace(
        split=split,
        captions=list(dict.fromkeys(caption for claim in claims for caption in claim.captions)),
        columns={name: value for claim in reversed(claims) for name, value in claim.columns.items()},
        embeddings=next((claim.embeddings for claim in claims if claim.embeddings is not None), None),
    )


def _check_one_origin(entry: Entry, claims: list[Claim]) -> None:
    first, name = claims[0], entry.image.name
    if rival := next((file for file in entry.sidecars if file.suffix in TEXT_SUFFIXES and file.size), None):
        raise UsageError(
            f"data.layout: {name} has captions both in {first.table} and in {rival.name}. "
            f"Set it to `{first.layout}` or `sidecar`."
        )
    by_table: dict[str, set[str]] = {}
    for claim in claims:
        by_table.setdefault(claim.table, set()).update(claim.captions)
    if other := next((claim for claim in claims if by_table[claim.table] != by_table[first.table]), None):
        by_layout = (
            f"Set it to `{first.layout}` or `{other.layout}`, or point" if other.layout != first.layout else "Point"
        )
        raise UsageError(
            f"data.layout: {name} has different captions in {first.table} and in {other.table}. "
            f"{by_layout} `data.path` at one of those files."
        )


def _choose(listing: Listing, rules: Rules, packed: dict[str, list[Unit]], loose: _Loose) -> str:
    source = rules.source
    own = loose.layouts.most_common(1)[0][0] if loose.layouts else "images"
    own = next((layout for layout in TABLE_LAYOUTS if layout in loose.layouts), own)
    own = "webdataset" if own == "sidecar" and loose.in_tars else own
    if source.layout != "auto":
        is_there = source.layout in (*packed, own) or (
            source.layout in ("images", "sidecar", "webdataset") and loose.splits
        )
        if not is_there and (packed or source.layout in ("parquet", "webdataset")):
            seen = f"It looks like {' or '.join(f'`{name}`' for name in packed)}" if packed else "Remove the key"
            raise UsageError(f"data.layout: there are no `{source.layout}` data in {source.path}. {seen}.")
        return source.layout
    candidates = {name: f"such as {units[0].first}" for name, units in packed.items()}
    in_shards = sum(unit.rows for units in packed.values() for unit in units)
    # A few pictures beside shards illustrate a README, or are what their rows point to.
    if loose.layouts or (loose.splits.total() > in_shards and not rules.needs_caption_files) or not packed:
        candidates[own] = f"{loose.splits.total():,} loose images"
    if len(candidates) > 1:
        found = " and ".join(f"`{name}` ({what})" for name, what in candidates.items())
        raise UsageError(f"data.layout: {source.path} holds {found}. Name one, or point `data.path` at it.")
    return next(iter(candidates))


def _notes(listing: Listing, tables: list[TableRead], unknown: Counter[str], loose: _Loose) -> list[str]:
    notes = [f"Captions from {some(table.name for table in tables if table.captioned)}."] * any(
        t.captioned for t in tables
    )
    notes += [f"{table.name} {table.remark}." for table in tables if table.remark and looks_meant(table.name)][:5]
    if unknown:
        kinds = some(
            (f"{count:,} {'.' + suffix if suffix else 'without an ending'}" for suffix, count in unknown.most_common()),
            5,
        )
        notes.append(f"Ignored files of other kinds: {kinds}.")
    if loose.repeats:
        notes.append("Numbers as in `10_dog` repeat nothing here. To weight folders, list them in `data.sources`.")
    return notes


def _no_images(listing: Listing, tables: list[TableRead], skipped: list[SkipCount]) -> UsageError:
    where = listing.source.path
    if urls := next((table for table in tables if table.lists_urls), None):
        return UsageError(
            f"data.path: {listing.location(urls.name)} lists URLs, and holds no pixels. Download the images with "
            "img2dataset, and point `data.path` at its output."
        )
    names = [file.name for file in listing.catalog.files(listing.catalog.suffixes(), most=4)]
    seen = f"It holds {', '.join(names[:3])}{' and more' * (len(names) > 3)}" if names else "It is empty"
    if remarks := [f"{table.name} {table.remark}" for table in tables if table.remark]:
        seen = f"{'; '.join(remarks[:3])}. If the images lie elsewhere, set `data.images`"
    elif skipped:
        seen = f"Skipped: {describe_skipped(skipped)}"
    return UsageError(f"data.path: there are no images in {where}. {seen}. Give a folder, archive or table of images.")


def _no_captions(listing: Listing, tables: list[TableRead], unknown: Counter[str]) -> NoCaptions:
    source, catalog = listing.source, listing.catalog
    if source.embeddings:
        return NoCaptions(
            f"data.embeddings: no image in {source.path} has a `{source.embeddings}` column or file. "
            "Give the column's name, or the ending of the files beside the images, such as `npy`.",
            near_miss=True,
        )
    seen = [f"{table.name} {table.remark}" for table in tables if table.remark]
    others = catalog.files({*unknown, *TEXT_SUFFIXES, *TABLE_SUFFIXES} - {""}, most=1000)
    near = [file.name for file in others if _may_hold_captions(file) and file.name not in {t.name for t in tables}]
    seen += [f"Found {some(near)}, which gave no image a caption"] * bool(near)
    return NoCaptions(
        f"data.path: no image in {source.path} has a caption. {''.join(f'{text}. ' for text in seen[:4])}"
        f"Put x.txt beside x.png or list them in {METADATA_FILE} or captions.csv; or set `data.captions` to "
        "`folders` or `filenames`; or train with `text: null`.",
        near_miss=bool(seen),
    )


def _may_hold_captions(file: File) -> bool:
    own = posixpath.basename(file.name).lower()
    is_text = file.suffix in (*TEXT_SUFFIXES, *TABLE_SUFFIXES, "xlsx", "xls", "ods", "rtf", "docx", "text", "captions")
    return (is_text or looks_meant(own)) and not own.startswith(("readme", "licen"))


def _try_first_examples(found: Scan) -> None:
    """Raises what is ambiguous in their columns now, before anything is written."""
    unit = next(found.units(), None)
    if unit and (unit.entries or unit.row_groups):
        reader = UnitReader(found.rules, found.listing.reader, wants_image=lambda _: False)
        list(itertools.islice(reader.examples(unit._replace(entries=unit.entries[:8])), 8))
