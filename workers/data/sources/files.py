"""Describes the files of a source, which may be members of an archive, and classifies them by name."""

from typing import NamedTuple

from workers.data.captions import normalize_text
from workers.io.source_fs import Stat

SAMPLES_MARKER = ".cascade-samples"
CONTACT_SHEET_ENDING = ".contact-sheet.png"
NOT_UTF8 = "\\udc"
METADATA_FILE = "metadata.jsonl"

IMAGE_SUFFIXES = {"png", "jpg", "jpeg", "jpe", "jfif", "webp", "bmp", "tif", "tiff", "gif", "avif", "ppm", "pgm"}
IMAGE_SUFFIXES |= {"heic", "heif", "hif", "jxl"}
TEXT_SUFFIXES = {"txt", "caption"}
TABLE_SUFFIXES = {"csv", "tsv", "jsonl", "ndjson", "jsonlines", "json", "token"}
TAR_SUFFIXES = {"tar", "tgz", "tar.gz", "tar.bz2", "tar.xz"}
ARCHIVE_SUFFIXES = {"zip", *TAR_SUFFIXES}

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}
# Such files are often kept beside data, and change while a run trains.
_UNRELATED = {"yaml", "yml", "toml", "py", "ipynb", "sh", "md", "log", "out", "err"}

# These values of `Member.method` extend the compression methods of zip.
IN_TAR = -1
IN_COMPRESSED_TAR = -2


class Member(NamedTuple):
    """The position and compression of a file in its archive."""

    method: int
    offset: int
    archive_size: int
    packed_size: int = 0
    crc: int = 0
    archive_stamp: str = ""


class File(NamedTuple):
    """A file of a source. Its `stamp` changes whenever its contents do."""

    name: str  # relative to the source, with forward slashes and composed accents
    volume: str
    path: str  # its path on the volume, or its archive's path if it is a member
    size: int
    stamp: str
    member: Member | None = None

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    @property
    def on_volume(self) -> Stat:
        """The file as its volume has it, which for a member is its archive."""
        if self.member:
            return Stat(self.path, False, self.member.archive_size, self.member.archive_stamp)
        return Stat(self.path, False, self.size, self.stamp)

    @property
    def in_tar(self) -> bool:
        return self.member is not None and self.member.method < 0


def file_name(name: str) -> str:
    """Returns a name that is the same in every locale. Bytes that are not UTF-8 become `NOT_UTF8` escapes."""
    return normalize_text(name.encode(errors="surrogateescape").decode(errors="surrogateescape"))


def suffix_of(name: str) -> str:
    stem, dot, ending = name.rpartition(".")
    if not dot or "/" in ending:
        return ""
    suffix = ending.lower()
    return f"tar.{suffix}" if suffix in ("gz", "bz2", "xz") and stem.lower().endswith(".tar") else suffix


def key_of(name: str) -> str:
    """Returns the path up to the first dot of the file name. An image shares this key with its sidecar files."""
    folder, slash, own = name.rpartition("/")
    return folder + slash + own.partition(".")[0].lower()


def is_clutter(own_name: str) -> bool:
    lower = own_name.lower()
    return lower.startswith((".", "~$")) or lower in _CLUTTER or lower.endswith(CONTACT_SHEET_ENDING)


def is_ignored(path: str) -> bool:
    """Returns whether a file, or a folder if the path ends in a slash, is no part of the data."""
    return any(map(is_clutter, path.split("/"))) or suffix_of(path) in _UNRELATED
