"""Where jobs run. Every backend runs `workers.worker.serve` in groups of workers."""

import os
from dataclasses import dataclass
from typing import Literal, Protocol, get_args

from orchestrator.scheduler import Shape
from schemas.config import Config, DeviceKind
from schemas.errors import UsageError, suggest
from schemas.events import Event
from schemas.jobs import Job

BackendChoice = Literal["auto", "sequential", "ray"]


@dataclass(frozen=True)
class Resources:
    device: DeviceKind
    gpus: int
    cpus: int
    node_cpus: int
    """The most on any one machine."""
    concurrent: bool
    """Whether more than one worker can run."""
    local: bool

    @property
    def place(self) -> str:
        return "this machine" if self.local else "the cluster"


class Backend(Protocol):
    name: str
    resources: Resources

    def start_group(self, group: int, shape: Shape) -> None:
        """Returns at once. `GroupReady` or `GroupEnded` follows."""

    def send(self, group: int, job: Job | None) -> None:
        """None ends the group, once its uploads have."""

    def request_stop(self) -> None:
        """Makes every running job publish the step that it has reached."""

    def events(self, timeout: float) -> list[Event]:
        """All that has happened since the last call, waiting this long for the first of it."""

    def close(self) -> None:
        """Releases everything, without waiting for jobs."""


def local_resources(config: Config, *, concurrent: bool) -> Resources:
    from workers.devices import available_cores, local_device_kind, local_gpus

    device, cores = local_device_kind(config.device), available_cores()
    gpus = local_gpus() if device == "cuda" else 0
    return Resources(device, gpus, cpus=cores, node_cpus=cores, concurrent=concurrent, local=True)


def check_launch(choice: str, address: str | None) -> None:
    if choice not in get_args(BackendChoice):
        raise UsageError(f"There is no backend '{choice}'. {suggest(choice, get_args(BackendChoice))}")
    if choice == "sequential" and address:
        raise UsageError("--address is for the Ray backend. Remove it, or use --backend ray.")
    if os.environ.get("WORLD_SIZE", "1") not in ("", "1") and "RANK" in os.environ:
        raise UsageError(
            f"This is one of {os.environ['WORLD_SIZE']} ranks from torchrun or `accelerate launch`, but cascade "
            "starts its own workers. Run `cascade train` once, and set each stage's `devices`."
        )


def open_backend(config: Config, choice: BackendChoice, address: str | None) -> Backend:
    address = address or os.environ.get("RAY_ADDRESS") or None
    if choice == "auto":
        choice = "ray" if address or local_resources(config, concurrent=True).gpus > 1 else "sequential"
    if choice == "sequential":
        from orchestrator.backends.sequential import SequentialBackend

        return SequentialBackend(config)

    from orchestrator.backends.ray_backend import RayBackend

    return RayBackend(config, address)
