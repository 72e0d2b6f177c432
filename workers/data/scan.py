"""The examples in a data folder, found without decoding any image."""

import hashlib
import json
import posixpath
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from schemas.config import Cascade, DataConfig
from schemas.errors import UsageError
from schemas.records import Encoder, Skipped, digest
from workers.data.captions import METADATA_FILE, Captions, find_captions
from workers.data.folder import IMAGE_SUFFIXES, list_files
from workers.randomness import uniform

NO_CAPTION = "no caption"

# Raise this when the same files would be prepared into other bytes.
_PREPARATION = 1
_VALIDATION_FOLDERS = {"validation", "val", "valid", "dev"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".txt", ".caption", ".xlsx")


class NoCaptions(UsageError):
    """A text run whose data have no captions at all."""

    def __init__(self, message: str, *, near_miss: bool) -> None:
        super().__init__(message)
        self.near_miss = near_miss
        """Whether some file looks as if it was meant to hold them."""


@dataclass(frozen=True)
class Example:
    source: str
    """Its path within the folder, which is its identity."""
    path: Path
    captions: list[str]
    held_out: bool


@dataclass(frozen=True)
class Scan:
    layout: str
    examples: list[Example]
    skipped: list[Skipped]

    def dataset_id(self, config: Cascade, encoder: Encoder | None) -> str:
        """Changes whenever preparing again could give something else."""
        contents = hashlib.sha256()
        for example in self.examples:
            try:
                stat = example.path.stat()
                stamp = [stat.st_size, stat.st_mtime_ns]
            except OSError:
                stamp = []
            contents.update(json.dumps([example.source, stamp, example.captions, example.held_out]).encode())
        return digest(
            [
                _PREPARATION,
                contents.hexdigest(),
                [skipped.source for skipped in self.skipped],
                config.data.model_dump(exclude={"path"}),
                sorted({stage.image_size for stage in config.stages}),
                encoder and [encoder.revision, encoder.max_tokens],
            ]
        )


def scan(data: DataConfig, *, captioned: bool) -> Scan:
    files = list_files(data.path)
    images = [name for name in files if posixpath.splitext(name)[1].lower() in IMAGE_SUFFIXES]
    if not images:
        holds = f"It holds {_some(list(files))}" if files else "It is empty"
        raise UsageError(f"data.path: there are no images in {data.path}. {holds}. Give a folder of images.")
    found = find_captions(files, images, data.captions) if captioned else Captions("images", {})
    if captioned and not any(found.by_image.values()):
        raise _no_captions(data, list(files), found)
    images = sorted({*images, *found.by_image})  # a table may name images with any extension

    has_splits = any(_top_folder(name) == "train" for name in images)
    own_validation = has_splits and any(_top_folder(name) in _VALIDATION_FOLDERS for name in images)
    examples, skipped = [], list(found.unmatched)
    for name in images:
        if has_splits and _top_folder(name) == "test":
            continue
        captions = found.by_image.get(name, [])
        if captioned and not captions and not data.keep_uncaptioned:
            skipped.append(Skipped(source=name, reason=NO_CAPTION))
            continue
        if own_validation:
            held_out = _top_folder(name) in _VALIDATION_FOLDERS
        else:
            held_out = uniform("validation", name) < data.validation
        examples.append(Example(name, files[name], captions, held_out))
    check_usable(data, len(examples), skipped)
    return Scan(found.layout, examples, skipped)


def check_usable(data: DataConfig, usable: int, skipped: list[Skipped]) -> None:
    total = usable + len(skipped)
    if usable and len(skipped) <= data.max_unusable * total:
        return
    remedy = "Repair them, or raise `data.max_unusable`"
    if any(item.reason == NO_CAPTION for item in skipped):
        remedy = "Add captions, set `data.keep_uncaptioned: true`, or raise `data.max_unusable`"
    raise UsageError(
        f"data.path: {len(skipped)} of the {total} images in {data.path} are unusable: "
        f"{describe_skipped(skipped)}. {remedy}."
    )


def describe_skipped(skipped: list[Skipped]) -> str:
    first = {item.reason: item.source for item in reversed(skipped)}
    commonest = Counter(item.reason for item in skipped).most_common(3)
    return "; ".join(f"{reason} ({count}, such as {first[reason]})" for reason, count in commonest)


def _top_folder(name: str) -> str:
    return name.partition("/")[0].lower()


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _may_hold_captions(name: str) -> bool:
    name = posixpath.basename(name).lower()
    return (name.endswith(_TABLE_SUFFIXES) or "metadata" in name) and not name.startswith(("readme", "licen"))


def _no_captions(data: DataConfig, names: list[str], found: Captions) -> NoCaptions:
    if found.unmatched:
        seen = f" Its entries lead to no image: {describe_skipped(found.unmatched)}."
    elif found.layout == "imagefolder":
        seen = f" No line of {METADATA_FILE} has a `text` or `caption`."
    elif near := [name for name in names if _may_hold_captions(name)]:
        seen = f" Found {_some(near)}, which gave no image a caption."
    else:
        seen = ""
    return NoCaptions(
        f"data.path: no image in {data.path} has a caption.{seen} Put x.txt beside x.png or list them in "
        f"{METADATA_FILE}; or set `data.captions` to `folders` or `filenames`; or train with `text: null`.",
        near_miss=bool(seen),
    )
