"""A group of workers as one `TorchTrainer`, whose train function takes jobs until told to stop."""

import contextlib
import os
import socket
import uuid
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from orchestrator.backends.ray_switchboard import ActorLink
from schemas.events import GroupEnded
from workers.failures import machine_fault

# The other ranks wait in a collective while the leader waits for an upload. Hangs are the watchdog's to find.
_COLLECTIVE_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class GroupSpec:
    id: int
    workers: int
    resources_each: dict[str, float]
    labels: list[dict[str, str]] | None
    """For each worker, the nodes that it may run on."""
    switchboard: Any
    rendezvous: Path | None = None
    """On one machine, the ranks meet in this file, so that nothing more listens."""
    directory: Path | None = None
    """On one machine, the user's own, where relative paths to caches and credentials start."""


class _NoRendezvous(Backend):  # type: ignore[misc]
    share_cuda_visible_devices = True


class _OwnRendezvous(TorchConfig):  # type: ignore[misc]
    """Ray's own listens on every interface, and a hang in it is out of the watchdog's reach."""

    @property
    def backend_cls(self) -> type:
        return _NoRendezvous


def run_group(spec: GroupSpec, folder: Path) -> GroupEnded:
    """Returns when the group has ended. `folder` is for Ray Train's own notes."""
    try:
        TorchTrainer(
            _work,
            train_loop_config={"spec": spec},
            torch_config=_OwnRendezvous(),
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


def _work(config: dict[str, GroupSpec]) -> None:
    spec, context, process = config["spec"], ray.train.get_context(), ray.get_runtime_context()
    rank, node = context.get_world_rank(), process.get_node_id()
    workplace = ray.get(spec.switchboard.arrive.remote(spec.id, process.current_actor, node))
    if spec.directory:
        os.chdir(spec.directory)
    from workers.training.team import Team
    from workers.worker import serve

    if workplace.device == "cuda":
        torch.cuda.set_device(ray.train.torch.get_device())
    team = Team(workplace.device, rank, spec.workers, ray.get_gpu_ids(), node)
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(team.device)
    if spec.workers > 1:
        on_gpus = workplace.device == "cuda"
        _use_the_nodes_interface()
        dist.init_process_group(
            "nccl" if on_gpus else "gloo",
            store=_meeting_place(spec, rank),
            rank=rank,
            world_size=spec.workers,
            timeout=_COLLECTIVE_PATIENCE,
            device_id=team.device if on_gpus else None,
        )
        # For accelerate, which finds the process group in place and so never calls the address.
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(spec.workers), MASTER_ADDR="127.0.0.1")
        os.environ.update(
            LOCAL_RANK=str(context.get_local_rank()), LOCAL_WORLD_SIZE=str(context.get_local_world_size())
        )
    try:
        serve(workplace, team, ActorLink(spec.switchboard, spec.id, rank))
    except Exception as error:
        # The driver has been told. The original may not survive pickling on its way to Ray's controller.
        raise RuntimeError(machine_fault(error) or repr(error)) from None


def _use_the_nodes_interface() -> None:
    """gloo would go by the host name, which Debian and Ubuntu resolve to loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ray.util.get_node_ip_address() for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _meeting_place(spec: GroupSpec, rank: int) -> Store:
    if spec.rendezvous:
        return FileStore(str(spec.rendezvous), spec.workers)
    if rank:
        host, port = ray.get(spec.switchboard.leader.remote(spec.id))
        return TCPStore(host, port, spec.workers, timeout=_COLLECTIVE_PATIENCE)
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=spec.workers)
    port = listener.getsockname()[1]
    spec.switchboard.set_leader.remote(spec.id, host, port)
    return TCPStore(
        host, port, spec.workers, is_master=True, timeout=_COLLECTIVE_PATIENCE, master_listen_fd=listener.detach()
    )
