"""Lists the files of a data folder, leaving out what operating systems and tools put there."""

import os
import unicodedata
from pathlib import Path

from schemas.errors import UsageError
from workers.store.run_store import RUN_FILE

SAMPLES_MARKER = ".cascade-samples"
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".ppm"}
_CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "__pycache__", "@eaDir"}


def normal_name(name: str) -> str:
    """One spelling for a name, however the system that wrote it composes accents and paths."""
    printable = name.encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", printable)


def list_files(folder: str) -> dict[str, Path]:
    """Every file, by its normalised path within the folder, in sorted order."""
    if "://" in folder:
        raise UsageError("data.path: is a URL. Copy the data to a folder that every worker can read.")
    root = Path(folder)
    if not root.is_dir():
        state = "is a file" if root.exists() else "does not exist"
        raise UsageError(
            f"data.path: {root} {state}. Give a folder of images; a relative path starts at the config file."
        )
    files: dict[str, Path] = {}
    _collect(root, "", files, ancestors=set())
    return dict(sorted(files.items()))


def _collect(folder: Path, prefix: str, files: dict[str, Path], ancestors: set[Path]) -> None:
    real = folder.resolve()
    # A link back up would never end, and a run or its samples kept inside the data would feed it its own pictures.
    if real in ancestors or (prefix and any((folder / name).exists() for name in (RUN_FILE, SAMPLES_MARKER))):
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UsageError(f"data.path: cannot list {folder}: {error.strerror}. Make it readable.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _CLUTTER:
            continue
        name = prefix + normal_name(entry.name)
        if entry.is_dir():
            _collect(Path(entry.path), f"{name}/", files, ancestors | {real})
        else:
            files[name] = Path(entry.path)
