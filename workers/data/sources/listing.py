"""Lists the files that `data.path` names, and the files beside them that may be needed too."""

import itertools
import math
import posixpath
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from braceexpand import braceexpand
from pydantic import ValidationError

from schemas.config.data import Source
from schemas.errors import UsageError
from schemas.records.prepared import Skipped
from schemas.records.run import RunRecord
from workers.data.limits import MAX_BRACE_NAMES
from workers.data.sources.catalog import Catalog
from workers.data.sources.files import ARCHIVE_SUFFIXES, SAMPLES_MARKER, File, file_name, is_ignored, suffix_of
from workers.data.sources.parquet import is_self_contained
from workers.data.sources.reader import Reader
from workers.data.sources.splits import Patterns
from workers.io.source_fs import Stat, Volume, glob_pattern
from workers.store.prepared import PREPARED_MARKER
from workers.store.run_store import RUN_FILE

MISSING_SHARD = "a shard of the pattern is missing"

_SHARD_SUFFIXES = {"parquet", *ARCHIVE_SUFFIXES}
_WILDCARD = re.compile(r"[*?[]")

_Choice = Callable[[str], bool | None]  # takes a name, and returns its `ListedFile.chosen`, or None to leave it out


class SourceMissing(UsageError):
    """A source does not exist or is empty."""


@dataclass
class Listing:
    """The listed files of one source, and the means to read them."""

    source: Source
    reader: Reader
    catalog: Catalog
    volume: Volume
    root: str  # the folder on the volume that file names are relative to
    named_files: bool  # whether `data.path` names files instead of their folder
    lone_archive: bool
    images: str | None = None  # `data.images` as a prefix of file names
    patterns: Patterns = ()
    fingerprint: str = ""  # changes when any listed file does
    has_unread_rows: bool = False

    def location(self, name: str) -> str:
        return name if self.volume.url or self.lone_archive else posixpath.join(self.root, name)


def list_source(source: Source, reader: Reader, catalog: Catalog) -> Listing:
    volume, path = reader.volume_at(source.path or "")
    path = path.rstrip("/") or path
    stat = volume.stat(path) if path else Stat("", True, 0, "")
    if stat and stat.is_folder:
        listing = Listing(source, reader, catalog, volume, path, named_files=False, lone_archive=False)
        _walk(volume, path, "", catalog)
    else:
        patterns = [path] if stat else _expanded(path, source)
        root = posixpath.dirname(path if stat else re.split(r"[*?[{]", path)[0])
        if re.search(r"/(annotations/[^/]*\.json|\w+_text/[^/]*token\.txt)$", path.lower()):
            root = posixpath.dirname(root)  # COCO and Flickr8k keep the images beside that folder
        lone = stat is not None and suffix_of(path) in ARCHIVE_SUFFIXES
        listing = Listing(source, reader, catalog, volume, root, named_files=True, lone_archive=lone)
        if stat or (suffix_of(path) in _SHARD_SUFFIXES and not any(map(_WILDCARD.search, patterns))):
            _list_named(listing, patterns)
        else:
            _list_matches(listing, patterns)
    if source.images:
        listing.images = _list_images(listing, source.images)
    if not catalog.mark():  # it may be a mount point whose volume is not mounted
        raise SourceMissing(f"data.path: {source.path} holds no images. It is empty. Give a folder of images.")
    listing.fingerprint = catalog.fingerprint()
    return listing


def _missing(source: Source, state: str) -> SourceMissing:
    remedy = "Give a folder, an archive, a table or a glob; a relative path starts at the config file."
    if (source.path or "").startswith("hf://"):
        remedy = "Check each part of hf://datasets/OWNER/NAME/FOLDER. A private one needs an account that may read it."
    return SourceMissing(f"data.path: {source.path} {state}. {remedy}")


def _expanded(path: str, source: Source) -> list[str]:
    if not re.search(r"[*?[{]", path):
        raise _missing(source, "does not exist")
    try:
        # The library expands each range eagerly, so the ranges are counted first.
        ranges = [abs(int(last) - int(first)) + 1 for first, last in re.findall(r"\{(-?\d+)\.\.(-?\d+)", path)]
        if math.prod(ranges) <= MAX_BRACE_NAMES:
            patterns = list(itertools.islice(braceexpand(path, escape=False), MAX_BRACE_NAMES + 1))
            if len(patterns) <= MAX_BRACE_NAMES:
                return patterns
    except (ValueError, RecursionError):
        raise _missing(source, "does not exist, and its braces are not a pattern") from None
    raise UsageError(f"data.path: its braces give more than the limit of {MAX_BRACE_NAMES:,} names. Use `*`.")


def _name_in(root: str, path: str) -> str:
    name = path.removeprefix(root).lstrip("/")
    return file_name(unquote(name) if path.startswith(("http://", "https://")) else name)


