"""Runs a worker group as one `TorchTrainer`, whose train function takes jobs until it is told to stop."""

import contextlib
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig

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
        return _explain(error)
    return GroupEnded()


def _explain(error: Exception) -> GroupEnded:
    failures = list(getattr(error, "worker_failures", {}).values()) or [getattr(error, "controller_failure", error)]
    kinds = {type(failure).__name__ for failure in failures}
    if "WorkerGroupStartupTimeoutError" in kinds:
        return GroupEnded(error="Ray did not find its workers free devices in time", unplaced=True)
    if "WorkerHealthCheckFailedError" in kinds or "PreemptionError" in kinds:
        return GroupEnded(error="a worker process died (it was killed, ran out of memory, or lost its machine)")
    return GroupEnded(error=str(failures[0]).strip())


def abort_groups() -> None:
    """Ends every `fit` of this driver, for which Ray Train has no public call, by killing its controller."""
    core = ray._private.worker.global_worker.core_worker
    for actor in ray._private.state.actors(job_id=core.get_current_job_id()).values():
        if actor["ActorClassName"] == "TrainController" and actor["State"] != "DEAD":
            with contextlib.suppress(ValueError):  # it has ended meanwhile
                core.kill_actor(ray.ActorID.from_hex(actor["ActorID"]), True)


def _work(spec: GroupSpec) -> None:
    claim_process()
    with gc_paused():
        from orchestrator.backends.ray.worker_main import work
    work(spec)
