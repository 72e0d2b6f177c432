"""Checks a config's store with every operation that a run needs, in a temporary folder that no run looks at."""

import contextlib
import os
import secrets
import time
from pathlib import Path

from orchestrator.api.doctor.children import Children
from orchestrator.api.doctor.results import Check, CheckFailed
from schemas.config.run import Config
from schemas.errors import CascadeError
from workers.io.object_store import TEMPORARY_PREFIX, Files
from workers.io.open import open_files
from workers.io.retry import STORE
from workers.store import RunStore
from workers.store.bucket_settings import store_warnings
from workers.store.run_store import first_contact_timeout

_BLOB_BYTES = 2**24  # enough for an upload in parts
_TIMEOUT_SECONDS = 90
_CLEAN_UP_SECONDS = 15
_UNFIT = "Checkpoints would not be safe in this store. Choose another."


def check_store(children: Children, config: Config | None) -> Check:
    if config is None:
        return Check(name="store", status="skipped", detail="Give a config to check its store.")
    # A run's listings leave such names out, so a `train` that starts meanwhile still finds its store empty.
    folder = f"{TEMPORARY_PREFIX}doctor-{secrets.token_hex(8)}"
    settings = (config.store, config.storage_options, first_contact_timeout(config.retry_for), folder)
    child = children.start(_use_store, *settings, timeout=_TIMEOUT_SECONDS)
    try:
        return child.result()
    except (CheckFailed, KeyboardInterrupt) as error:
        child.kill()
        with contextlib.suppress(CheckFailed):
            children.start(_clean_up, *settings, timeout=_CLEAN_UP_SECONDS).result()
        if isinstance(error, KeyboardInterrupt):
            raise
        return Check(name="store", status="failed", detail=f"{error} Check the network, `store` and `storage_options`.")


def _open(url: str, options: dict[str, object], timeout: float) -> Files:
    """Opens the store. For a folder that does not exist yet, it opens the nearest that does, and so creates none."""
    files = open_files(url, options, timeout)
    if not files.is_local:
        return files
    path = Path(files.location())
    return open_files(str(next(folder for folder in (path, *path.parents) if os.path.lexists(folder))), {}, timeout)


def _use_store(url: str, options: dict[str, object], timeout: float, folder: str) -> Check:
    try:
        RunStore.at(url, options, retry_for=timeout).check_usable()
        files = _open(url, options, timeout)
        try:
            return _exercise(files, folder)
        finally:
            with contextlib.suppress(OSError, CascadeError):  # the error that led here says more
                files.delete_folder(folder)
    except CascadeError as error:
        detail = str(error).removeprefix("store: ").replace(STORE.reassurance, "")  # there may be no checkpoint yet
        return Check(name="store", status="failed", detail=detail)


def _clean_up(url: str, options: dict[str, object], timeout: float, folder: str) -> None:
    _open(url, options, timeout).delete_folder(folder)


def _exercise(files: Files, folder: str) -> Check:
    def failed(detail: str) -> Check:
        return Check(name="store", status="failed", detail=detail)

    record, blob = f"{folder}/record", f"{folder}/blob"
    began = time.perf_counter()
    try:
        files.create(record, b"first")
    except FileNotFoundError:
        return failed(f"The bucket of {files.location()} does not exist. Create it first.")
    commit_seconds = time.perf_counter() - began
    if files.create(record, b"second") or files.read(record) != b"first":
        return failed(f"A record that was created did not stay as it was. {_UNFIT}")
    can_fence = files.can_fence(record)

    warnings = store_warnings(files, record)

    data = os.urandom(_BLOB_BYTES)
    began = time.perf_counter()
    files.put(blob, lambda: [data])
    written = time.perf_counter()
    read_back = files.read(blob)
    write_rate, read_rate = (_BLOB_BYTES / 1e6 / span for span in (written - began, time.perf_counter() - written))
    if read_back != data:
        return failed(f"A file came back different from what was written. {_UNFIT}")
    if files.names(folder) != ["blob", "record"]:
        return failed(f"A listing did not show the files that had just been written. {_UNFIT}")

    files.delete_folder(folder)
    if files.read(record) is not None or files.names(folder):
        return failed(f"Deleted files are still there, in {files.location(folder)}. Check the permission to delete.")

    speed = (
        f"It wrote {_BLOB_BYTES // 2**20} MiB at {write_rate:,.0f} MB/s, read them back at {read_rate:,.0f} MB/s, "
        f"and created a record in {1000 * commit_seconds:,.0f} ms."
    )
    if not can_fence:
        warnings.append(
            "It has no conditional writes, so locks admit one command for each stage. Most other stores have them."
        )
    if warnings:
        return Check(name="store", status="warning", detail=" ".join([speed, *warnings]))
    return Check(name="store", status="ok", detail=f"{speed} Listing, deleting and conditional writes work.")