def _list_named(listing: Listing, paths: list[str]) -> None:
    """Lists the given files. Their folder is listed only if they need it, since a web server may not allow that."""
    volume, catalog = listing.volume, listing.catalog
    with ThreadPoolExecutor(16) as pool:
        stats = list(pool.map(volume.stat, paths))
    if not any(stats):
        raise _missing(listing.source, "matches no file")
    names = [_name_in(listing.root, path) for path in paths]
    files = [File(name, volume.url, s.path, s.size, s.stamp) for name, s in zip(names, stats, strict=True) if s]
    for name in (name for name, stat in zip(names, stats, strict=True) if stat is None):
        catalog.skip(Skipped(source=name, reason=MISSING_SHARD))
    for file in files:
        catalog.add(file)
    if not _is_self_contained(files[0], listing):
        known = {file.name for file in files}
        _walk(volume, listing.root, "", catalog, chosen=lambda name: None if name in known else False)


def _list_matches(listing: Listing, patterns: list[str]) -> None:
    volume, catalog = listing.volume, listing.catalog
    names = [_name_in(listing.root, pattern) for pattern in patterns]
    literal = {name for name in names if not _WILDCARD.search(name)}
    try:
        globs = [glob_pattern(name) for name in names if name not in literal]
    except (ValueError, re.error):
        raise _missing(listing.source, "is not a valid glob") from None

    def matches(name: str) -> bool:
        """Returns whether the file or any folder above it matches."""
        is_match = name in literal or any(glob.match(name) for glob in globs)
        return is_match or ("/" in name and matches(posixpath.dirname(name)))

    shallow = all(suffix_of(name) in ARCHIVE_SUFFIXES and "**" not in name for name in names)
    depth = max(name.count("/") for name in names) if shallow else math.inf
    if not listing.root or volume.stat(listing.root):
        _walk(volume, listing.root, "", catalog, chosen=matches, depth=depth)
    suffixes = catalog.suffixes(chosen=True)
    if not suffixes:
        raise _missing(listing.source, "matches no file")
    first = next(catalog.files(suffixes, chosen=True, limit=1))
    if suffixes.keys() <= _SHARD_SUFFIXES and _is_self_contained(first, listing):
        catalog.drop_unchosen()


def _is_self_contained(file: File, listing: Listing) -> bool:
    images = listing.source.images
    if images and _is_absolute(images) and _within(listing, images) is None:
        return True
    return file.suffix in ARCHIVE_SUFFIXES or (file.suffix == "parquet" and is_self_contained(file, listing.reader))


def _is_absolute(path: str) -> bool:
    return "://" in path or Path(path).is_absolute()


def _within(listing: Listing, url: str) -> str | None:
    volume, path = listing.reader.volume_at(url)
    same_kind = volume.url.partition("://")[0] == listing.volume.url.partition("://")[0]
    inside = same_kind and f"{path}/".startswith(f"{listing.root.rstrip('/')}/") and not listing.lone_archive
    return _name_in(listing.root, path).rstrip("/") if inside else None


def _list_images(listing: Listing, images: str) -> str:
    if images.startswith("../") and not listing.volume.url:
        images = posixpath.normpath(posixpath.join(listing.root, images))
    if not _is_absolute(images):
        return posixpath.normpath(file_name(images).replace("\\", "/")).removeprefix(".")
    if (inside := _within(listing, images)) is not None:
        return inside
    volume, path = listing.reader.volume_at(images)
    stat = volume.stat(path.rstrip("/"))
    name = "../" + file_name(posixpath.basename(path.rstrip("/")))
    if stat is None:
        raise SourceMissing(f"data.images: {images} does not exist. Give the folder or archive of the images.")
    if stat.is_folder:
        _walk(volume, stat.path, f"{name}/", listing.catalog, chosen=lambda _: False)
    else:
        listing.catalog.add(File(name, volume.url, stat.path, stat.size, stat.stamp), chosen=False)
    return name


def _is_run_record(volume: Volume, stat: Stat) -> bool:
    try:
        return bool(RunRecord.model_validate_json(volume.read(stat, 0, min(max(stat.size, 0), 4096))))
    except (OSError, ValidationError):
        return False


def _walk(
    volume: Volume, root: str, prefix: str, catalog: Catalog, chosen: _Choice = lambda _: True, depth: float = math.inf
) -> None:
    """Adds the files below `root` to the catalog, except those for which `chosen` returns None."""
    pending: list[tuple[str, str, frozenset[str]]] = [(root, prefix, frozenset())]
    while pending:
        folder, start, above = pending.pop()
        real = volume.real(folder)
        if real in above:  # a symlink to a parent folder
            continue
        mark = catalog.mark()
        inner = []
        is_output = False
        try:
            for stat in volume.children(folder, catalog.would_list):
                own = _name_in(stat.path.rstrip("/").rpartition("/")[0], stat.path.rstrip("/"))
                is_output |= own in (SAMPLES_MARKER, PREPARED_MARKER)
                is_output |= own == RUN_FILE and _is_run_record(volume, stat)
                if is_ignored(f"{own}/" if stat.is_folder else own):
                    continue
                if stat.is_folder:
                    inner.append((stat.path, f"{start}{own}/", above | {real}))
                elif (wanted := chosen(start + own)) is not None:
                    catalog.add(File(start + own, volume.url, stat.path, stat.size, stat.stamp), chosen=wanted)
        except OSError as error:
            raise UsageError(f"data.path: cannot list {folder}: {error.strerror or error}. Make it readable.") from None
        # A run or its samples that are kept inside the data folder must not become training data.
        if above and is_output:
            catalog.drop_since(mark)
        elif len(above) < depth:
            pending += inner
