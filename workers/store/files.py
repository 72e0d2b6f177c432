"""The few file operations that a run needs, each whole-or-absent on folders and object stores."""

import contextlib
import errno
import hashlib
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from schemas.errors import UsageError

# Their servers refuse to create an object that exists, as one atomic step.
_FENCED_PROTOCOLS = {"s3", "s3a", "gs", "gcs", "abfs", "az"}
_NO_HARD_LINKS = {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL}
TEMPORARY_PREFIX = ".tmp-"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Files:
    """Files under one root of an object store. Paths are relative, with forward slashes."""

    def __init__(self, fs: Any, root: str) -> None:
        self._fs = fs
        self._root = root.rstrip("/")

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root

    def location(self, path: str = "") -> str:
        """The path as people would type it. It never holds credentials."""
        return str(self._fs.unstrip_protocol(self._full(path)))

    def can_fence(self) -> bool:
        """Whether `create` is sure to have one winner among simultaneous writers."""
        protocol = self._fs.protocol
        return not _FENCED_PROTOCOLS.isdisjoint([protocol] if isinstance(protocol, str) else protocol)

    def read(self, path: str) -> bytes | None:
        try:
            return bytes(self._fs.cat_file(self._full(path)))
        except FileNotFoundError:
            return None

    def exists(self, path: str) -> bool:
        # Not `fs.exists`, which on some file systems takes any failure for absence.
        try:
            self._fs.info(self._full(path))
        except FileNotFoundError:
            return False
        return True

    def names(self, folder: str) -> list[str]:
        try:
            entries = self._fs.ls(self._full(folder), detail=False)
        except FileNotFoundError:
            return []
        own = self._full(folder)
        names = (entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.rstrip("/") != own)
        return sorted(name for name in names if not name.startswith(TEMPORARY_PREFIX))

    def _make_parent(self, path: str) -> None:
        if not self.can_fence():  # object stores have no folders, and would create a mistyped bucket
            self._fs.makedirs(self._full(path).rpartition("/")[0], exist_ok=True)

    def write(self, path: str, data: bytes) -> None:
        self._make_parent(path)
        self._fs.pipe_file(self._full(path), data)

    def create(self, path: str, data: bytes) -> bool:
        """Writes the file if it is absent, and says whether it now holds `data`.

        Callers make `data` unique to them: that tells a lost reply from a lost race.
        """
        try:
            self._create(path, data)
        except Exception:
            # File systems disagree on how they report a taken name, so ask what is there.
            found = self.read(path)
            if found is None:
                raise
            return found == data
        return True

    def _create(self, path: str, data: bytes) -> None:
        self._make_parent(path)
        self._fs.pipe_file(self._full(path), data, mode="create")

    def put(self, path: str, write: Callable[[Path], None]) -> tuple[int, str]:
        """Stores what `write` saves to a local path, and returns its size and SHA-256."""
        with tempfile.TemporaryDirectory(prefix="cascade-") as folder:
            staged = Path(folder, "blob")
            write(staged)
            self._make_parent(path)
            self._fs.put_file(str(staged), self._full(path))
            return staged.stat().st_size, sha256_of(staged)

    def fetch(self, path: str, scratch: Path) -> Path:
        """A local file with the contents of `path`, downloaded into `scratch` if need be."""
        local = scratch / secrets.token_hex(8)
        self._fs.get_file(self._full(path), str(local))
        return local

    def delete(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm(self._full(folder), recursive=True)


class LocalFiles(Files):
    """A local or shared folder. fsspec's own writes there are neither atomic nor flushed to disk."""

    def location(self, path: str = "") -> str:
        return str(Path(self._full(path)))

    def can_fence(self) -> bool:
        with self._staged("probe") as staged:
            staged.touch()
            link = staged.with_name(f"{staged.name}-link")
            try:
                os.link(staged, link)
            except OSError as error:
                if error.errno in _NO_HARD_LINKS:
                    return False
                raise
            link.unlink()
        return True

    @contextlib.contextmanager
    def _staged(self, path: str) -> Iterator[Path]:
        """A temporary name beside `path`, gone afterwards."""
        folder = Path(self._full(path)).parent
        _make_folders(folder)
        staged = folder / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
        try:
            yield staged
        finally:
            staged.unlink(missing_ok=True)
        _sync(folder)

    def write(self, path: str, data: bytes) -> None:
        with self._staged(path) as staged:
            staged.write_bytes(data)
            _sync(staged)
            staged.replace(self._full(path))

    def _create(self, path: str, data: bytes) -> None:
        with self._staged(path) as staged:
            staged.write_bytes(data)
            _sync(staged)
            try:
                os.link(staged, self._full(path))
            except OSError as error:
                if error.errno not in _NO_HARD_LINKS or self.exists(path):
                    raise
                staged.rename(self._full(path))  # whole, but no fence: see `can_fence`

    def put(self, path: str, write: Callable[[Path], None]) -> tuple[int, str]:
        with self._staged(path) as staged:
            staged.touch()
            mode = staged.stat().st_mode
            write(staged)
            staged.chmod(mode)  # safetensors makes its files private, which would lock out a team
            _sync(staged)
            summary = staged.stat().st_size, sha256_of(staged)
            staged.replace(self._full(path))
        return summary

    def fetch(self, path: str, scratch: Path) -> Path:
        local = Path(self._full(path))
        local.stat()
        return local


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


def open_files(url: str, options: Mapping[str, Any]) -> Files:
    if "://" not in url:
        return LocalFiles(LocalFileSystem(), Path(url).absolute().as_posix())
    protocol = url.partition("://")[0]
    try:
        # A cached listing would hide what other writers have published.
        fs, root = fsspec.url_to_fs(url, **{**options, "use_listings_cache": False})
    except ImportError as error:
        raise UsageError(f"store: {protocol}:// needs a package that is not installed. {error}.") from None
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"store: cannot open a {protocol}:// URL ({error}). Check the URL and `storage_options`."
        ) from None
    return LocalFiles(fs, root) if isinstance(fs, LocalFileSystem) else Files(fs, root)
