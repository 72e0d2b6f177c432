"""Finds the image that a table's row names, however and wherever the table was written."""

import posixpath
import re
from collections.abc import Iterable

from schemas.errors import UsageError, some
from schemas.records.prepared import Split
from workers.data.captions import normalize_text
from workers.data.limits import UnusableExample
from workers.data.sources.files import File
from workers.data.sources.listing import Listing
from workers.data.sources.pairing import is_mask
from workers.data.sources.splits import split_of

OUTSIDE = "it lies outside the data's folder, which needs `data.allow_outside: true`"

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|\w+://|~/")
_RELATIVE = "."
_URL = re.compile(r"\w\w+://")


def normalize_path(text: str) -> str:
    return normalize_text(text).strip("\ufeff \t\r\n\xa0").replace("\\", "/").removeprefix("file://")


class TablePaths:
    """Resolves paths relative to their table. If none resolves that way, files are matched by the end of the path."""

    def __init__(self, table: File, listing: Listing, paths: Iterable[str]) -> None:
        self._table = table
        self._listing = listing
        self._catalog = listing.catalog
        self._split = split_of(table.name, listing.patterns)
        self._folder = below = posixpath.dirname(table.name)
        self._starts = [below, posixpath.join(below, "images")]
        if listing.images is not None:
            self._starts = [listing.images, below]
            below = listing.images
        elif below and not self._catalog.has_images_in(below):  # such as COCO's annotations/
            below = ""
        self._below = f"{below}/" if below else ""
        self._direct = False
        # This counts leading folders from another machine. All rows share it, so a missing file matches no namesake.
        self._to_drop: dict[str, int] = {}
        for path in filter(None, map(normalize_path, paths)):
            if not _ABSOLUTE.match(path) and (self._direct or self._from_start(path)):
                self._direct = True
                if self._to_drop.keys() <= {_RELATIVE}:
                    break
            elif (dropped := self._least_to_drop(path, self._to_drop.get(_kind(path)))) is not None:
                self._to_drop[_kind(path)] = dropped

    def find(self, text: str) -> int:
        """Returns the file's id in the catalog, or raises `UnusableExample`."""
        path = normalize_path(text)
        found = self._absolute(path) if _ABSOLUTE.match(path) else self._relative(path)
        if found is None:
            raise UnusableExample("not found")
        return found

    def _relative(self, path: str) -> int | None:
        if found := self._from_start(path):
            return found
        name = posixpath.normpath(posixpath.join(self._folder, path))
        if name.split("/")[0] != "..":
            return None if self._direct else self._by_end(path)
        if self._table.member:
            raise UnusableExample("it lies outside the archive")
        full = posixpath.normpath(posixpath.join(self._listing.root, name))
        return self._in_root(full) if self._is_in_root(full) else self._outside(full)

    def _absolute(self, path: str) -> int | None:
        path = path if _URL.match(path) else posixpath.normpath(path)
        on_volume = path.partition("://")[2] if self._listing.volume.url and _URL.match(path) else path
        if self._is_in_root(on_volume) and (found := self._in_root(on_volume)):
            return found
        found = self._by_end(path)
        there = None if _URL.match(path) else self._listing.reader.volume("").stat(path)
        # An outside file with the size of a listed one is taken for a copy of it.
        if there and not (found and self._catalog.file(found).size == there.size):
            return self._outside(path, local=True)
        if found is None and _URL.match(path):
            raise UnusableExample("it is a URL, which img2dataset can download")
        return found

    def _is_in_root(self, full: str) -> bool:
        return full.startswith(f"{self._listing.root.rstrip('/')}/")

    def _in_root(self, full: str) -> int | None:
        return self._named(full.removeprefix(self._listing.root).lstrip("/"))

    def _outside(self, full: str, *, local: bool = False) -> int | None:
        if not self._listing.source.allow_outside:
            raise UnusableExample(OUTSIDE)
        volume = self._listing.reader.volume("") if local else self._listing.volume
        stat = volume.stat(full)
        return self._catalog.add_outside(File(full, volume.url, full, stat.size, stat.stamp)) if stat else None

    def _from_start(self, path: str) -> int | None:
        names = (posixpath.normpath(posixpath.join(start, path)) for start in self._starts)
        return next(filter(None, map(self._named, names)), None)

    def _named(self, name: str) -> int | None:
        found = self._catalog.ending_in(name, whole=True)
        found = [item for item in found if name in (item[1], item[1].rpartition(".")[0])] or found
        return found[0][0] if len(found) == 1 else None

    def _ending_in(self, parts: list[str]) -> list[tuple[int, str]]:
        found = self._catalog.ending_in("/".join(parts), self._below)
        # A name in test.csv does not refer to an image in train/.
        clashes = ({"train", "validation"}, {"train", "test"})
        return [(number, name) for number, name in found if {self._split, self._split_of(name)} not in clashes]

    def _split_of(self, name: str) -> Split:
        return split_of(posixpath.dirname(name), self._listing.patterns)

    def _least_to_drop(self, path: str, known: int | None) -> int | None:
        """Returns the fewest leading folders to drop for a match, or None unless that is fewer than `known`."""
        parts = _parts(path)
        fewest = None
        for dropped in reversed(range(len(parts) if known is None else min(known, len(parts)))):
            if not self._ending_in(parts[dropped:]):
                break
            fewest = dropped
        return fewest

    def _by_end(self, path: str) -> int | None:
        dropped = self._to_drop.get(_kind(path))
        if dropped is None and (dropped := self._least_to_drop(path, None)) is None:
            return None
        parts = _parts(path)
        parts = parts[min(dropped, len(parts) - 1) :]
        found = self._ending_in(parts) if parts else []
        if len(found) > 1:
            found = [(number, name) for number, name in found if not is_mask(name, self._catalog.has_image)] or found
        if len(found) > 1 and (direct := self._from_start("/".join(parts))):
            found = [(direct, "")]
        for narrower in (lambda name: self._split_of(name) == self._split, lambda name: name.endswith(parts[-1])):
            found = [(number, name) for number, name in found if narrower(name)] or found
        if len(found) > 1:
            raise UsageError(
                f"data.images: {self._table.name} names {path}, which may be {some(sorted(n for _, n in found))}. "
                "Give the folder that its paths start at."
            )
        if found and dropped:
            first = self._catalog.first_path_to(found[0][0], f"{self._table.name}:{_kind(path)}", path)
            if first.casefold() != path.casefold():
                raise UsageError(
                    f"data.images: {self._table.name} names {first} and {path}, and only one file ends as they do. "
                    "Restore their folders, or correct the paths."
                )
        return found[0][0] if found else None


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _kind(path: str) -> str:
    """Returns the top folder of an absolute path, which groups the paths that share a prefix."""
    return "/".join(_parts(path)[:-1][:1]) if _ABSOLUTE.match(path) else _RELATIVE
