"""Reads a source's files, loose or in archives. No name from an archive is ever used as a path."""

import bz2
import contextlib
import errno
import functools
import gzip
import io
import lzma
import posixpath
import re
import struct
import tarfile
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from schemas.errors import UsageError
from schemas.jobs import WorkerConfig
from schemas.records.prepared import Skipped
from workers.data.limits import MAX_IMAGE_BYTES, MAX_MEMBER_BYTES, UnusableExample, too_large
from workers.data.sources.files import IN_COMPRESSED_TAR, IN_TAR, File, Member, file_name, is_ignored
from workers.io.object_store import scratch_folder
from workers.io.open import open_volume
from workers.io.source_fs import Stat, Volume

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ZIP_HEADER = struct.Struct("<26xHH")
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_NAME_ROOM = 512
_ZIP_ENCRYPTED, _ZIP_UTF8 = 0x1, 0x800

DAMAGED_ARCHIVE = "the archive is truncated or damaged"
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, struct.error)


class Reader(contextlib.ExitStack):
    """Reads files and archive members. A bad file raises `UnusableExample`, while storage errors pass through.

    Readers that are given the same dict of `volumes` share what those have listed.
    """

    def __init__(
        self,
        worker_config: WorkerConfig,
        carried: Mapping[File, bytes] | None = None,
        volumes: dict[str, Volume] | None = None,
    ) -> None:
        super().__init__()
        self._carried = carried or {}
        self.worker_config = worker_config
        self._volumes = {} if volumes is None else volumes
        self._volumes.setdefault("", Volume())
        self._copies: dict[tuple[str, str], Path] = {}
        self._lock = threading.Lock()

    def volume_at(self, url: str) -> tuple[Volume, str]:
        volume, path = open_volume(url, self.worker_config)
        return self._volumes.setdefault(volume.url, volume), path

    def volume(self, url: str) -> Volume:
        return self._volumes.get(url) or self.volume_at(url)[0]

    def read(self, file: File, max_bytes: int) -> bytes:
        if file.size > max_bytes:
            raise UnusableExample(too_large(max_bytes))
        if self._carried and file in self._carried:
            return self._carried[file]
        volume, stored = self._place(file)
        with _as_unusable():
            if file.member is None or file.in_tar:
                return volume.read(stored, file.member.offset if file.member else 0, file.size)
            start = file.member.offset
            packed = min(file.member.packed_size, 2 * max_bytes)
            rest = max(file.member.archive_size - start, 0)
            data = volume.read(stored, start, min(_ZIP_HEADER.size + _ZIP_NAME_ROOM + packed, rest))
            if (skip := _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(data))) + packed > len(data):
                data = volume.read(stored, start, min(skip + packed, rest))
            return _open_zip_member(io.BytesIO(data), 0, file, file.member).read(file.size)

    @contextlib.contextmanager
    def open(self, file: File) -> Iterator[IO[bytes]]:
        volume, stored = self._place(file)
        with _as_unusable(), volume.open(stored) as whole:
            if file.member is None:
                yield whole
            elif not file.in_tar:
                yield _open_zip_member(whole, file.member.offset, file, file.member)
            else:
                info = tarfile.TarInfo()
                info.offset_data, info.size = file.member.offset, file.size
                with tarfile.open(fileobj=whole, mode="r:") as archive:
                    yield tarfile.ExFileObject(archive, info)

    def members(self, archive: File, prefix: str, *, download: bool = False) -> Iterator[File | Skipped]:
        """Yields the members of an archive. `download` fetches a remote one first, for a caller that reads them all."""
        key = (archive.volume, archive.path)
        if download and archive.volume and key not in self._copies:
            self._copies[key] = self.volume(archive.volume).local_copy(archive.on_volume, self._new_scratch_file())
        found = self._zip_members(archive) if archive.suffix == "zip" else self._tar_members(archive)
        seen = Counter[str]()
        try:
            for given, size, stamp, member in found:
                name = posixpath.normpath(file_name(given.replace("\\", "/"))).lstrip("/")
                if name.split("/")[0] == "..":
                    yield Skipped(source=prefix + file_name(given), reason="its name leads out of the archive")
                elif is_ignored(name):
                    continue
                elif isinstance(member, str):
                    yield Skipped(source=prefix + name, reason=member)
                elif size > MAX_MEMBER_BYTES:
                    yield Skipped(source=prefix + name, reason=too_large(MAX_MEMBER_BYTES))
                else:
                    seen[name] += 1
                    if seen[name] > 1:  # shards that were joined may repeat their keys
                        name = re.sub(r"(^|/)([^/.]*)([^/]*)$", rf"\1\2~{seen[name]}\3", name, count=1)
                    yield File(prefix + name, archive.volume, archive.path, size, stamp, member)
        except UnusableExample as error:
            yield Skipped(source=archive.name, reason=str(error))

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def to_carry(self, files: Iterable[File]) -> dict[File, bytes]:
        """Reads the files that are in a compressed tar, which another process would have to inflate from its start."""
        packed = (file for file in files if file.member and file.member.method == IN_COMPRESSED_TAR)
        return {file: self.read(file, file.size) for file in packed if file.size <= MAX_IMAGE_BYTES}

    def _place(self, file: File) -> tuple[Volume, Stat]:
        if file.size < 0:
            raise UnusableExample("a broken link, or not a regular file")
        if file.member and file.member.method == IN_COMPRESSED_TAR:
            with self._lock, contextlib.suppress(UnusableExample):  # the members before any damage are still copied
                if (file.volume, file.path) not in self._copies:
                    archive = file.on_volume
                    list(self._tar_members(file._replace(size=archive.size, stamp=archive.stamp, member=None)))
        copy = self._copies.get((file.volume, file.path))
        if copy:
            return self.volume(""), file.on_volume._replace(path=str(copy))
        return self.volume(file.volume), file.on_volume

    @functools.cached_property
    def _scratch(self) -> Path:
        return self.enter_context(scratch_folder())

    def _new_scratch_file(self) -> Path:
        path = self._scratch / str(len(list(self._scratch.iterdir())))
        path.touch()
        return path

    def _zip_members(self, archive: File) -> Iterator[tuple[str, int, str, Member | str]]:
        with self.open(archive) as opened:
            try:
                infos = zipfile.ZipFile(opened).infolist()
            except (UnicodeDecodeError, NotImplementedError):
                raise UnusableExample(DAMAGED_ARCHIVE) from None
        for info in (info for info in infos if not info.filename.endswith(("/", "\\"))):
            name, method = info.filename, info.compress_type
            if not info.flag_bits & _ZIP_UTF8:  # zipfile assumes DOS, but these are the bytes of any system's names
                name = name.encode("cp437").decode(errors="surrogateescape")
            place = (info.header_offset, archive.size, info.compress_size, info.CRC)
            member: Member | str = Member(method, *place, archive.stamp)
            if info.flag_bits & _ZIP_ENCRYPTED:
                member = "encrypted; unpack the archive"
            elif method not in _ZIP_METHODS:  # Python cannot bound what the others inflate to
                member = "compressed with a method other than deflate; unpack the archive"
            yield name, info.file_size, str(info.CRC), member

    def _tar_members(self, archive: File) -> Iterator[tuple[str, int, str, Member | str]]:
        with self.open(archive) as opened, contextlib.ExitStack() as stack:
            start = re.sub(rb"^BZh\d", b"BZh9", opened.read(8))
            opened.seek(0)
            inflate = next((kind for magic, kind in _DECOMPRESSORS.items() if start.startswith(magic)), None)
            if inflate:  # it can only be read from its start, so a plain copy is kept
                self._copies[archive.volume, archive.path] = copy = self._new_scratch_file()
                stream: Any = _TeeReader(inflate(opened), stack.enter_context(copy.open("wb", buffering=0)))
                tar = stack.enter_context(tarfile.open(fileobj=stream, mode="r|"))
            else:
                tar = stack.enter_context(tarfile.open(fileobj=opened, mode="r:"))
            method = IN_COMPRESSED_TAR if inflate else IN_TAR
            places: dict[str, tuple[int, int]] = {}
            while info := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                if inflate and info.size > MAX_MEMBER_BYTES:
                    raise UsageError(
                        f"data.path: {info.name} in {archive.name} is {too_large(MAX_MEMBER_BYTES)} "
                        "for an archive member. Remove it, or unpack the archive."
                    )
                if info.isreg() and not info.issparse():
                    places[info.name] = (info.offset_data, info.size)
                if place := places.get(info.linkname if info.islnk() else info.name):
                    member = Member(method, place[0], archive.size, archive_stamp=archive.stamp)
                    yield info.name, place[1], f"{archive.stamp}:{place[0]}", member
                elif not info.isdir():
                    yield info.name, 0, "", "a link, or not a regular file"
            # tarfile mistakes a truncation between two members for the end of the archive.
            volume, stored = self._place(archive)
            if volume.read(stored, tar.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise UnusableExample(DAMAGED_ARCHIVE)


class _TeeReader:
    def __init__(self, source: IO[bytes], copy: IO[bytes]) -> None:
        self._source, self._copy = source, copy

    def read(self, size: int) -> bytes:
        data: bytes = self._source.read1(size)  # type: ignore[attr-defined]
        self._copy.write(data)
        return data


def _open_zip_member(archive: IO[bytes], offset: int, file: File, member: Member) -> IO[bytes]:
    """Opens a zip member by its offset, so that no task reads the directory, which may list millions of files."""
    archive.seek(offset)
    archive.seek(sum(_ZIP_HEADER.unpack(archive.read(_ZIP_HEADER.size))), io.SEEK_CUR)
    info = zipfile.ZipInfo()
    info.compress_type, info.compress_size, info.file_size = member.method, member.packed_size, file.size
    info.CRC = member.crc
    return zipfile.ZipExtFile(archive, "r", info)  # type: ignore[return-value]


@contextlib.contextmanager
def _as_unusable() -> Iterator[None]:
    try:
        yield
    except _DAMAGE:
        raise UnusableExample(DAMAGED_ARCHIVE) from None
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM):
            raise UnusableExample("no permission to read it") from None
        if error.errno in (None, errno.EINVAL) and type(error) is OSError:  # how bz2 and Arrow report damage
            raise UnusableExample("truncated or damaged") from None
        raise
