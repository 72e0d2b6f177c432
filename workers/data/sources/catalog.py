"""Keeps a source's files and their table rows in a temporary SQLite database, since there may be millions."""

import hashlib
import itertools
import pickle
import sqlite3
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from schemas.records.prepared import Skipped, Split
from workers.data.captions import normalize_text
from workers.data.sources.files import IMAGE_SUFFIXES, TEXT_SUFFIXES, File, key_of, suffix_of

# The pickles never leave this process's private database.
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE files (id INTEGER PRIMARY KEY, name, key, suffix, chosen, size, stamp, file);
    CREATE TABLE annotations (file INTEGER, annotation);  -- without the type, a join cannot use the index
    CREATE INDEX annotations_by_file ON annotations (file);
    CREATE TABLE skipped (source, reason, PRIMARY KEY (source, reason)) WITHOUT ROWID;
    CREATE TABLE units (unit);
    CREATE TABLE endings (id, bare, backwards);
    CREATE TABLE paths (file, owner, path, PRIMARY KEY (file, owner)) WITHOUT ROWID;
"""


class Annotation(NamedTuple):
    """A table row that describes an image. `split` is the split that the table's name implies."""

    table: str
    layout: str
    captions: list[str]
    columns: dict[str, Any]
    split: Split
    embeddings: Any = None
    caption_file: File | None = None  # set if the "table" is a folder of caption files


class ListedFile(NamedTuple):
    """A file with its annotations. `chosen` says whether `data.path` names it, or it only lies beside one that is."""

    file: File
    chosen: bool
    annotations: list[Annotation]


