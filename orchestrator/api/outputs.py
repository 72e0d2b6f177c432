"""Checks output paths, so that no command replaces a user's file or adds pictures to a run's own data."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from schemas.config.run import Cascade
from schemas.errors import UsageError
from workers.data.sources import files
from workers.store.run_store import RUN_FILE

if TYPE_CHECKING:
    from PIL import Image

# Our files are recognised by these bytes near their start: a PNG's text chunk, and a page's title.
_MARKS = {
    "picture": b"tEXtSoftware\0cascade",
    "report": " · cascade</title>".encode(),
    "comparison": b"<title>Comparison of runs</title>",
}
_MARKED_BYTES = 4096


def is_in_use(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def check_folder(out: Path) -> None:
    if any(path.exists() and not path.is_dir() for path in (out, *out.parents)):
        raise UsageError(f"--out: {out} is a file, or lies inside one. Give a folder.")


def check_file(path: Path, option: str, kind: Literal["picture", "report", "comparison"], *, force: bool) -> None:
    """Raises `UsageError` if writing `path` would replace anything but our own earlier file of this kind."""
    if path.is_dir() or any(parent.is_file() for parent in path.parents):
        raise UsageError(f"{option}: {path} is a folder, or lies inside a file. Give a file.")
    if path.is_file() and not force and not _was_written_by_cascade(path, kind):
        raise foreign_file_error(path, option)


def _was_written_by_cascade(path: Path, kind: str) -> bool:
    with path.open("rb") as file:
        start = file.read(_MARKED_BYTES)
    return not start or _MARKS[kind] in start or path.name.endswith(files.CONTACT_SHEET_ENDING)


def was_made_from(path: Path, source: str) -> bool:
    with path.open("rb") as file:
        return f"tEXtSource\0{source}".encode() in file.read(_MARKED_BYTES)


def save_picture(picture: "Image.Image", path: Path, source: str = "") -> None:
    """Saves a PNG with the marks by which `check_file` and `was_made_from` recognise it."""
    from PIL.PngImagePlugin import PngInfo

    chunks = PngInfo()
    chunks.add_text("Software", "cascade")
    if source:
        chunks.add_text("Source", source)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, "PNG", pnginfo=chunks)


def foreign_file_error(path: Path, option: str) -> UsageError:
    return UsageError(
        f"{option}: {path} exists, and was not written by this command for this run, or has been edited, "
        "so it is left as it is. Choose another place, or add --force to replace it."
    )


def check_outside_data(path: Path, option: str, configs: Iterable[Cascade | None]) -> None:
    """Raises `UsageError` if a file at `path` would be read as an example of these configs' data."""
    for root in _data_folders(configs):
        # A link inside the data makes its target part of them, so check the path both as given and resolved.
        for place in (Path(os.path.abspath(path)), path.resolve()):  # noqa: PTH100 (it must not follow links)
            inner = [folder for folder in place.parents if folder.is_relative_to(root) and folder != root]
            is_clutter = any(files.is_clutter(part.name) for part in (place, *inner))
            markers = (folder / marker for folder in inner for marker in (files.SAMPLES_MARKER, RUN_FILE))
            if not is_clutter and not any(map(Path.exists, markers)) and place.is_relative_to(root):
                raise UsageError(
                    f"{option}: {path} lies in the run's data, and would be read as part of them. "
                    "Choose a place outside them, or a new folder for the samples."
                )


def check_samples_folder(folder: Path, configs: Iterable[Cascade | None], *, force: bool) -> None:
    """Raises `UsageError` if samples would mix with data. An empty folder is safe, as a marker will exclude it."""
    if not (folder.is_dir() and any(folder.iterdir())):
        return
    metadata = folder / files.METADATA_FILE
    check_outside_data(metadata, "--out", configs)
    if metadata.is_file() and not _lists_samples(metadata):
        remedy = "Choose another folder."
        raise UsageError(f"--out: {metadata} is not a list of earlier samples, and is left as it is. {remedy}")
    if force or metadata.exists() or (folder / files.SAMPLES_MARKER).exists():
        return
    for path in folder.iterdir():  # they may be another run's data
        is_picture = files.suffix_of(path.name) in files.IMAGE_SUFFIXES and path.is_file()
        if is_picture and not _was_written_by_cascade(path, "picture"):
            raise UsageError(
                f"--out: {folder} holds pictures that are no samples, such as {path.name}. Choose another folder, or "
                "add --force to mix the samples with them."
            )


def _lists_samples(path: Path) -> bool:
    with path.open("rb") as file:
        line = file.readline()
    try:
        return not line or "noise_seeds" in json.loads(line)
    except (ValueError, TypeError):
        return False


def _data_folders(configs: Iterable[Cascade | None]) -> set[Path]:
    """Returns the folders of this machine whose loose images the configs train or validate on."""
    used = [config.sources_of(stage.name) for config in filter(None, configs) for stage in config.stages_on_data]
    paths = {source.path or "" for sources in used for source in (*sources.training, *sources.validation.values())}
    folders = set()
    for path in (path for path in paths if "://" not in path):
        if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a long name)
            folders.add(Path(path))
        elif (glob := re.search(r"[*?[{]", path)) and files.suffix_of(path) not in {"parquet", *files.ARCHIVE_SUFFIXES}:
            folders.add(Path(path[: glob.start()] + "_").parent)
    return folders
