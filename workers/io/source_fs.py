"""Gives read-only access to the folder or remote file system that holds a user's data."""

import functools
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import IO, Any, NamedTuple

from fsspec.utils import glob_translate

from workers.io.connection import Connection
from workers.io.transfers import download_parts

_READ_AHEAD = 2**20
# File systems report a file's revision under one of these keys. The most exact come first.
_VERSION_KEYS = ["ETag", "etag", "blob_id", "md5Hash", "crc32c", "CRC", "mtime", "LastModified", "last_modified"]
_VERSION_KEYS += ["Last-Modified", "updated", "modify", "created"]


class Stat(NamedTuple):
    """Describes a file or folder. `size` is negative if it is unknown, and `stamp` changes when the file does."""

    path: str
    is_folder: bool
    size: int
    stamp: str


def glob_pattern(glob: str) -> re.Pattern[str]:
    return re.compile(glob_translate(glob))


class Volume:
    """Reads this machine's files. `open_volume` returns a subclass for a remote file system."""

    url = ""

    def stat(self, path: str) -> Stat | None:
        return _local_stat(path) if os.path.lexists(path) else None

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Iterator[Stat]:
        """Yields a folder's entries. It may skip files whose names are not `wanted`, which saves their `stat`."""
        with os.scandir(folder) as entries:
            yield from (_local_stat(f"{folder}/{e.name}") for e in entries if wanted(e.name) or e.is_dir())

    def real(self, folder: str) -> str:
        return os.path.realpath(folder)

    def read(self, file: Stat, start: int, size: int) -> bytes:
        with open(file.path, "rb", buffering=0) as opened:  # noqa: PTH123 (pathlib costs as much as the read)
            if start:
                opened.seek(start)
            return opened.read(size)

    def open(self, file: Stat) -> IO[bytes]:
        return Path(file.path).open("rb")

    def local_copy(self, file: Stat, download_to: Path) -> Path:
        return Path(file.path)


def _local_stat(path: str) -> Stat:
    try:
        stat = os.stat(path)  # noqa: PTH116
    except OSError:  # a link that leads nowhere
        return Stat(path, False, -1, "")
    size = stat.st_size if S_ISREG(stat.st_mode) else -1
    # The ctime also changes with `chmod`, and when another file is put in its place.
    return Stat(path, S_ISDIR(stat.st_mode), size, f"{stat.st_mtime_ns}:{stat.st_ctime_ns}")


class RemoteVolume(Volume):
    """Reads through fsspec. A lasting fault raises `StoreError`, which no reader mistakes for a damaged file."""

    def __init__(self, url: str, connection: Connection) -> None:
        self.url = url
        self._connection = connection
        self._retry = connection.retry

    @property
    def _fs(self) -> Any:
        return self._connection.fs

    def stat(self, path: str) -> Stat | None:
        try:
            info = self._retry(lambda: self._fs.info(path))
        except FileNotFoundError:
            return None
        is_page = info.get("mimetype") == "text/html"  # a web server's index of a folder
        return _remote_stat(info | {"name": path} | ({"type": "directory"} if is_page else {}))

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Iterator[Stat]:
        for info in self._retry(lambda: self._fs.ls(folder, detail=True)):
            stat = _remote_stat(info)
            is_query = "://" in stat.path and "?" in stat.path  # such as a link that sorts a web server's index
            if stat.path.rstrip("/") != folder.rstrip("/") and not is_query:
                yield stat if stat.is_folder or stat.size >= 0 else self.stat(stat.path) or stat

    def real(self, folder: str) -> str:
        return folder

    def read(self, file: Stat, start: int, size: int) -> bytes:
        data = self._retry(lambda: self._read_range(file, start, start + size)) if size else b""
        return data[start : start + size] if len(data) > size else data  # some web servers ignore ranges

    def _read_range(self, file: Stat, start: int, end: int) -> bytes:
        return bytes(self._fs.cat_file(file.path, start=start, end=end))

    def open(self, file: Stat) -> IO[bytes]:
        return io.BufferedReader(_RangeReader(self, file), _READ_AHEAD)

    def local_copy(self, file: Stat, download_to: Path) -> Path:
        download_parts(functools.partial(self._read_range, file), file.size, download_to, self._retry)
        return download_to


def _remote_stat(info: dict[str, Any]) -> Stat:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key) is not None), "")
    size = -1 if info.get("size") is None else info["size"]
    return Stat(info["name"], info["type"] == "directory", size, str(version))


class _RangeReader(io.RawIOBase):
    def __init__(self, volume: Volume, file: Stat) -> None:
        self._volume = volume
        self._file = file
        self._size = file.size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._volume.read(self._file, self._position, max(min(len(buffer), self._size - self._position), 0))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
