"""A catalog of only a part of a large source, for a quick look at it."""

import zlib
from collections import Counter

from workers.data.captions import normal_text
from workers.data.sources.catalog import Catalog
from workers.data.sources.files import IMAGE_SUFFIXES, TEXT_SUFFIXES, File, suffix_of

_MIN_FILES = 20_000
_MIN_ROWS = 1000
_OF_EXAMPLES = {*IMAGE_SUFFIXES, *TEXT_SUFFIXES, "json", "cls"}


class SampledCatalog(Catalog):
    """A catalog that keeps only a sample of a large source, for a quick look at it.

    Files are sampled by a hash of their name up to the first dot, so an image stays with its caption file and its row.
    """

    def __init__(self, examples: int) -> None:
        super().__init__()
        self._files = max(_MIN_FILES, 5 * examples)
        self.max_rows = self._rows = max(_MIN_ROWS, 5 * examples)
        self.share = 1.0
        self._kept = Counter[str]()
        # Other suffixes are sampled only once they have many files, since a few such files may be tables.
        self._thinned = {"", *IMAGE_SUFFIXES}
        self._db.create_function("draw", 1, _draw)

    def add(self, file: File, *, chosen: bool = True) -> int:
        if not self.would_list(file.name):
            return 0
        number = super().add(file, chosen=chosen)
        if (suffix := file.suffix) in _OF_EXAMPLES:
            self._kept[suffix] += 1
            if self._kept[suffix] > self._files:
                self._thin(suffix)
        return number

    def would_list(self, path: str) -> bool:
        return self.share == 1 or suffix_of(path) not in self._thinned or _draw(path) < self.share

    def _thin(self, crowded: str) -> None:
        if crowded in self._thinned:
            self.share /= 2
            self.max_rows = round(self._rows / self.share)
        self._thinned.add(crowded)
        for suffix in self._thinned & self._kept.keys():
            query = "DELETE FROM files WHERE suffix = ? AND draw(name) >= ?"
            self._kept[suffix] -= self._db.execute(query, (suffix, self.share)).rowcount


def _draw(path: str) -> float:
    own = normal_text(path).replace("\\", "/").rpartition("/")[2]
    return zlib.crc32(own.partition(".")[0].lower().encode()) / 2**32
