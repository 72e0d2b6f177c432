"""A group of workers as one `TorchTrainer`, whose train function takes jobs until told to stop."""

import contextlib
import os
import uuid
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

from orchestrator.backends.ray_switchboard import ActorLink

# The other ranks wait in a collective while the leader waits for an upload. Ray notices a dead rank itself.
_COLLECTIVE_SECONDS = 6 * 3600


@dataclass(frozen=True)
class GroupSpec:
    id: int
    workers: int
    resources_each: dict[str, float]
    switchboard: Any
    rendezvous: Path | None
    """On one machine, the ranks meet in this file. torch's TCP rendezvous listens on every interface."""
    directory: Path | None
    """On one machine, the user's own, where relative paths to caches and credentials start."""


class _NoRendezvous(Backend):  # type: ignore[misc]
    share_cuda_visible_devices = True


class _OwnRendezvous(TorchConfig):  # type: ignore[misc]
    @property
    def backend_cls(self) -> type:
        return _NoRendezvous


def run_group(spec: GroupSpec, folder: Path) -> None:
    """Returns when the group has ended. `folder` is for Ray Train's own notes."""
    TorchTrainer(
        _work,
        train_loop_config={"spec": spec},
        torch_config=_OwnRendezvous() if spec.rendezvous else TorchConfig(timeout_s=_COLLECTIVE_SECONDS),
        scaling_config=ScalingConfig(
            num_workers=spec.workers,
            use_gpu="GPU" in spec.resources_each,
            resources_per_worker=spec.resources_each,
        ),
        run_config=RunConfig(
            name=f"cascade-{uuid.uuid4().hex}",  # a name used before would inherit that run's state
            storage_path=str(folder),
            failure_config=FailureConfig(max_failures=0),  # the driver decides on retries
        ),
    ).fit()


def abort_groups() -> None:
    """Ends every `fit` of this driver, for which Ray Train has no public call, by killing its controller."""
    core = ray._private.worker.global_worker.core_worker
    for actor in ray._private.state.actors(job_id=core.get_current_job_id()).values():
        if actor["ActorClassName"] == "TrainController" and actor["State"] != "DEAD":
            with contextlib.suppress(ValueError):  # it has ended meanwhile
                core.kill_actor(ray.ActorID.from_hex(actor["ActorID"]), True)


def _work(config: dict[str, GroupSpec]) -> None:
    spec = config["spec"]
    if spec.directory:
        os.chdir(spec.directory)
    from workers.training.team import Team, suit_nccl_to_the_cards
    from workers.worker import serve

    workplace = ray.get(spec.switchboard.workplace.remote())
    rank, device = ray.train.get_context().get_world_rank(), workplace.device
    suit_nccl_to_the_cards(device)
    if spec.rendezvous and spec.workers > 1:
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(
            backend,
            spec.rendezvous.as_uri(),
            rank=rank,
            world_size=spec.workers,
            timeout=timedelta(seconds=_COLLECTIVE_SECONDS),
        )
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
        os.environ.update(WORLD_SIZE=str(spec.workers), LOCAL_WORLD_SIZE=str(spec.workers))
    team = Team(device, rank, spec.workers, ray.get_gpu_ids())
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(team.device)
    serve(workplace, team, ActorLink(spec.switchboard, spec.id, rank))
