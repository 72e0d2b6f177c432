"""Pairs each image file with its sidecar files, and groups the resulting entries into units of work."""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from schemas.config.data import Source
from schemas.errors import UsageError
from schemas.records.prepared import Split
from workers.data.sources.files import TEXT_SUFFIXES, File, key_of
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


Pairs = list[tuple[File, list[File]]]

_SIDECAR_SUFFIXES = {"json", "cls", *TEXT_SUFFIXES}
_MASK_KINDS = r"(?:(?:mask|seg|segmentation|trimap|matte|depth)s?|segmentation(?:class|object))"
_MASK_IN_NAME = re.compile(rf"[-_. ]{_MASK_KINDS}[-_]?\d*$|(?<![^/]){_MASK_KINDS}[-_](?=[^/]+$)")
_MASK_FOLDER = re.compile(rf"(.*[/_-])(?:{_MASK_KINDS}|annotations|labels|conditioning_images)(/.*)")
_ONETRAINER_MASK = re.compile(r"-(mask|cond)label\d*$")


def ending_of(file: File) -> str:
    """Returns the part of the name after the first dot, such as `seg.png`."""
    return posixpath.basename(file.name).partition(".")[2].lower()


def is_embedding(file: File, source: Source) -> bool:
    return source.embeddings is not None and file.name.lower().endswith("." + source.embeddings.lower().lstrip("."))


def sidecars_among(files: Iterable[File], source: Source) -> list[File]:
    return [file for file in files if file.suffix in _SIDECAR_SUFFIXES or is_embedding(file, source)]


def pair_by_name(images: Sequence[File], sidecars: Sequence[File], source: Source) -> Pairs:
    """Pairs x.txt and x.png.txt with x.png, or with X.png if there is no x.png."""
    pairs: Pairs = [(image, []) for image in images]
    if not sidecars:
        return pairs
    owners: defaultdict[tuple[bool, str], list[list[File]]] = defaultdict(list)
    for image, own in pairs:
        for stem in (image.name, image.name.rpartition(".")[0]):
            owners[True, stem].append(own)
            owners[False, stem.lower()].append(own)
    for file in sidecars:
        ending = (source.embeddings or "").lstrip(".") if is_embedding(file, source) else file.suffix
        stem = file.name[: -len(ending) - 1]
        for own in owners.get((True, stem)) or owners[False, stem.lower()]:
            own.append(file)
    return pairs


def pair_in_tar(images: Sequence[File], sidecars: Sequence[File], source: Source) -> Pairs:
    """Treats the files of one key as one example, as WebDataset does, unless each image has its own sidecars."""
    if len(images) == 1:
        return [(images[0], list(sidecars))]
    pairs = pair_by_name(images, sidecars, source)
    plain = [image for image in images if "." not in ending_of(image)]
    shared = any("." not in ending_of(file) for file in sidecars)
    has_twins = len({image.name.rpartition(".")[0] for image in plain}) < len(plain)
    if not images or (not plain and not shared) or (not has_twins and (len(plain) > 1 or all(o for _, o in pairs))):
        return pairs
    wanted = (source.image_column or "").lower().lstrip(".")
    chosen = [image for image in images if ending_of(image) == wanted] or plain
    if len(chosen) != 1:
        endings = " and ".join(f"`{ending_of(image)}`" for image in images)
        raise UsageError(f"data.image_column: {key_of(images[0].name)} has the images {endings}. Name one ending.")
    return [(chosen[0], list(sidecars))]


def is_mask(name: str, has_image: Callable[[str], bool]) -> bool:
    """Returns whether this is another image's mask. `has_image` gets a stem: whole if it starts with /, or its end."""
    stem = "/" + name.rpartition(".")[0].lower()
    owners = [_MASK_IN_NAME.sub("", stem)]
    if match := _MASK_FOLDER.fullmatch(owners[0]):
        before, rest = match.groups()
        if before.endswith("/") or stem != owners[0]:  # x.jpg above masks/, or train/x.jpg beside train_masks/
            owners.append(before[:-1] + rest)
        prefix = before.rpartition("/")[2]  # images/x.jpg, wherever that folder lies
        owners += [prefix + folder + rest for folder in ("images", "image", "imgs", "img", "jpegimages")]
    return bool(_ONETRAINER_MASK.search(stem)) or any(has_image(owner) for owner in owners if owner != stem)
