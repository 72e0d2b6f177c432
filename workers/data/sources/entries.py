"""Groups the image files of a source into units of work."""

import hashlib
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from schemas.records.prepared import Split
from workers.data.sources.files import File, key_of
from workers.data.sources.splits import Patterns, split_of

_MIN_ENTRIES, _USUAL_ENTRIES, _MAX_ENTRIES = 128, 512, 2048
_MIN_BYTES, _USUAL_BYTES = 2**24, 2**26


class Entry(NamedTuple):
    """An image file, with everything that is known about it before any file is read."""

    image: File
    identity: str
    split: Split
    sidecars: Sequence[File]
    captions: Sequence[str] = ()
    columns: dict[str, Any] = {}
    embeddings: Any = None


class Unit(NamedTuple):
    """The input of one task. It holds the stamps of all of its files, so its key changes whenever they do."""

    first: str  # `first` and `last` bound its names, in the order in which the source is read
    last: str
    rows: int  # the number of examples, which is an estimate for a tar
    entries: Sequence[Entry] = ()
    skipped: Sequence[tuple[str, str]] = ()
    shard: File | None = None  # a tar or a parquet file
    row_groups: Sequence[int] = ()
    first_row: int = 0
    beside: str = ""  # a fingerprint of the loose images that a parquet file may point to
    carried: Mapping[File, bytes] = {}  # the contents of the files that only the driver can read quickly

    def files(self) -> Iterator[File]:
        for entry in self.entries:
            yield from (file for file in (entry.image, *entry.sidecars, entry.embeddings) if isinstance(file, File))


def entry_for(image: File, sidecars: Sequence[File], archives: Collection[str], patterns: Patterns) -> Entry:
    """Returns an image's entry. Its identity omits the archive's name, which changes when data are repacked."""
    identity = image.name
    if image.member:
        ends = (end for end, character in enumerate(image.name) if character == "/")
        identity = next((image.name[end + 1 :] for end in ends if image.name[:end] in archives), identity)
    return Entry(image, identity, split_of(posixpath.dirname(image.name), patterns), sidecars)


def in_units(entries: Iterable[Entry]) -> Iterator[Unit]:
    """Groups entries into units. Name hashes decide where a unit ends, so a new file changes only its own unit."""
    gathered: list[Entry] = []
    size = 0
    for entry in entries:
        gathered.append(entry)
        size += entry.image.size
        draw = int.from_bytes(hashlib.blake2b(entry.identity.encode(), digest_size=4).digest()) / 2**32
        is_enough = len(gathered) >= _MIN_ENTRIES or size >= _MIN_BYTES
        is_boundary = draw < 1 / _USUAL_ENTRIES + entry.image.size / _USUAL_BYTES
        if len(gathered) >= _MAX_ENTRIES or (is_enough and is_boundary):
            yield _unit(gathered)
            gathered, size = [], 0
    if gathered:
        yield _unit(gathered)


def _unit(entries: list[Entry]) -> Unit:
    first, last = (f"{key_of(entry.image.name)}\1{entry.image.name}" for entry in (entries[0], entries[-1]))
    return Unit(first, last, len(entries), entries)
