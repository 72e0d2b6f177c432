"""Says what a scan found, or why it found nothing to train on."""

import itertools
import posixpath
import re
from collections import Counter

from schemas.errors import UsageError, some
from schemas.records.prepared import SkipCount
from workers.data.sources.files import METADATA_FILE, NOT_UTF8, TABLE_SUFFIXES, TEXT_SUFFIXES, File
from workers.data.sources.image_files import Loose
from workers.data.sources.listing import Listing
from workers.data.sources.skips import NoCaptions, describe_skipped
from workers.data.sources.splits import split_of
from workers.data.sources.tables import TableRead, looks_meant

_SPLIT_LIST = re.compile(r"(^|[/._])test(images|_split|_list)?\.txt$", re.IGNORECASE)


def notes_on(listing: Listing, tables: list[TableRead], unknown: Counter[str], loose: Loose) -> list[str]:
    notes = []
    if names := some(table.name for table in tables if table.captioned):
        notes.append(f"Captions from {names}.")
    notes += [f"{table.name} {table.remark}." for table in tables if table.remark and looks_meant(table.name)][:5]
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


def no_images(listing: Listing, tables: list[TableRead], skipped: list[SkipCount]) -> UsageError:
    where = listing.source.path
    if urls := next((table for table in tables if table.lists_urls), None):
        return UsageError(
            f"data.path: {listing.location(urls.name)} lists URLs, and holds no pixels. Download the images with "
            "img2dataset, and point `data.path` at its output."
        )
    names = [file.name for file in listing.catalog.files(listing.catalog.suffixes(), most=4)]
    seen = f"It holds {', '.join(names[:3])}" if names else "It is empty"
    if len(names) > 3:
        seen += " and more"
    if remarks := [f"{table.name} {table.remark}" for table in tables if table.remark]:
        seen = f"{'; '.join(remarks[:3])}. If the images lie elsewhere, set `data.images`"
    elif skipped:
        seen = f"Skipped: {describe_skipped(skipped)}"
    return UsageError(f"data.path: there are no images in {where}. {seen}. Give a folder, archive or table of images.")


def all_held_out(listing: Listing, tables: list[TableRead]) -> UsageError:
    places = itertools.chain((table.name for table in tables if table.layout), listing.catalog.names_with(""))
    parts = (part for place in places for part in place.split("/"))
    name = next((part for part in parts if split_of(part, listing.patterns) in ("validation", "test")), None)
    return UsageError(
        f"data.path: {f'the name {name}' if name else 'a `split` column'} puts all images of {listing.source.path} in "
        "a validation or test split, leaving none to train on. Change it, add a `train` split, or point `data.path` "
        "at the split's own folder or file."
    )


def no_captions(listing: Listing, tables: list[TableRead], unknown: Counter[str]) -> NoCaptions:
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
    if near:
        seen.append(f"Found {some(near)}, which gave no image a caption")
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
