"""Runs a worker group as one `TorchTrainer`, whose train function takes jobs until it is told to stop."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig

from orchestrator.backends.ray import private_api
from schemas.events import GroupEnded
from workers.runtime.process import claim_process, gc_paused


@dataclass(frozen=True)
class GroupSpec:
    """Everything that Ray and the workers need to start one group."""

    id: int
    workers: int
    resources_each: dict[str, float]
    labels: list[dict[str, str]] | None
    """These select the nodes that each worker may run on."""
    broker: Any
    rendezvous: Path | None = None
    """On one machine, the ranks rendezvous through this file, so that no further port is opened."""
    directory: Path | None = None
    """On one machine, workers change to the user's directory, so that relative paths work."""


def _without_rendezvous() -> BackendConfig:
    """Turns off Ray's rendezvous, which listens on every interface and can hang unseen by the watchdog.

    Local classes are pickled by value, so Ray's controller need import neither torch nor this package.
    """

    class NoRendezvous(Backend):  # type: ignore[misc]
        share_cuda_visible_devices = True

    class Settings(BackendConfig):  # type: ignore[misc]
        backend, backend_cls = "none", NoRendezvous

    return Settings()


def run_group(spec: GroupSpec, folder: Path) -> GroupEnded:
    """Runs the group, and returns when it has ended. Ray Train keeps its own files in `folder`."""
    from ray.train.torch import TorchTrainer

    try:
        TorchTrainer(
            lambda: _work(spec),
            torch_config=_without_rendezvous(),
            scaling_config=ScalingConfig(
                num_workers=spec.workers,
                use_gpu="GPU" in spec.resources_each,
                resources_per_worker=spec.resources_each,
                label_selector=spec.labels,
            ),
            run_config=RunConfig(
                name=f"cascade-{uuid.uuid4().hex}",  # a name used before would inherit that run's state
                storage_path=str(folder),
                # The driver decides on retries. Ray's own would go on for ever.
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
            ),
        ).fit()
    except Exception as error:
        cause, unplaced = private_api.why_fit_failed(error)
        return GroupEnded(error=cause, unplaced=unplaced)
    return GroupEnded()


def _work(spec: GroupSpec) -> None:
    claim_process()
    with gc_paused():
        from orchestrator.backends.ray.worker_main import work
    work(spec)
