"""Runs data preparation tasks on a Ray cluster. Ray runs a task again if its node is lost."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import ray

from orchestrator.backends.ray import cluster
from schemas.config.run import DeviceChoice
from schemas.errors import CascadeError, RunError, Stopped, UsageError
from schemas.jobs import WorkerConfig
from schemas.log import logger
from workers.data.preparation.executor import TaskContext, TaskExecutor

T = TypeVar("T")
R = TypeVar("R")

_RETRIES = 5
# Each task loads the encoder again, since an idle worker would hold its memory, so a task takes many captions.
_MIN_CAPTIONS = 4096
_MAX_CAPTIONS = 65_536


class RayExecutors:
    """Makes the executors that prepare images and encode captions on the cluster's nodes."""

    def __init__(
        self, worker_config: WorkerConfig, run_id: str | None, paths: list[tuple[str, str]], device: DeviceChoice
    ) -> None:
        """Leaves out the nodes that cannot see the `paths` or the folder for prepared data."""
        self._device = device
        nodes = [node for node in cluster.living_nodes() if node.resources.get("CPU", 0) >= 1]
        check = functools.partial(cluster.find_node_problem, worker_config, run_id, paths, needs_cuda=False)
        faults = cluster.findings(nodes, check)
        left_out = {node.id for node, _ in faults}
        self._nodes = [node for node in nodes if node.id not in left_out]
        if faults:
            node, (key, problem) = faults[0]
            cause = f"{node.host} {problem}"
            if not self._nodes:
                raise UsageError(f"{key}: the node {cause}.")
            logger.warning(f"{len(faults)} of {len(nodes)} nodes do not help to prepare the data: {cause}.")
        if not nodes:
            logger.warning("No node of the cluster has a CPU for Ray. The data are prepared once one has.")
        self._where = {"label_selector": cluster.among(self._nodes)} if faults else {}

    def for_images(self, count: int) -> TaskExecutor:
        cores = sum(int(node.resources["CPU"]) for node in self._nodes)
        return _Tasks(max(cores, 8), "cpu", {"num_cpus": 1, **self._where})

    def for_networks(self, count: int) -> tuple[TaskExecutor, int]:
        listed = [node for node in self._nodes if node.resources.get("GPU") and self._device in ("auto", "cuda")]
        cluster.refuse_unusable_gpus(listed)
        real = [node for node, _ in cluster.findings(listed, cluster.has_cuda)]
        if real:
            size = sum(int(node.resources["GPU"]) for node in real)
            where = {"label_selector": cluster.among(real)} if self._where or real != listed else {}
            options = {"num_gpus": 1, "num_cpus": 0, **where}
        else:  # each node runs one encoder, on all of its cores
            cores = min((int(node.resources["CPU"]) for node in self._nodes), default=1)
            size = max(len(self._nodes), 1)
            options = {"num_cpus": cores, **self._where}
        per_call = min(max(count // (4 * size), _MIN_CAPTIONS), _MAX_CAPTIONS)
        return _Tasks(size, "cuda" if real else "cpu", options | {"max_calls": 1}), per_call


def _run(function: Callable[[T, TaskContext], R], task: T, device: str) -> R:
    return function(task, TaskContext(device))


class _Tasks:
    def __init__(self, size: int, device: str, options: dict[str, Any]) -> None:
        self.size = size
        self._device = device
        self._remote = ray.remote(max_retries=_RETRIES, **options)(_run)
        self._running: set[Any] = set()
        self._changed = threading.Condition()
        self._closed = False

    def call(self, function: Callable[[T, TaskContext], R], task: T) -> R:
        with self._changed:
            if self._closed:
                raise Stopped
            self._running.add(future := self._remote.remote(function, task, self._device))
        try:
            while not ray.wait([future], timeout=0.5)[0]:
                if self._closed:
                    with contextlib.suppress(ray.exceptions.RayError):
                        ray.cancel(future, force=True)
                    raise Stopped
            result: R = ray.get(future)
            return result
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), CascadeError | MemoryError):
                raise cause from None
            raise RunError(f"Preparing the data failed on the cluster. The same command continues. {error}") from None
        finally:
            with self._changed:
                self._running.discard(future)
                self._changed.notify_all()

    def close(self) -> None:
        """Waits for the calling threads, since a call to Ray after the connection has ended crashes the process."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._running, timeout=30)
