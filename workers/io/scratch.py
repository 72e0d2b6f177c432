"""Provides temporary folders for files on their way to and from a store."""

import contextlib
import functools
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_PREFIX = "cascade-scratch-"
_GRACE_SECONDS = 60  # a new folder is not locked yet


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder. The first call also deletes the folders of killed processes."""
    _sweep(tempfile.gettempdir())
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name, FileLock(Path(name, "lock")):
        yield Path(name)


@functools.cache
def _sweep(parent: str) -> None:
    for folder in Path(parent).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # the folder is in use, or is another user's
            if time.time() - folder.stat().st_mtime > _GRACE_SECONDS:
                with FileLock(folder / "lock", timeout=0):
                    shutil.rmtree(folder, ignore_errors=True)
