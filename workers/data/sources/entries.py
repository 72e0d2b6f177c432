"""Pairs each image with the files that belong to it, and divides a source into units of work."""

import functools
import hashlib
import posixpath
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from schemas.data import Source
from schemas.errors import UsageError
from schemas.prepared import Split
from workers.data.sources.files import IN_COMPRESSED_TAR, TEXT_SUFFIXES, File, key_of, split_of_folder

_LEAST_ENTRIES, _USUAL_ENTRIES, _MOST_ENTRIES = 128, 512, 2048
_LEAST_BYTES, _USUAL_BYTES = 2**24, 2**26


class Entry(NamedTuple):
    """An image that is a file of its own, with what is known before any file is read."""

    image: File
    identity: str
    split: Split
    sidecars: Sequence[File]
    captions: Sequence[str] = ()
    columns: dict[str, Any] = {}
    embeddings: Any = None


class Unit(NamedTuple):
    """What one task reads. It holds the stamps of all of its files, so it changes whenever they do."""

    first: str
    last: str
    rows: int
    """How many examples it holds. For a tar, a guess."""
    entries: Sequence[Entry] = ()
    skipped: Sequence[tuple[str, str]] = ()
    shard: File | None = None
    """A tar or a parquet file."""
    row_groups: Sequence[int] = ()
    first_row: int = 0
    beside: str = ""
    """Stands for the loose images that a parquet file may point to."""


def ending_of(file: File) -> str:
    """What follows the key, such as `seg.png`."""
    return posixpath.basename(file.name).partition(".")[2].lower()


def is_sidecar(file: File, source: Source) -> bool:
    return file.suffix in TEXT_SUFFIXES or file.suffix in ("json", "cls") or is_embedding(file, source)


def is_embedding(file: File, source: Source) -> bool:
    return source.embeddings is not None and file.name.lower().endswith("." + source.embeddings.lower().lstrip("."))


def pair(images: Sequence[File], others: Iterable[File], source: Source) -> list[tuple[File, list[File]]]:
    """For the files of one key. In a tar they are one example, as in WebDataset, unless each has its own caption."""
    sidecars = [file for file in others if is_sidecar(file, source)]
    if len(images) == 1 and images[0].in_tar:
        return [(images[0], sidecars)]
    pairs = [(image, [file for file in sidecars if _belongs(file, image, source)]) for image in images]
    plain = [image for image in images if "." not in ending_of(image)]
    if not images or not images[0].in_tar:
        return pairs
    shared = [file for file in sidecars if "." not in ending_of(file)]
    if (not plain and not shared) or (len(plain) < 2 and all(own for _, own in pairs)):
        return pairs
    wanted = (source.image_column or "").lower().lstrip(".")
    chosen = [image for image in images if ending_of(image) == wanted] or plain
    if len(chosen) != 1:
        endings = " and ".join(f"`{ending_of(image)}`" for image in images)
        raise UsageError(f"data.image_column: {key_of(images[0].name)} has the images {endings}. Name one ending.")
    return [(chosen[0], sidecars)]


def _belongs(sidecar: File, image: File, source: Source) -> bool:
    ending = (source.embeddings or "").lstrip(".") if is_embedding(sidecar, source) else sidecar.suffix
    name = image.name.lower()
    return sidecar.name[: -len(ending) - 1].lower() in (name, name.rpartition(".")[0])


_split_of_folder = functools.lru_cache(1024)(split_of_folder)


def entry_for(image: File, sidecars: Sequence[File], archives: Collection[str]) -> Entry:
    """Its identity leaves out the archive's name, which changes when data are packed anew."""
    folder, identity = posixpath.dirname(image.name), image.name
    if image.member:
        ends = (end for end, character in enumerate(image.name) if character == "/")
        identity = next((image.name[end + 1 :] for end in ends if image.name[:end] in archives), identity)
    return Entry(image, identity, _split_of_folder(folder), sidecars)


def in_units(entries: Iterable[Entry]) -> Iterator[Unit]:
    """Names decide where a unit ends, so that a new file changes only the unit that it falls into."""
    gathered: list[Entry] = []
    size, may_end = 0, False
    for entry in entries:
        if gathered and _may_part(gathered[-1].image, entry.image, may_end):
            yield _unit(gathered)
            gathered, size = [], 0
        gathered.append(entry)
        size += entry.image.size
        draw = int.from_bytes(hashlib.blake2b(entry.identity.encode(), digest_size=4).digest()) / 2**32
        is_enough = len(gathered) >= _LEAST_ENTRIES or size >= _LEAST_BYTES
        may_end = len(gathered) >= _MOST_ENTRIES or (
            is_enough and draw < 1 / _USUAL_ENTRIES + entry.image.size / _USUAL_BYTES
        )
    if gathered:
        yield _unit(gathered)


def _may_part(before: File, after: File, may_end: bool) -> bool:
    """Each unit in a compressed tar would have to inflate all of it."""
    compressed = [
        file.path if file.member and file.member.method == IN_COMPRESSED_TAR else "" for file in (before, after)
    ]
    return compressed[0] != compressed[1] if any(compressed) else may_end


def _unit(entries: list[Entry]) -> Unit:
    return Unit(key_of(entries[0].image.name), key_of(entries[-1].image.name), len(entries), entries)
