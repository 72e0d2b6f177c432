"""Gives read-only access to the folder or remote file system that holds a user's data."""

import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import IO, Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from schemas.jobs import WorkerConfig
from workers.io.open import open_file_system
from workers.io.retry import DATA_SOURCE, Retrier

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

    def read(self, path: str, start: int, size: int) -> bytes:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib costs as much as the read)
            if start:
                file.seek(start)
            return file.read(size)

    def open(self, path: str, size: int) -> IO[bytes]:
        return Path(path).open("rb")

    def local_copy(self, path: str, download_to: Path) -> Path:
        return Path(path)


def _local_stat(path: str) -> Stat:
    try:
        stat = os.stat(path)  # noqa: PTH116
    except OSError:  # a link that leads nowhere
        return Stat(path, False, -1, "")
    size = stat.st_size if S_ISREG(stat.st_mode) else -1
    # The ctime also changes with `chmod`, and when another file is put in its place.
    return Stat(path, S_ISDIR(stat.st_mode), size, f"{stat.st_mtime_ns}:{stat.st_ctime_ns}")


class _RemoteVolume(Volume):
    """Reads through fsspec. A lasting fault raises `StoreError`, which no reader mistakes for a damaged file."""

    def __init__(self, url: str, fs: Any, retry: Retrier) -> None:
        self.url, self._fs, self._retry = url, fs, retry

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

    def read(self, path: str, start: int, size: int) -> bytes:
        data = bytes(self._retry(lambda: self._fs.cat_file(path, start=start, end=start + size))) if size else b""
        return data[start : start + size] if len(data) > size else data  # some web servers ignore ranges

    def open(self, path: str, size: int) -> IO[bytes]:
        return io.BufferedReader(_RangeReader(self, path, size), _READ_AHEAD)

    def local_copy(self, path: str, download_to: Path) -> Path:
        self._retry(lambda: self._fs.get_file(path, str(download_to)))
        return download_to


def _remote_stat(info: dict[str, Any]) -> Stat:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key) is not None), "")
    size = -1 if info.get("size") is None else info["size"]
    return Stat(info["name"], info["type"] == "directory", size, str(version))


class _RangeReader(io.RawIOBase):
    def __init__(self, volume: Volume, path: str, size: int) -> None:
        self._volume, self._path, self._size = volume, path, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._volume.read(self._path, self._position, max(min(len(buffer), self._size - self._position), 0))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_volume(url: str, worker_config: WorkerConfig) -> tuple[Volume, str]:
    """Returns the volume of a URL, and the URL's path within that volume."""
    if "://" not in url:
        return Volume(), Path(url).as_posix()
    # A listing kept from an earlier call would hide new files. The Hub and archives cannot do without theirs.
    keeps_listings = "hf://" in url or "::" in url
    fresh = {"skip_instance_cache": True} if keeps_listings else {"use_listings_cache": False}
    options = worker_config.data_options_for(url) | fresh
    fs, path, retry = open_file_system(url, options, worker_config.retry_for, DATA_SOURCE)
    return Volume() if isinstance(fs, LocalFileSystem) else _RemoteVolume(url, fs, retry), path
