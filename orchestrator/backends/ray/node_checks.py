"""Holds the checks that the driver runs on a node as Ray tasks."""

from collections.abc import Sequence
from pathlib import Path

from schemas.errors import CascadeError
from schemas.jobs import WorkerConfig
from workers.io.credentials import adopt_credentials
from workers.store import RunStore
from workers.store.prepared import PreparedStore


def has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def gpu_problem() -> str | None:
    from workers.runtime import devices

    return devices.gpu_problem()


def blind_spot(
    worker_config: WorkerConfig, run_id: str | None, paths: Sequence[tuple[str, str]], *, needs_cuda: bool
) -> tuple[str, str] | None:
    """Returns the config key and the problem if this node cannot use the store, the `paths` or its GPUs."""
    adopt_credentials(worker_config.credentials)
    remedy = "Use an object store, or a folder that all mount"
    try:
        store = RunStore.at(worker_config.store, worker_config.storage_options)
        if run_id and store.run_id() != run_id:
            return "store", f"does not see the run at {store.location}. {remedy}"
    except CascadeError as error:
        return "store", f"cannot use the store. {str(error).removeprefix('store: ').rstrip('.')}"
    try:
        if worker_config.prepared and not PreparedStore.of(worker_config).is_marked():
            return "data.prepared", f"does not see {worker_config.prepared}. {remedy}"
    except CascadeError as error:
        return "data.prepared", f"cannot use it. {str(error).removeprefix('data.prepared: ').rstrip('.')}"
    for key, path in paths:
        if not _is_there(Path(path)):
            return key, f"does not see {path}. Mount it at the same path on every node"
    if needs_cuda and (problem := gpu_problem()):
        return "device", f"has a GPU, but {problem}"
    if needs_cuda and not has_cuda():
        return "device", "has GPUs for Ray, but torch finds none there. Check its driver and its torch build"
    return None


def _is_there(path: Path) -> bool:
    try:
        return path.is_file() or any(path.iterdir())  # an empty folder is a mount point without its mount
    except OSError:
        return False
