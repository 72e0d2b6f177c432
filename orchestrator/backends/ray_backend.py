"""Groups of workers on Ray, each on its own devices.

Ray is imported late throughout, since it reads its network settings when it is first imported.
"""

import contextlib
import logging
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from orchestrator.backends import Resources, local_resources
from orchestrator.backends.ray_connection import already_connected, cluster_connection, embedded_connection
from orchestrator.scheduler import Shape
from schemas.config import Config, DeviceChoice
from schemas.errors import RunError, UsageError
from schemas.events import Event, GroupEnded
from schemas.jobs import Job, Workplace
from workers.store.credentials import credential_variables

_ABORT_SECONDS = 30


class RayBackend:
    name = "ray"

    def __init__(self, config: Config, address: str | None) -> None:
        if config.store.startswith("memory://"):
            raise UsageError("store: Ray's workers cannot see memory://. Use a folder, or --backend sequential.")
        self._open = contextlib.ExitStack()
        self._embedded = address in (None, "local") and not already_connected()
        self._borrowed = already_connected()
        self._switchboard: Any = None
        self._threads: list[threading.Thread] = []
        self._sizes: dict[int, int] = {}
        try:
            if address and not self._embedded and not already_connected():
                self._open.enter_context(cluster_connection(address))
            self.resources = (
                local_resources(config, concurrent=True) if self._embedded else _cluster_resources(config.device)
            )
        except BaseException:
            self.close()
            raise
        credentials = {} if self._embedded else credential_variables()
        self._workplace = Workplace.of(config, self.resources.device).model_copy(update={"credentials": credentials})

    def _begin(self) -> None:
        """Put off until there is a job, so that a run with nothing to do starts no Ray."""
        if self._embedded:
            self._folder = self._open.enter_context(embedded_connection(self.resources.cpus, self.resources.gpus))
        else:
            self._folder = Path(self._open.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        import ray.train.torch
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from orchestrator.backends.ray_switchboard import Switchboard

        logging.getLogger("ray.train").setLevel(logging.CRITICAL)
        # Beside the driver, so that no other node's loss can take it away.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor = ray.remote(num_cpus=0, max_concurrency=100_000, scheduling_strategy=here)(Switchboard)
        self._switchboard = actor.remote()
        self._call("set_workplace", self._workplace)
        self._open.callback(ray.kill, self._switchboard)

    def start_group(self, group: int, shape: Shape) -> None:
        if self._switchboard is None:
            self._begin()
        from orchestrator.backends.ray_group import GroupSpec, run_group

        if self.resources.device == "cuda":
            resources_each = {"GPU": 1.0}
        else:
            # On a private Ray the scheduler alone divides the cores, and may run more workers than cores.
            resources_each = {"CPU": 0.01 if self._embedded else shape.slots_each}
        local = (self._folder / f"group-{group}", Path.cwd()) if self._embedded else (None, None)
        spec = GroupSpec(group, shape.workers, resources_each, self._switchboard, *local)
        self._sizes[group] = shape.workers

        def run() -> None:
            failure = None
            try:
                run_group(spec, self._folder)
            except Exception as error:
                failure = _cause(error)
            if self._sizes:  # after `close`, any call to Ray would start a new one
                spec.switchboard.emit.remote(GroupEnded(group=group, error=failure))

        # Off the main thread, `fit` leaves the signal handlers alone.
        self._threads = [*filter(threading.Thread.is_alive, self._threads), threading.Thread(target=run, daemon=True)]
        self._threads[-1].start()

    def _call(self, method: str, *arguments: Any) -> Any:
        import ray

        try:
            return ray.get(getattr(self._switchboard, method).remote(*arguments))
        except ray.exceptions.RayError as error:
            raise RunError(
                f"The connection to Ray was lost ({type(error).__name__}). Every published version is safe, "
                "and the same command continues."
            ) from None

    def send(self, group: int, job: Job | None) -> None:
        self._call("send", group, self._sizes[group], job)

    def request_stop(self) -> None:
        if self._switchboard is not None:
            self._call("request_stop")

    def events(self, timeout: float) -> list[Event]:
        events: list[Event] = self._call("events", timeout)
        return events

    def close(self) -> None:
        self._sizes.clear()
        # Disconnecting under a `fit` that is still running crashes the process.
        deadline = time.monotonic() + _ABORT_SECONDS
        while not self._borrowed and time.monotonic() < deadline:
            if not (running := [thread for thread in self._threads if thread.is_alive()]):
                break
            from orchestrator.backends.ray_group import abort_groups

            abort_groups()
            running[0].join(0.2)
        self._open.close()


def _cause(error: Exception) -> str:
    failures = list(getattr(error, "worker_failures", {}).values())
    if any(type(failure).__name__ == "WorkerHealthCheckFailedError" for failure in failures):
        return "a worker process died (it was killed, ran out of memory, or lost its machine)"
    return str(failures[0] if failures else error).strip()


def _cluster_resources(choice: DeviceChoice) -> Resources:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus, cpus = (sum(int(node.get(kind, 0)) for node in nodes) for kind in ("GPU", "CPU"))
    device = choice if choice != "auto" else "cuda" if gpus else "cpu"
    if device == "mps" or not (gpus if device == "cuda" else cpus):
        raise UsageError(
            f"device: '{device}' is needed, but the cluster has {gpus} GPUs and {cpus} CPUs. "
            "Add nodes, or choose another `device`."
        )
    node_cpus = max(int(node.get("CPU", 0)) for node in nodes)
    return Resources(device, gpus if device == "cuda" else 0, cpus, node_cpus, concurrent=True, local=False)