class Catalog:
    max_rows: int | None = None  # how many rows to read from each table, if only a sample is wanted

    def __init__(self) -> None:
        # Without a name, SQLite deletes it however the process ends.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_TABLES)
        self._indexed = 0

    def close(self) -> None:
        self._db.close()

    def add(self, file: File, *, chosen: bool = True) -> int:
        row = (file.name, key_of(file.name), file.suffix, chosen, file.size, file.stamp, pickle.dumps(tuple(file)))
        return self._db.execute("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid or 0

    def would_list(self, path: str) -> bool:
        """Returns whether a file with this name would be in the catalog if it existed."""
        return True

    def mark(self) -> int:
        return int(self._db.execute("SELECT coalesce(max(id), 0) FROM files").fetchone()[0])

    def drop_since(self, mark: int) -> None:
        self._db.execute("DELETE FROM files WHERE id > ?", (mark,))

    def drop_unchosen(self) -> None:
        self._db.execute("DELETE FROM files WHERE NOT chosen")

    def fingerprint(self) -> str:
        contents = hashlib.sha256()
        for query in ("SELECT name, size, stamp, chosen FROM files ORDER BY name", "SELECT * FROM skipped"):
            rows = self._db.execute(query)
            while some := rows.fetchmany(1000):
                contents.update(repr(some).encode())
        return contents.hexdigest()

    def suffixes(self, *, chosen: bool = False) -> Counter[str]:
        query = "SELECT suffix, count() FROM files WHERE chosen >= ? GROUP BY 1"
        return Counter(dict(self._db.execute(query, (chosen,))))

    def files(self, suffixes: Collection[str], *, chosen: bool = False, limit: int = -1) -> Iterator[File]:
        query = f"SELECT file FROM files WHERE suffix IN ({_marks(suffixes)}) AND chosen >= ? ORDER BY name LIMIT ?"
        return (_file(file) for (file,) in self._db.execute(query, (*suffixes, chosen, limit)))

    def unaccompanied(self, suffixes: Collection[str], images: Collection[str]) -> list[File]:
        """Returns the files with these suffixes that share their key with no image."""
        query = f"""SELECT file FROM files WHERE suffix IN ({_marks(suffixes)})
            AND key NOT IN (SELECT key FROM files WHERE suffix IN ({_marks(images)})) ORDER BY name"""
        return [_file(file) for (file,) in self._db.execute(query, (*suffixes, *images))]

    def has_images_in(self, folder: str) -> bool:
        query = f"SELECT 1 FROM files WHERE name BETWEEN ? AND ? AND suffix IN ({_marks(IMAGE_SUFFIXES)}) LIMIT 1"
        return bool(self._db.execute(query, (f"{folder}/", f"{folder}0", *IMAGE_SUFFIXES)).fetchone())

    def names_with(self, word: str) -> Iterator[str]:
        return (name for (name,) in self._db.execute("SELECT name FROM files WHERE name LIKE ?", (f"%{word}%",)))

    def has_image(self, stem: str) -> bool:
        self.index_names()
        return bool(self.ending_in(stem.lstrip("/"), whole=stem.startswith("/")))

    def index_names(self) -> None:
        """Indexes the files added so far for `ending_in`. Names are reversed, since an index only finds prefixes."""

        def endings(number: int, name: str, suffix: str) -> Iterator[tuple[int, bool, str]]:
            yield number, False, _backwards(name)
            if suffix in IMAGE_SUFFIXES:
                yield number, True, _backwards(name.rpartition(".")[0])

        rows = self._db.execute("SELECT id, name, suffix FROM files WHERE id > ?", (self._indexed,))
        self._db.executemany("INSERT INTO endings VALUES (?, ?, ?)", (end for row in rows for end in endings(*row)))
        self._db.execute("CREATE INDEX IF NOT EXISTS by_ending ON endings (backwards)")
        self._db.execute("CREATE INDEX IF NOT EXISTS by_name ON files (name)")
        self._indexed = self.mark()

    def ending_in(self, path: str, below: str = "", *, whole: bool = False) -> list[tuple[int, str]]:
        """Returns up to 50 ids and names that end in `path`, in any case. If none do, image suffixes are ignored."""
        start = _backwards(path)
        found = self._db.execute(
            "SELECT id, name, bare FROM endings JOIN files USING (id) "
            "WHERE backwards BETWEEN ? AND ? AND substr(name, 1, ?) = ? LIMIT 50",
            (start, start if whole else start + "\U0010ffff", len(below), below),
        ).fetchall()
        return [row[:2] for row in found if not row[2]] or [row[:2] for row in found]

    def first_path_to(self, file: int, table: str, path: str) -> str:
        self._db.execute("INSERT OR IGNORE INTO paths VALUES (?, ?, ?)", (file, table, path))
        return str(self._db.execute("SELECT path FROM paths WHERE file = ? AND owner = ?", (file, table)).fetchone()[0])

    def file(self, number: int) -> File:
        return _file(self._db.execute("SELECT file FROM files WHERE id = ?", (number,)).fetchone()[0])

    def add_outside(self, file: File) -> int:
        if not (known := [number for number, name in self.ending_in(file.name, whole=True) if name == file.name]):
            known = [self.add(file)]
            self.index_names()
        return known[0]

    def annotate(self, file: int, annotation: Annotation) -> None:
        self._db.execute("INSERT INTO annotations VALUES (?, ?)", (file, pickle.dumps(annotation)))

    def groups(self) -> Iterator[list[ListedFile]]:
        """Yields the groups of files that share a key, in the order of their keys."""
        rows = self._db.execute(
            "SELECT key, id, chosen, files.file, annotation FROM files LEFT JOIN annotations ON annotations.file = id "
            "ORDER BY key, name, id, annotations.rowid"
        )
        for _, group in itertools.groupby(rows, key=lambda row: row[0]):
            listed: dict[int, ListedFile] = {}
            for _, number, chosen, file, annotation in group:
                if number not in listed:
                    listed[number] = ListedFile(_file(file), chosen, [])
                if annotation:
                    listed[number].annotations.append(pickle.loads(annotation))
            yield list(listed.values())

    def skip(self, item: Skipped) -> None:
        self._db.execute("INSERT OR IGNORE INTO skipped VALUES (?, ?)", (item.source, item.reason))

    def unskip(self, reason_part: str) -> None:
        self._db.execute("DELETE FROM skipped WHERE instr(reason, ?)", (reason_part,))

    def skipped(self) -> Iterator[tuple[str, str]]:
        return self._db.execute("SELECT * FROM skipped")

    def add_unit(self, unit: Any) -> None:
        self._db.execute("INSERT INTO units VALUES (?)", (pickle.dumps(unit),))

    def units(self) -> Iterator[Any]:
        return (pickle.loads(unit) for (unit,) in self._db.execute("SELECT unit FROM units ORDER BY rowid"))


def _backwards(name: str) -> str:
    return f"/{name.casefold()}"[::-1]


def _file(pickled: bytes) -> File:
    return File(*pickle.loads(pickled))


def _marks(values: Collection[str]) -> str:
    return ", ".join("?" * len(values))


_MIN_FILES = 20_000
_MIN_ROWS = 1000
_EXAMPLE_SUFFIXES = {*IMAGE_SUFFIXES, *TEXT_SUFFIXES, "json", "cls"}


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
        self._sampled_suffixes = {"", *IMAGE_SUFFIXES}
        self._db.create_function("draw", 1, _draw)

    def add(self, file: File, *, chosen: bool = True) -> int:
        if not self.would_list(file.name):
            return 0
        number = super().add(file, chosen=chosen)
        if (suffix := file.suffix) in _EXAMPLE_SUFFIXES:
            self._kept[suffix] += 1
            if self._kept[suffix] > self._files:
                self._subsample(suffix)
        return number

    def would_list(self, path: str) -> bool:
        return self.share == 1 or suffix_of(path) not in self._sampled_suffixes or _draw(path) < self.share

    def _subsample(self, crowded: str) -> None:
        if crowded in self._sampled_suffixes:
            self.share /= 2
            self.max_rows = round(self._rows / self.share)
        self._sampled_suffixes.add(crowded)
        for suffix in self._sampled_suffixes & self._kept.keys():
            query = "DELETE FROM files WHERE suffix = ? AND draw(name) >= ?"
            self._kept[suffix] -= self._db.execute(query, (suffix, self.share)).rowcount


def _draw(path: str) -> float:
    own = normalize_text(path).replace("\\", "/").rpartition("/")[2]
    return zlib.crc32(own.partition(".")[0].lower().encode()) / 2**32
