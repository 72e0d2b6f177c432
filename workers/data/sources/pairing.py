"""Pairs each image with the files beside it that belong to it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from schemas.config.data import Source
from schemas.errors import UsageError
from workers.data.sources.files import TEXT_SUFFIXES, File, key_of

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
