"""Caches pages of remote data on a node's disk, within a size limit."""

import contextlib
import getpass
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from schemas.errors import UsageError

_MAX_DEFAULT_BYTES = 200 * 10**9
_LEFT_AFTER_EVICTION = 0.85
_SUFFIX = ".page"
# The user's folder may hold files that have our names.
_SUBFOLDER = "cascade-cache"


def _default_folder() -> Path:
    try:
        user = str(os.getuid()) if hasattr(os, "getuid") else getpass.getuser()
    except OSError:
        user = "user"
    return Path(tempfile.gettempdir(), f"cascade-cache-{user}")


class PageCache:
    """An LRU cache that processes share, and any may be killed. Readers check what they get, so nothing is flushed."""

    def __init__(self, folder: str | None, limit: int | None) -> None:
        self._folder = Path(folder).expanduser() / _SUBFOLDER if folder else _default_folder()
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = FileLock(self._folder / "lock")
            with self._lock:
                free = shutil.disk_usage(self._folder).free + self._used()
                self.limit = limit or min(free // 4, _MAX_DEFAULT_BYTES)
                self._reserve(0)
        except OSError as error:
            raise UsageError(
                f"data.cache: cannot use {self._folder}: {error.strerror}. Give a folder that every node can write to."
            ) from None

    def _path(self, key: str) -> Path:
        return self._folder / (hashlib.blake2b(key.encode(), digest_size=16).hexdigest() + _SUFFIX)

    def read(self, key: str, start: int, size: int) -> bytes | None:
        try:
            with self._path(key).open("rb", buffering=0) as file:
                file.seek(start)
                data = file.read(size)
            os.utime(file.name)
        except OSError:
            return None
        return data

    def add(self, key: str, page: bytes) -> None:
        """Stores the page, or does nothing if there is no room for it."""
        if len(page) > self.limit:
            return
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # temporary folders get cleaned during long runs
            with self._lock:
                self._reserve(len(page))
                staged = self._folder / "staged"
                staged.write_bytes(page)
                staged.replace(self._path(key))

    def filling(self, key: str) -> FileLock:
        """Returns the lock to hold while fetching a page, so that others wait for it instead of fetching it too."""
        return FileLock(self._folder / f"lock-{self._path(key).name[:2]}")

    def _used(self) -> int:
        """Returns the bytes in use. They are counted before each write, so a kill can only leave the count too high."""
        try:
            return int((self._folder / "used").read_text())
        except (OSError, ValueError):
            return sum(size for _, size, _ in self._pages())

    def _reserve(self, size: int) -> None:
        used = self._used() + size
        if used > self.limit:
            pages = sorted(self._pages())
            used = size + sum(taken for _, taken, _ in pages)
            for _, taken, path in pages:
                if used <= self.limit * _LEFT_AFTER_EVICTION:
                    break
                with contextlib.suppress(OSError):  # Windows keeps a file that is being read
                    Path(path).unlink()
                    used -= taken
        (self._folder / "used").write_text(str(used))

    def _pages(self) -> list[tuple[int, int, str]]:
        with os.scandir(self._folder) as entries:
            stats = [(entry.stat(), entry.path) for entry in entries if entry.name.endswith(_SUFFIX)]
        return [(stat.st_mtime_ns, stat.st_size, path) for stat, path in stats]
