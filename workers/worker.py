"""A worker: takes jobs until there are no more. Every backend runs this same loop."""

import os
import time
from typing import Protocol

import torch

from schemas.errors import Stopped, UsageError
from schemas.events import Evaluated, Event, GroupBroken, GroupReady, JobEnded, Working
from schemas.jobs import EvaluateJob, Job, PreviewJob, TrainJob, WorkerConfig
from workers.distributed.process_group import ProcessGroup
from workers.io.credentials import adopt_credentials
from workers.jobs.evaluate import Evaluator
from workers.jobs.loaders import LoaderCache
from workers.jobs.preview import make_preview
from workers.jobs.train import StageJobs
from workers.runtime.devices import cpu_threads, kernels
from workers.runtime.failures import describe_failure, machine_fault
from workers.runtime.global_rng import fork_global_rng
from workers.runtime.process import keep_freed_memory
from workers.store import RunStore

_REPORT_SECONDS = 0.5


class DriverLink(Protocol):
    """A worker's connection to the driver."""

    def next_job(self) -> Job | None:
        """Waits for the group's next job; None when there are no more."""

    def emit(self, event: Event) -> None:
        """Tells the driver, in order. May be called from any thread."""

    def stop_requested(self) -> bool: ...


def serve(worker_config: WorkerConfig, process_group: ProcessGroup, link: DriverLink) -> None:
    """Returns once all uploads have ended. In a team of several, a failed job ends the whole team."""
    # cuBLAS reads this when it starts, and is not reproducible without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if process_group.device.type == "cpu":
        keep_freed_memory()
    adopt_credentials(worker_config.credentials)
    worker = _Worker(worker_config, process_group, link)
    worker.emit(GroupReady())
    try:
        while job := link.next_job():
            try:
                with fork_global_rng(process_group.device):
                    worker.run(job)
            except Stopped:
                worker.emit(JobEnded())
            except Exception as error:
                if cause := machine_fault(error):
                    link.emit(GroupBroken(cause=cause))
                    raise
                # The others may be waiting for this worker in a collective.
                fatal = process_group.world_size > 1 and isinstance(job, TrainJob)
                link.emit(JobEnded(failure=describe_failure(error, job), fatal=fatal))
                if fatal:
                    raise
            else:
                worker.emit(JobEnded())
    finally:
        worker.close()


class _Worker:
    def __init__(self, worker_config: WorkerConfig, process_group: ProcessGroup, link: DriverLink) -> None:
        self._store = RunStore.at(
            worker_config.store,
            worker_config.storage_options,
            retry_for=worker_config.retry_for,
        )
        self._process_group = process_group
        self._link = link
        self._reported = 0.0
        self._stages: dict[str, StageJobs] = {}
        self._loader_cache = LoaderCache(worker_config, process_group.device)
        self._evaluator = Evaluator(self._store, process_group, self._loader_cache, self._before_pass)

    def emit(self, event: Event) -> None:
        if self._process_group.is_main:
            self._link.emit(event)

    def run(self, job: Job) -> None:
        if isinstance(job, EvaluateJob):
            self._evaluate(job)
            return
        if not self._process_group.is_main:  # the leader alone reads the run and previews
            if isinstance(job, TrainJob):
                self._train(job)
            return
        if not self._store.exists():
            raise UsageError(
                f"store: a worker on {self._process_group.info.host} does not see the run at {self._store.location}. "
                "Use a folder that every node mounts, or an object store."
            )
        if isinstance(job, TrainJob):
            self._train(job)
        else:
            self._preview(job)

    def _train(self, job: TrainJob) -> None:
        self._free_device(keep=job.stage)
        tf32 = self._process_group.device.type == "cuda" and job.start.config.stage(job.stage).precision != "fp32"
        if job.stage not in self._stages:
            self._stages[job.stage] = StageJobs(self._store, job.stage, self._process_group, self.emit)
        with (
            cpu_threads(job.start.plans[job.stage].threads),
            kernels(deterministic=job.start.config.deterministic, tf32=tf32),
        ):
            self._stages[job.stage].run(job, self._loader_cache.loader(job.start, job.stage), self._link.stop_requested)

    def _preview(self, job: PreviewJob) -> None:
        self._make_room_to_sample()
        with cpu_threads(job.threads):
            if saved := make_preview(
                job, self._store, self._loader_cache, self._process_group.device, self._before_pass
            ):
                self.emit(saved)

    def _evaluate(self, job: EvaluateJob) -> None:
        self._make_room_to_sample()
        with (
            cpu_threads(job.start.plans[job.version.stage].threads),
            kernels(deterministic=job.start.config.deterministic),
        ):
            if evaluation := self._evaluator.run(job):
                self.emit(Evaluated(evaluation=evaluation))

    def _make_room_to_sample(self) -> None:
        if self._process_group.world_size == 1:  # a larger team would have to read its state from the store again
            self._free_device()

    def _before_pass(self) -> None:
        if (now := time.monotonic()) - self._reported >= _REPORT_SECONDS:
            self._reported = now
            self.emit(Working())
        if self._link.stop_requested():
            raise Stopped

    def _free_device(self, keep: str | None = None) -> None:
        for name, stage in self._stages.items():
            if name != keep:
                stage.leave_device()
        if keep is None and self._process_group.device.type == "cuda":
            torch.cuda.empty_cache()

    def close(self) -> None:
        self._loader_cache.close()
        for stage in self._stages.values():
            stage.close()
