"""Infers an example's split and class from the names of its file and folders."""

import functools
import posixpath
import re
from collections.abc import Collection, Iterable

from schemas.errors import UsageError
from schemas.records.prepared import Split
from workers.data.captions import clean_captions
from workers.data.sources.files import ARCHIVE_SUFFIXES, NOT_UTF8, TABLE_SUFFIXES, suffix_of

# These are the names of a source's training folders and files without that word, such as `seg_*` for seg_train.
Patterns = tuple[str, ...]

_WORDS: dict[str, Split] = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_WORDS |= dict.fromkeys(["validation", "val", "valid", "dev"], "validation")
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_WORDS)})(?![a-z])")
# The whole name must match, since a class may be called "test tube".
_FOLDER = re.compile(rf"({'|'.join(_WORDS)})[-_ ]?(\d*|set|split|data|images?|imgs)")
_ONLY_IN_COLUMNS: dict[str, Split] = {"restval": "train", "eval": "validation", "holdout": "validation"}
_FILES_OF_SPLITS = {"parquet", *TABLE_SUFFIXES, *ARCHIVE_SUFFIXES}


def strictest(splits: Iterable[Split]) -> Split:
    """Returns test before validation before train, so that an example that any name holds out is never trained on."""
    named = set(splits)
    return next((split for split in ("test", "validation", "train") if split in named), "")


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "", _WORD.sub("*", name.partition(".")[0]))


def training_patterns(names: Iterable[str]) -> Patterns:
    paths = {name if suffix_of(name) in _FILES_OF_SPLITS else name.rpartition("/")[0] for name in names}
    parts = {part for path in paths for part in path.lower().split("/")}
    return tuple(sorted({_pattern(part) for part in parts if {_WORDS[w] for w in _WORD.findall(part)} == {"train"}}))


@functools.lru_cache(1024)
def split_of(path: str, patterns: Patterns = ()) -> Split:
    """Returns the split that a folder or a file such as captions_val2017.json or test-00000.parquet names."""
    return strictest(_split_of_part(part, patterns) for part in path.lower().split("/"))


def _split_of_part(part: str, patterns: Patterns) -> Split:
    if match := _FOLDER.fullmatch(part):
        return _WORDS[match[1]]
    words = _WORD.findall(part)
    # Models and tools are called "dev" too.
    is_plain_file = suffix_of(part) in _FILES_OF_SPLITS and ("dev" not in words or part.startswith("dev"))
    named = {_WORDS[word] for word in words}
    return named.pop() if len(named) == 1 and (is_plain_file or _pattern(part) in patterns) else ""


def split_in_column(value: object) -> Split:
    text = value.strip().lower() if isinstance(value, str) else ""
    return _ONLY_IN_COLUMNS.get(text) or strictest(_WORDS[word] for word in _WORD.findall(text))


def caption_from_name(name: str, kind: str, train_classes: Collection[str]) -> list[str]:
    if kind == "filenames":
        caption = re.sub(r"([_ -]\d+| ?\(\d+\))$", "", posixpath.splitext(posixpath.basename(name))[0])
    else:
        folders = _folders_of(name)
        # A class may be called "train" too, where it lies in a split or beside other classes.
        first_split = next((number for number, folder in enumerate(folders) if split_of(folder)), None)
        if first_split is not None and "/".join(folders) not in train_classes:
            del folders[first_split]
        own = folders[-1] if folders else ""
        caption = own[: -len(suffix_of(own)) - 1] if suffix_of(own) in ARCHIVE_SUFFIXES else own
        caption = re.sub(r"^\d+_(?=.)", "", caption)
    if NOT_UTF8 in caption:
        raise UsageError(f"data.captions: the name {name} is not UTF-8, so it gives no caption. Rename it.")
    return clean_captions([caption.replace("_", " ")])


def splits_beside_classes(images: Iterable[str]) -> list[str]:
    """Returns the folders that are named like a split, but hold images as the class folders beside them do."""
    paths = {tuple(_folders_of(name)) for name in images} - {()}
    of_classes = {path[:-1] for path in paths if not split_of(path[-1])}
    return sorted("/".join(path) for path in paths - of_classes if path[:-1] in of_classes and split_of(path[-1]))


def _folders_of(name: str) -> list[str]:
    return [folder for folder in name.split("/")[:-1] if folder.lower() not in ("images", "..")]
