"""Builds the entries of individual image files from their sidecar files and table annotations."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from schemas.errors import UsageError, some
from schemas.records.prepared import Split
from workers.data.sources.archives import Shards
from workers.data.sources.catalog import Claim, Listed
from workers.data.sources.entries import (
    Entry,
    ending_of,
    entry_for,
    is_embedding,
    is_mask,
    pair_by_name,
    pair_in_tar,
    sidecars_among,
)
from workers.data.sources.examples import NO_CAPTION, Rules
from workers.data.sources.files import TABLE_SUFFIXES, TEXT_SUFFIXES, File
from workers.data.sources.listing import Listing
from workers.data.sources.skips import Skips
from workers.data.sources.splits import split_in_column, strictest
from workers.data.sources.tables import TABLE_LAYOUTS


@dataclass
class Loose:
    """Statistics on a source's individual image files, as opposed to those streamed from shards."""

    splits: Counter[Split] = field(default_factory=Counter)
    layouts: Counter[str] = field(default_factory=Counter)  # how many images get captions from each layout
    passed_over: Counter[str] = field(default_factory=Counter)  # the endings of the extra images in samples
    uncaptioned: int = 0
    masks: list[str] = field(default_factory=list)
    in_tars: int = 0
    repeats: str = ""


def named_tables(listing: Listing) -> list[File]:
    """Returns the tables that `data.path` names, if it names nothing else. They then decide which images are used."""
    chosen = listing.catalog.suffixes(chosen=True).keys()
    if not listing.named_files or not chosen <= {"parquet", "txt", *TABLE_SUFFIXES}:
        return []
    return list(listing.catalog.files(chosen, chosen=True))


def loose_entries(
    listing: Listing, rules: Rules, shards: Shards, suffixes: set[str], loose: Loose, skips: Skips
) -> Iterator[Entry]:
    source = rules.source
    only_listed = bool(named_tables(listing))
    inside = f"{listing.images}/" if listing.images else ""
    must_have_caption = rules.needs_caption_files and not source.keep_uncaptioned and not source.embeddings

    def is_wanted(item: Listed) -> bool:
        if only_listed or listing.has_unread_rows:
            return bool(item.claims)
        is_image = bool(item.claims) or item.file.suffix in suffixes
        return is_image and (item.file.name.startswith(inside) if inside else item.chosen)

    for group in listing.catalog.groups():
        claims = {item.file: item.claims for item in group if is_wanted(item)}
        others = sidecars_among((item.file for item in group if item.file not in claims), source)
        if source.layout in ("images", *TABLE_LAYOUTS) or only_listed:
            others = [file for file in others if is_embedding(file, source)]
        # A table says which files are examples, even in a tar.
        is_sample = group[0].file.in_tar and not any(claims.values())
        pairs = (pair_in_tar if is_sample else pair_by_name)(list(claims), others, source)
        loose.passed_over.update(map(ending_of, claims.keys() - {image for image, _ in pairs}))
        for image, sidecars in pairs:
            if not (sidecars or claims[image]) and is_mask(image.name, listing.catalog.has_image):
                loose.masks.append(image.name)
                continue
            entry = _with_claims(entry_for(image, sidecars, shards.opened, rules.patterns), claims[image], rules, loose)
            loose.in_tars += image.in_tar
            loose.repeats = loose.repeats or "".join(re.findall(r"(?:^|/)(\d+_[^/]+)/[^/]*$", image.name))
            if must_have_caption and not (entry.captions or entry.sidecars) and entry.split != "test":
                loose.uncaptioned += 1
                skips.add(image.name, NO_CAPTION)
            else:
                loose.splits[entry.split] += 1
            yield entry


def _with_claims(entry: Entry, claims: list[Claim], rules: Rules, loose: Loose) -> Entry:
    if files := [claim.caption_file for claim in claims if claim.caption_file]:
        if len({claim.table for claim in claims if claim.caption_file}) > 1:
            raise UsageError(
                f"data.path: {entry.image.name} has the caption files {some(file.name for file in files)}. "
                "Move all but one of their folders out of the data."
            )
        entry = entry._replace(sidecars=[*entry.sidecars, *files])
    captioned = [claim for claim in claims if claim.captions or claim.embeddings is not None]
    if captioned or entry.sidecars:
        loose.layouts[captioned[0].layout if captioned else "sidecar"] += 1
    if not claims:
        return entry
    if captioned and rules.needs_caption_files:
        _check_one_origin(entry, captioned)
    stated = strictest(split_in_column(claim.columns.get("split")) for claim in claims)
    split = stated or strictest([entry.split, *(claim.split for claim in claims)])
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
        remedy = f"Set it to `{first.layout}` or `{other.layout}`, or" if other.layout != first.layout else "Instead,"
        raise UsageError(
            f"data.layout: {name} has different captions in {first.table} and in {other.table}. "
            f"{remedy} point `data.path` at one of those files."
        )
