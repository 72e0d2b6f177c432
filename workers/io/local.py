"""Implements the store's file operations for a local or shared folder, where fsspec's are not atomic or flushed."""

import contextlib
import errno
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from schemas.errors import UsageError
from workers.io.object_store import TEMPORARY_PREFIX, BlobContents, Files, write_chunks

_NOT_IMPLEMENTED = {errno.ENOSYS, errno.EOPNOTSUPP}
_NO_HARD_LINKS = {errno.EPERM, errno.EINVAL, errno.EXDEV, errno.EMLINK, *_NOT_IMPLEMENTED}
_ABANDONED_SECONDS = 24 * 3600


class LocalFiles(Files):
    """Writes each file under a temporary name, flushes it to disk, and then renames or hard-links it into place."""

    is_local = True

    def location(self, path: str = "") -> str:
        return str(Path(self._full(path)))

    def can_fence(self, existing: str) -> bool:
        def probe() -> bool:
            with self._staged("probe") as staged, self._staged("probe") as link:
                staged.touch()
                return _linked(staged, link)

        return self._retry(probe)

    def scratch(self) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(Path())  # files are read in place

    def grow(self, path: str, data: bytes) -> None:
        def in_place(offset: int) -> None:
            with Path(self._full(path)).open("r+b") as file:
                file.seek(offset)
                file.write(data[offset:])

        # A reader that holds the file open would not see a replacement.
        if (old := self.read(path)) is None or not data.startswith(old):
            self.write(path, data)
        elif old != data:
            self._retry(lambda: in_place(len(old)))

    def leftovers(self) -> list[str]:
        found = []
        for path in Path(self._root).rglob(f"{TEMPORARY_PREFIX}*"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    found.append(path.relative_to(self._root).as_posix())
        return found

    @contextlib.contextmanager
    def _staged(self, path: str) -> Iterator[Path]:
        """Yields a temporary path beside `path`, and removes it afterwards."""
        folder = Path(self._full(path)).parent
        _make_folders(folder)
        staged = folder / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
        try:
            yield staged
        except OSError as error:
            if error.errno in _NOT_IMPLEMENTED:
                raise UsageError(
                    f"The file system of {self._root} cannot rename files ({error.strerror}), so nothing can be saved "
                    "there safely. If it is a mounted bucket, as with mountpoint-s3, give the bucket's URL instead."
                ) from None
            raise
        finally:
            with contextlib.suppress(FileNotFoundError, PermissionError):  # a mount may forbid deleting
                staged.unlink()
        _sync(folder)

    def _copied_directly(self, source: Files, path: str, link: bool) -> bool:
        if not (link and source.is_local):
            return False
        with self._staged(path) as staged:
            if is_linked := _linked(Path(source.location(path)), staged):
                staged.replace(self._full(path))
        return is_linked

    def _read_range(self, path: str, start: int, end: int) -> bytes:
        with Path(self._full(path)).open("rb", buffering=0) as file:
            file.seek(start)
            return file.read(end - start)

    def _names(self, folder: str) -> list[str]:
        return [path.name for path in Path(self._full(folder)).iterdir()]

    def _write(self, path: str, data: bytes) -> None:
        with self._staged(path) as staged:
            staged.write_bytes(data)
            _sync(staged)
            staged.replace(self._full(path))

    def _create(self, path: str, data: bytes) -> None:
        final = Path(self._full(path))
        with self._staged(path) as staged:
            staged.write_bytes(data)
            _sync(staged)
            if not _linked(staged, final):
                if final.exists():
                    raise FileExistsError(final)
                staged.rename(final)  # two writers may both succeed here: see `can_fence`

    def _put(self, path: str, contents: BlobContents) -> int:
        with self._staged(path) as staged:
            size = write_chunks(staged, contents)
            _sync(staged)
            staged.replace(self._full(path))
        return size

    def _fetch(self, path: str, download_to: Path) -> Path:
        return Path(self._full(path))

    def _delete_folder(self, folder: str) -> None:
        shutil.rmtree(self._full(folder))


def _linked(source: Path, link: Path) -> bool:
    """Creates the hard link. Returns False if the file system has no hard links."""
    try:
        os.link(source, link)
    except OSError as error:
        if error.errno in _NO_HARD_LINKS:
            return False
        raise
    return True


def _make_folders(folder: Path) -> None:
    if not folder.is_dir():
        _make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some network mounts cannot sync
            raise
    finally:
        os.close(descriptor)
