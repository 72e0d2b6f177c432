"""Implements the backend interface on Ray.

Ray is imported inside functions, since it reads its network settings when it is first imported.
"""

import contextlib
import logging
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.backends import local_pool, local_resources
from orchestrator.backends.ray import private_api
from orchestrator.backends.ray.connection import already_connected, cluster_connection, embedded_connection
from orchestrator.scheduler.resources import GroupShape, NewGroup, Pool
from schemas.config.code import Code
from schemas.config.run import Config
from schemas.errors import RunError, UsageError
from schemas.events import Draining, Message
from schemas.jobs import Job, WorkerConfig
from workers.io.credentials import credential_variables

if TYPE_CHECKING:
    from orchestrator.backends.ray.cluster import Cluster

_ABORT_SECONDS = 30
_REFRESH_SECONDS = 1


class RayBackend:
    """Runs worker groups on a Ray cluster, or on an embedded Ray that it starts on this machine."""

    name = "ray"

    def __init__(self, config: Config, address: str | None) -> None:
        if config.store.startswith("memory://"):
            raise UsageError("store: Ray's workers cannot see memory://. Use a folder, or --backend sequential.")
        self._exit_stack = contextlib.ExitStack()
        self._caller_connected = already_connected()
        self._cluster: Cluster | None = None
        self._folder: Path | None = None
        self._broker: Any = None
        self._threads: list[threading.Thread] = []
        self._world_sizes: dict[int, int] = {}
        self._have_code: set[int] = set()
        self._requested: Sequence[GroupShape] = ()
        self._next_refresh = 0.0
        self._drains_reported: set[int | None] = set()
        try:
            if self._caller_connected or address not in (None, "local"):
                self._join_cluster(config, address)
            else:
                self._use_this_machine(config)
        except BaseException:
            self.close()
            raise
        credentials: dict[str, str] = credential_variables(also=config.cluster.secrets) if self._cluster else {}
        worker_config = WorkerConfig.of(config, self.resources.device)
        self._worker_config = worker_config.model_copy(update={"credentials": credentials})

    def _join_cluster(self, config: Config, address: str | None) -> None:
        if address and not self._caller_connected:
            self._exit_stack.enter_context(cluster_connection(address))
        from orchestrator.backends.ray.cluster import Cluster, cluster_resources

        self.resources = cluster_resources(config)
        self._cluster = Cluster(config, self.resources)
        self._folder = Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

    def _use_this_machine(self, config: Config) -> None:
        self.resources = local_resources(config, concurrent=True)
        gpu_type = None
        if self.resources.gpus and any(stage.gpu_type for stage in config.stages):
            self._ray_folder()  # only a running Ray can say what it calls these GPUs
            from orchestrator.backends.ray.cluster import living_nodes

            gpu_type = living_nodes()[0].gpu_type
        self._local_pool = local_pool(config, self.resources, gpu_type)

    def _ray_folder(self) -> Path:
        """Returns Ray's working folder. It starts the embedded Ray on first use, so a refused run starts none."""
        if self._folder is None:
            self._folder = self._exit_stack.enter_context(embedded_connection(self.resources.cpus, self.resources.gpus))
        return self._folder

    def _start_broker(self) -> None:
        import ray.train.torch
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from orchestrator.backends.ray.broker import MessageBroker

        logging.getLogger("ray.train").setLevel(logging.CRITICAL)
        # The broker runs on the driver's node, so that it survives the loss of any other.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor = ray.remote(num_cpus=0, max_concurrency=100_000, scheduling_strategy=here)(MessageBroker)
        self._broker = actor.remote()
        self._call("set_worker_config", self._worker_config)
        self._exit_stack.callback(ray.kill, self._broker)

    def pools(self) -> Sequence[Pool]:
        return self._cluster.pools if self._cluster else [self._local_pool]

    def node_fault(self) -> str | None:
        return next(iter(self._cluster.faults.values()), None) if self._cluster else None

    def check_nodes(self, run_id: str, paths: Sequence[tuple[str, str]]) -> None:
        if self._cluster:
            self._cluster.check_nodes(self._worker_config, run_id, paths)

    def request_nodes(self, shapes: Sequence[GroupShape]) -> None:
        self._requested = shapes

    def start_group(self, group: int, new: NewGroup) -> None:
        folder = self._ray_folder()
        workers = new.shape.workers
        if self._broker is None:
            self._start_broker()
        from orchestrator.backends.ray.worker_group import GroupSpec, run_group

        if self._cluster:
            spec = GroupSpec(group, workers, self._cluster.bundle(new.shape), self._cluster.labels(new), self._broker)
        else:
            # On the embedded Ray the scheduler alone divides the cores, and may run more workers than cores.
            each = {"GPU": 1.0} if self.resources.gpus else {"CPU": 0.01}
            spec = GroupSpec(group, workers, each, None, self._broker, folder / f"group-{group}", Path.cwd())
        self._world_sizes[group] = workers

        def run() -> None:
            ended = run_group(spec, folder)
            if self._world_sizes:  # after `close`, any call to Ray would start a new one
                spec.broker.emit.remote(group, ended)

        # Off the main thread, `fit` leaves the signal handlers alone.
        self._threads = [*filter(threading.Thread.is_alive, self._threads), threading.Thread(target=run, daemon=True)]
        self._threads[-1].start()

    def _call(self, method: str, *arguments: Any) -> Any:
        import ray

        with _while_connected():
            return ray.get(getattr(self._broker, method).remote(*arguments))

    def send(self, group: int, job: Job) -> None:
        if group in self._have_code:  # it may hold a whole dataset, and workers keep the first that they get
            job = job.model_copy(update={"code": Code()})
        self._have_code.add(group)
        self._call("send", group, self._world_sizes[group], job)

    def stop_group(self, group: int) -> None:
        self._call("send", group, self._world_sizes[group], None)

    def abort(self, group: int) -> None:
        self._call("abort", group)

    def messages(self, timeout: float) -> list[Message]:
        messages: list[Message] = []
        if self._broker is None:
            time.sleep(timeout)
        else:
            messages = self._call("messages", timeout)
        if self._cluster and (began := time.monotonic()) >= self._next_refresh:
            with _while_connected():
                messages += [(None, notice) for notice in self._cluster.refresh()] + self._drains(self._cluster)
                self._cluster.request_nodes(self._requested)
            # A large cluster takes longer to poll, which must not crowd out the jobs.
            self._next_refresh = began + max(_REFRESH_SECONDS, 10 * (time.monotonic() - began))
        return messages

    def _drains(self, cluster: "Cluster") -> list[Message]:
        """Returns a `Draining` event, once, for each group on a draining node. None stands for the driver."""
        import ray

        hit: dict[int | None, str] = {None: ray.get_runtime_context().get_node_id()}
        if cluster.draining and self._broker is not None:
            hit |= self._call("groups_on", cluster.draining)
        draining = {g: node for g, node in hit.items() if node in cluster.draining and g not in self._drains_reported}
        self._drains_reported |= draining.keys()
        return [(group, Draining(host=cluster.draining[node])) for group, node in draining.items()]

    def close(self) -> None:
        self._world_sizes.clear()
        if self._cluster:
            with contextlib.suppress(RunError), _while_connected():
                self._cluster.request_nodes(())
        # Disconnecting under a `fit` that is still running crashes the process.
        deadline = time.monotonic() + _ABORT_SECONDS
        while not self._caller_connected and time.monotonic() < deadline:
            if not (running := [thread for thread in self._threads if thread.is_alive()]):
                break
            private_api.abort_trainers()
            running[0].join(0.2)
        self._exit_stack.close()


@contextlib.contextmanager
def _while_connected() -> Iterator[None]:
    import ray

    try:
        yield
    except ray.exceptions.RayError as error:
        remedy = "Every saved checkpoint is safe, and the same command continues."
        raise RunError(f"The connection to Ray was lost ({type(error).__name__}). {remedy}") from None
