"""The files of a source and what tables say of them, kept on disk, since there may be many millions."""

import contextlib
import hashlib
import itertools
import pickle
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from schemas.prepared import Skipped, Split
from workers.data.sources.files import File, key_of

# The pickles never leave this process's private database.
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE files (id INTEGER PRIMARY KEY, name, key, suffix, chosen, size, stamp, file);
    CREATE TABLE claims (file, claim);
    CREATE INDEX claims_by_file ON claims (file);
    CREATE TABLE skipped (source, reason, PRIMARY KEY (source, reason)) WITHOUT ROWID;
    CREATE TABLE units (unit);
    CREATE TABLE folded (id, name, own);
"""


class Claim(NamedTuple):
    """What one row of a table says of an image."""

    table: str
    layout: str
    captions: list[str]
    columns: dict[str, Any]
    split: Split
    embeddings: Any = None


class Listed(NamedTuple):
    file: File
    chosen: bool
    """Whether `data.path` names it, and not only something beside it."""
    claims: list[Claim]


class Catalog:
    def __init__(self) -> None:
        # Without a name, SQLite deletes it however the process ends.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_TABLES)
        self._folded = False

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._db.close()

    def add(self, file: File, *, chosen: bool = True) -> int:
        row = (file.name, key_of(file.name), file.suffix, chosen, file.size, file.stamp, pickle.dumps(tuple(file)))
        return self._db.execute("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid or 0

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
        return Counter(
            dict(self._db.execute("SELECT suffix, count() FROM files WHERE chosen >= ? GROUP BY 1", (chosen,)))
        )

    def files(self, suffixes: Collection[str], *, chosen: bool = False, most: int = -1) -> Iterator[File]:
        query = f"SELECT file FROM files WHERE suffix IN ({_marks(suffixes)}) AND chosen >= ? ORDER BY name LIMIT ?"
        return (_file(file) for (file,) in self._db.execute(query, (*suffixes, chosen, most)))

    def unaccompanied(self, suffixes: Collection[str], images: Collection[str]) -> list[File]:
        """Those that share their key with no image."""
        query = f"""SELECT file FROM files WHERE suffix IN ({_marks(suffixes)})
            AND key NOT IN (SELECT key FROM files WHERE suffix IN ({_marks(images)})) ORDER BY name"""
        return [_file(file) for (file,) in self._db.execute(query, (*suffixes, *images))]

    def repeats_loose(self, mark: int, loose: int, suffixes: Collection[str]) -> bool:
        """Whether most such files since `mark` are also among those up to `loose`, by their own names and sizes."""
        query = f"SELECT name, size FROM files WHERE id {{}} ? AND suffix IN ({_marks(suffixes)})"

        def owns(rows: Iterable[tuple[str, int]]) -> Iterator[tuple[str, int]]:
            return ((name.rpartition("/")[2], size) for name, size in rows)

        sample = set(itertools.islice(owns(self._db.execute(query.format(">"), (mark, *suffixes))), 20))
        earlier = owns(self._db.execute(query.format("<="), (loose, *suffixes)))
        return 2 * len(sample.intersection(earlier)) > len(sample)

    def named(self, name: str) -> list[tuple[int, str]]:
        """The ids and names of the files of this name, in any case. Without any, of those that add an ending to it."""
        return self._look_up("name", name)

    def ending_in(self, own_name: str) -> list[tuple[int, str]]:
        return self._look_up("own", own_name)

    def _look_up(self, column: str, text: str) -> list[tuple[int, str]]:
        if not self._folded:
            names = ((i, name.casefold()) for i, name in self._db.execute("SELECT id, name FROM files"))
            rows = ((i, name, name.rpartition("/")[2]) for i, name in names)
            self._db.executemany("INSERT INTO folded VALUES (?, ?, ?)", rows)
            self._db.executescript("CREATE INDEX by_name ON folded (name); CREATE INDEX by_own ON folded (own);")
            self._folded = True
        query, text = "SELECT id, files.name FROM folded JOIN files USING (id) WHERE folded.", text.casefold()
        found = self._db.execute(f"{query}{column} = ?", (text,)).fetchall()
        return found or self._db.execute(f"{query}{column} BETWEEN ? AND ?", (f"{text}.", f"{text}.~")).fetchall()

    def file(self, number: int) -> File:
        return _file(self._db.execute("SELECT file FROM files WHERE id = ?", (number,)).fetchone()[0])

    def add_outside(self, file: File) -> int:
        known = [number for number, name in self.named(file.name) if name == file.name]
        if known:
            return known[0]
        number = self.add(file)
        self._db.execute("INSERT INTO folded VALUES (?, ?, '')", (number, file.name.casefold()))
        return number

    def claim(self, file: int, claim: Claim) -> None:
        self._db.execute("INSERT INTO claims VALUES (?, ?)", (file, pickle.dumps(claim)))

    def groups(self) -> Iterator[list[Listed]]:
        """The files that share a key, key after key."""
        rows = self._db.execute(
            "SELECT key, id, chosen, files.file, claim FROM files LEFT JOIN claims ON claims.file = id "
            "ORDER BY key, name, id, claims.rowid"
        )
        for _, group in itertools.groupby(rows, key=lambda row: row[0]):
            listed: dict[int, Listed] = {}
            for _, number, chosen, file, claim in group:
                if number not in listed:
                    listed[number] = Listed(_file(file), chosen, [])
                if claim:
                    listed[number].claims.append(pickle.loads(claim))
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


def _file(pickled: bytes) -> File:
    return File(*pickle.loads(pickled))


def _marks(values: Collection[str]) -> str:
    return ", ".join("?" * len(values))
