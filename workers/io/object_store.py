"""Implements the store's file operations on fsspec, with retries and scratch folders. No write is ever partial."""

import contextlib
import functools
import hashlib
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from schemas.urls import without_url_secrets
from workers.io.connection import Connection
from workers.io.faults import fault_of, http_status
from workers.io.transfers import download_parts

R = TypeVar("R", bound=BaseModel)
BlobContents = Callable[[], Iterable[bytes | memoryview]]
"""Gives the bytes of a file in chunks. It may be called several times, and from two threads at once."""

TEMPORARY_PREFIX = ".tmp-"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(2**22), b"")


def write_chunks(path: Path, contents: BlobContents) -> int:
    """Writes a local file, and returns its size."""
    with path.open("wb") as file:
        file.writelines(contents())
        return file.tell()


def _sha256_of_contents(contents: BlobContents) -> str:
    sha256 = hashlib.sha256()
    for chunk in contents():
        sha256.update(chunk)
    return sha256.hexdigest()


class Files:
    """Accesses the files under one root, by relative paths with forward slashes. Lasting faults raise `StoreError`."""

    is_local = False

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._root: str = connection.root.rstrip("/")
        self._retry = connection.retry

    @property
    def _fs(self) -> Any:
        return self._connection.fs

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root

    def location(self, path: str = "") -> str:
        """Returns the path or URL as a user would type it, without any credentials."""
        return without_url_secrets(f"{self._connection.location.rstrip('/')}/{path}".removesuffix("/"))

    def can_fence(self, existing: str) -> bool:
        """Returns whether `create` is atomic, so that exactly one of several concurrent writers succeeds.

        `existing` is a small file that it may use to find out.
        """
        return False

    def keeps_deleted_files(self, existing: str) -> str | None:
        """Names the setting, if it can be seen, by which deleted files such as `existing` go on taking space."""
        return None

    def forbids_deleting(self) -> bool:
        try:
            self._delete(f"{TEMPORARY_PREFIX}absent")
        except Exception as error:
            return fault_of(error) == "denied"
        return False

    def read(self, path: str) -> bytes | None:
        try:
            return self._retry(lambda: self._read(path))
        except FileNotFoundError:
            return None

    def read_record(self, path: str, kind: type[R]) -> R | None:
        """Returns the JSON file as a `kind`, or None if it is absent or damaged."""
        with contextlib.suppress(ValidationError, NotADirectoryError):
            return kind.model_validate_json(self.read(path) or b"")
        return None

    def read_range(self, path: str, start: int, end: int) -> bytes | None:
        try:
            return self._retry(lambda: self._read_range(path, start, end))
        except FileNotFoundError:
            return None

    def names(self, folder: str) -> list[str]:
        try:
            names = self._retry(lambda: self._names(folder))
        except FileNotFoundError:
            return []
        return sorted(name for name in names if not name.startswith(TEMPORARY_PREFIX))

    def subfolders(self, folder: str, prefix: str = "") -> list[str]:
        """Returns the names of the subfolders that begin with `prefix`, and hold any file."""
        try:
            return sorted(set(self._retry(lambda: self._subfolders(folder, prefix))))
        except FileNotFoundError:
            return []

    def walk(self, folder: str) -> list[str]:
        """Returns the paths of all files below the folder."""
        try:
            found = self._retry(lambda: self._fs.find(self._full(folder)))
        except FileNotFoundError:
            return []
        paths = (path.removeprefix(f"{self._root}/") for path in found if not path.endswith("/"))
        return sorted(path for path in paths if path != folder and f"/{TEMPORARY_PREFIX}" not in path)

    def copy_from(self, source: "Files", path: str, *, link: bool = False) -> None:
        """Copies a file to the same path here. With `link`, the two may share their bytes on the disk."""
        if not self._retry(lambda: self._copied_directly(source, path, link)):
            with source.scratch() as scratch:
                local = source._retry(lambda: source._fetch(path, scratch / "copy"))
                self._retry(lambda: self._put(path, functools.partial(chunks_of, local)))

    def write(self, path: str, data: bytes) -> None:
        self._retry(lambda: self._write(path, data))

    def grow(self, path: str, data: bytes) -> None:
        """Writes a file that a reader follows, and whose new contents usually begin with the old."""
        self.write(path, data)

    def create(self, path: str, data: bytes) -> bool:
        """Writes the file if it is absent, and returns whether it then holds `data`.

        Callers make `data` unique, which distinguishes a lost reply from another writer's success.
        """

        def attempt() -> bool:
            try:
                self._create(path, data)
            except Exception as error:
                # File systems disagree on how they report a taken name, so ask what is there.
                try:
                    return self._read(path) == data
                except FileNotFoundError:
                    raise error from None
            return True

        return self._retry(attempt)

    def add_record(self, path: str, record: R, *, replace: bool = False) -> R:
        """Stores the record and returns it. Without `replace`, a readable one that exists stays and is returned."""
        data = record.model_dump_json().encode()
        if not replace:
            if self.create(path, data):
                return record
            if first := self.read_record(path, type(record)):
                return first
        self.write(path, data)
        return record

    def put(self, path: str, contents: BlobContents) -> tuple[int, str]:
        """Stores a large file, and returns its size and its SHA-256, which a second thread computes meanwhile."""
        with ThreadPoolExecutor(1) as thread:
            sha256 = thread.submit(_sha256_of_contents, contents)
            return self._retry(lambda: self._put(path, contents)), sha256.result()

    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        """Returns a context manager with a folder for `fetch` to download to."""
        return scratch_folder()

    def fetch(self, path: str, scratch: Path) -> tuple[Path, str]:
        """Returns a local file with the contents of `path`, downloaded to `scratch` if need be, and its SHA-256."""
        download_to = scratch / secrets.token_hex(8)

        def attempt() -> tuple[Path, str]:
            local = self._fetch(path, download_to)
            return local, sha256_of(local)

        return self._retry(attempt)

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._retry(lambda: self._delete(path))

    def delete_folder(self, folder: str) -> None:
        """Deletes a folder that has no subfolders."""
        with contextlib.suppress(FileNotFoundError):
            self._retry(lambda: self._delete_folder(folder))

    def leftovers(self) -> list[str]:
        """Returns the temporary files that killed writers abandoned long ago."""
        return []

    def _copied_directly(self, source: "Files", path: str, link: bool) -> bool:
        """Copies the file without passing its bytes through this process, if that is possible."""
        return False

    def _read(self, path: str) -> bytes:
        return bytes(self._fs.cat_file(self._full(path)))

    def _read_range(self, path: str, start: int, end: int) -> bytes:
        return bytes(self._fs.cat_file(self._full(path), start=start, end=end))

    def _names(self, folder: str) -> list[str]:
        own = self._full(folder)
        entries = (entry.rstrip("/") for entry in self._fs.ls(own, detail=False))
        return [entry.rpartition("/")[2] for entry in entries if entry != own]

    def _subfolders(self, folder: str, prefix: str) -> list[str]:
        found = []
        for name in self._names(folder):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if name.startswith(prefix) and self._names(f"{folder}/{name}"):
                    found.append(name)
        return found

    def _make_parent(self, path: str) -> None:
        self._fs.makedirs(self._full(path).rpartition("/")[0], exist_ok=True)

    def _write(self, path: str, data: bytes) -> None:
        self._make_parent(path)
        self._fs.pipe_file(self._full(path), data)

    def _create(self, path: str, data: bytes) -> None:
        self._make_parent(path)
        # This check is for servers that ignore or reject the condition. There, `WriterLock` allows only one writer.
        with contextlib.suppress(FileNotFoundError):
            self._read(path)
            raise FileExistsError(path)
        try:
            self._fs.pipe_file(self._full(path), data, mode="create")
        except Exception as error:
            if http_status(error) != HTTPStatus.NOT_IMPLEMENTED:
                raise
            self._fs.pipe_file(self._full(path), data)

    def _put(self, path: str, contents: BlobContents) -> int:
        # From a file, parts can be sent in parallel and repeated, with no second copy in memory.
        with self.scratch() as folder:
            size = write_chunks(folder / "blob", contents)
            self._retry(lambda: self._upload(folder / "blob", path))
            return size

    def _upload(self, source: Path, path: str) -> None:
        self._make_parent(path)
        self._fs.put_file(str(source), self._full(path))

    def _fetch(self, path: str, download_to: Path) -> Path:
        size = self._fs.size(self._full(path))
        download_parts(functools.partial(self._read_range, path), size, download_to, self._retry)
        return download_to

    def _delete(self, path: str) -> None:
        self._fs.rm_file(self._full(path))

    def _delete_folder(self, folder: str) -> None:
        for name in self._names(folder):  # not `rm`, which would read brackets in the path as a pattern
            with contextlib.suppress(FileNotFoundError):
                self._delete(f"{folder}/{name}")
        self._fs.rmdir(self._full(folder))


_PREFIX = "cascade-scratch-"
_GRACE_SECONDS = 60  # a new folder is not locked yet


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder. The first call also deletes the folders of killed processes."""
    _sweep(tempfile.gettempdir())
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name, FileLock(Path(name, "lock")):
        yield Path(name)


@functools.cache
def _sweep(parent: str) -> None:
    for folder in Path(parent).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # the folder is in use, or is another user's
            if time.time() - folder.stat().st_mtime > _GRACE_SECONDS:
                with FileLock(folder / "lock", timeout=0):
                    shutil.rmtree(folder, ignore_errors=True)
