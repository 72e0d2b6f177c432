"""Finds the image that a table's row names, however and wherever the table was written."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable

from schemas.errors import UsageError
from workers.data.limits import Unusable
from workers.data.sources.columns import some
from workers.data.sources.files import IMAGE_SUFFIXES, File, normal_text, split_of_file, split_of_folder, suffix_of
from workers.data.sources.listing import Listing

OUTSIDE = "it lies outside the data's folder, which needs `data.allow_outside: true`"

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|\w+://|~/")
_URL = re.compile(r"\w\w+://")


def normal_path(text: str) -> str:
    return normal_text(text).strip("\ufeff \t\r\n\xa0").replace("\\", "/").removeprefix("file://")


class TablePaths:
    """Paths start at the table. Where its first rows do not, their ends are looked for below it."""

    def __init__(self, table: File, listing: Listing, first_paths: Iterable[str]) -> None:
        self._table, self._listing, self._catalog = table, listing, listing.catalog
        self._folder = folder = posixpath.dirname(table.name)
        self._below = posixpath.dirname(folder) if posixpath.basename(folder).lower() == "annotations" else folder
        self._starts = [folder, posixpath.join(folder, "images")]
        if listing.images is not None:
            self._below, self._starts = listing.images, [listing.images, folder]
        paths = [path for path in map(normal_path, first_paths) if path]
        self._direct = any(not _ABSOLUTE.match(path) and self._from_start(path) for path in paths)
        # How many leading folders are another machine's. The rows agree on it, so a missing file is not mistaken.
        votes = Counter((_kind(path), dropped) for path in paths if (dropped := self._least_to_drop(path)) is not None)
        self._to_drop = {kind: dropped for (kind, dropped), _ in reversed(votes.most_common())}

    def find(self, text: str) -> int:
        """The file's id in the catalog."""
        path = normal_path(text)
        found = self._absolute(path) if _ABSOLUTE.match(path) else self._relative(path)
        if found is None:
            raise Unusable("not found")
        return found

    def _relative(self, path: str) -> int | None:
        if found := self._from_start(path):
            return found
        name = posixpath.normpath(posixpath.join(self._folder, path))
        if name.split("/")[0] != "..":
            return None if self._direct else self._by_end(path)
        if self._table.member:
            raise Unusable("it lies outside the archive")
        full = posixpath.normpath(posixpath.join(self._listing.root, name))
        return self._in_root(full) if self._is_in_root(full) else self._outside(full)

    def _absolute(self, path: str) -> int | None:
        path = path if _URL.match(path) else posixpath.normpath(path)
        on_volume = path.partition("://")[2] if self._listing.volume.url and _URL.match(path) else path
        if self._is_in_root(on_volume) and (found := self._in_root(on_volume)):
            return found
        found = self._by_end(path)
        there = None if _URL.match(path) else self._listing.reader.volume("").stat(path)
        if there and not (found and self._catalog.file(found).size == there.size):  # no mere copy of one inside
            return self._outside(path, local=True)
        if found is None and _URL.match(path):
            raise Unusable("it is a URL, which img2dataset can download")
        return found

    def _is_in_root(self, full: str) -> bool:
        return full.startswith(f"{self._listing.root.rstrip('/')}/")

    def _in_root(self, full: str) -> int | None:
        return self._named(full.removeprefix(self._listing.root).lstrip("/"))

    def _outside(self, full: str, *, local: bool = False) -> int | None:
        if not self._listing.source.allow_outside:
            raise Unusable(OUTSIDE)
        volume = self._listing.reader.volume("") if local else self._listing.volume
        stat = volume.stat(full)
        return self._catalog.add_outside(File(full, volume.url, full, stat.size, stat.stamp)) if stat else None

    def _from_start(self, path: str) -> int | None:
        names = (posixpath.normpath(posixpath.join(start, path)) for start in self._starts)
        return next(filter(None, map(self._named, names)), None)

    def _named(self, name: str) -> int | None:
        found = [(i, n) for i, n in self._catalog.named(name) if _ends_as(n, name)]
        found = [item for item in found if item[1] == name] or found
        return found[0][0] if len(found) == 1 else None

    def _ending_in(self, parts: list[str]) -> list[tuple[int, str]]:
        below = f"{self._below}/" if self._below else ""
        found = self._catalog.ending_in(parts[-1])
        return [(i, name) for i, name in found if name.startswith(below) and _ends_as(name, "/".join(parts))]

    def _least_to_drop(self, path: str) -> int | None:
        parts = _parts(path)
        if not parts or not self._ending_in(parts[-1:]):
            return None
        return next(dropped for dropped in range(len(parts)) if self._ending_in(parts[dropped:]))

    def _by_end(self, path: str) -> int | None:
        dropped = self._to_drop.get(_kind(path))
        if dropped is None and (dropped := self._least_to_drop(path)) is None:
            return None
        parts = _parts(path)
        parts = parts[min(dropped, len(parts) - 1) :]
        found = self._ending_in(parts) if parts else []
        if len(found) > 1 and (direct := self._from_start("/".join(parts))):
            return direct
        if len(found) > 1 and (split := split_of_file(self._table.name)):
            found = [(i, name) for i, name in found if split_of_folder(posixpath.dirname(name)) == split] or found
        if len(found) > 1:
            raise UsageError(
                f"data.images: {self._table.name} names {path}, which may be {some(name for _, name in found)}. "
                "Give the folder that its paths start at."
            )
        return found[0][0] if found else None


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _kind(path: str) -> str:
    """Paths of one kind begin alike."""
    return "/".join(_parts(path)[:-1][:1]) if _ABSOLUTE.match(path) else "relative"


def _ends_as(name: str, end: str) -> bool:
    """In any case, and also if `end` leaves out an image's ending."""
    name, end = f"/{name.casefold()}", f"/{end.casefold()}"
    return name.endswith(end) or (suffix_of(name) in IMAGE_SUFFIXES and name.rpartition(".")[0].endswith(end))
