"""A file of a source, which may lie in an archive, and what its name says of it."""

import re
import unicodedata
from typing import NamedTuple

from schemas.prepared import Split

SAMPLES_MARKER = ".cascade-samples"
CONTACT_SHEET_ENDING = ".contact-sheet.png"
METADATA_FILE = "metadata.jsonl"

IMAGE_SUFFIXES = {"png", "jpg", "jpeg", "jfif", "webp", "bmp", "tif", "tiff", "gif", "avif", "ppm", "pgm"}
TEXT_SUFFIXES = {"txt", "caption"}
TABLE_SUFFIXES = {"csv", "tsv", "jsonl", "ndjson", "json"}
TAR_SUFFIXES = {"tar", "tgz", "tar.gz", "tar.bz2", "tar.xz"}
ARCHIVE_SUFFIXES = {"zip", *TAR_SUFFIXES}

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}
# Kept beside data, and changed while a run goes on.
_UNRELATED = {"yaml", "yml", "toml", "py", "ipynb", "sh", "md", "log", "out", "err"}

_SPLITS: dict[str, Split] = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(["validation", "val", "valid", "dev"], "validation")
# A whole name, since a class may be called "test tube".
_SPLIT_FOLDER = re.compile(rf"({'|'.join(_SPLITS)})[-_ ]?(\d*|set|split|data|images?|imgs)")

# How a member is stored, beside the methods of zip.
IN_TAR = -1
IN_COMPRESSED_TAR = -2


class Member(NamedTuple):
    method: int
    offset: int
    archive_size: int
    packed_size: int = 0
    crc: int = 0


class File(NamedTuple):
    name: str
    """Within the source, with forward slashes and composed accents."""
    volume: str
    path: str
    """On the volume. For a member, that of its archive."""
    size: int
    stamp: str
    member: Member | None = None

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    @property
    def in_tar(self) -> bool:
        return self.member is not None and self.member.method < 0


def normal_text(text: str) -> str:
    """One spelling, however the system that wrote it composes accents."""
    return text if text.isascii() else unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def suffix_of(name: str) -> str:
    stem, dot, ending = name.rpartition(".")
    if not dot or "/" in ending:
        return ""
    suffix = ending.lower()
    return f"tar.{suffix}" if suffix in ("gz", "bz2", "xz") and stem.lower().endswith(".tar") else suffix


def key_of(name: str) -> str:
    """Up to the first dot of the file's own name, which an image shares with the files that belong to it."""
    folder, slash, own = name.rpartition("/")
    return folder + slash + own.partition(".")[0].lower()


def is_clutter(own_name: str) -> bool:
    lower = own_name.lower()
    return lower.startswith((".", "~$")) or lower in _CLUTTER or lower.endswith(CONTACT_SHEET_ENDING)


def is_unrelated(name: str) -> bool:
    return suffix_of(name) in _UNRELATED


def split_named(word: object) -> Split:
    return _SPLITS.get(word.strip().lower(), "") if isinstance(word, str) else ""


def split_of_folder(folder: str) -> Split:
    """The outermost folder or archive that names a split decides."""
    for part in folder.lower().split("/"):
        match = _SPLIT_FOLDER.fullmatch(part)
        if split := _SPLITS[match[1]] if match else split_of_file(part) if suffix_of(part) in ARCHIVE_SUFFIXES else "":
            return split
    return ""


def split_of_file(name: str) -> Split:
    """For a table or a shard, such as captions_val2017.json or data/train-00000-of-00002.parquet."""
    folder, _, own = name.lower().rpartition("/")
    named = {_SPLITS[word] for word in re.findall(r"[a-z]+", own) if word in _SPLITS}
    return (folder and split_of_folder(folder)) or (named.pop() if len(named) == 1 else "")
