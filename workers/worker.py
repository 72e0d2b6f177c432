"""The worker loop, which takes jobs from the driver until there are no more. Every backend runs this same loop."""

import logging
import os
import time
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from schemas.config.code import Code
from schemas.errors import Stopped, UsageError
from schemas.events import Evaluated, Event, GroupBroken, GroupReady, JobEnded, Notice, Working
from schemas.jobs import EvaluateJob, Job, PreviewJob, StageSpec, TrainJob, WorkerConfig
from schemas.log import log_to
from workers.distributed.process_group import ProcessGroup
from workers.io.credentials import adopt_credentials
from workers.jobs.evaluate import Evaluator
from workers.jobs.loaders import LoaderCache
from workers.jobs.preview import make_preview
from workers.jobs.train import TrainJobRunner
from workers.runtime.devices import cpu_threads, kernels
from workers.runtime.failures import describe_failure, machine_fault
from workers.runtime.global_rng import fork_global_rng
from workers.runtime.process import keep_freed_memory
from workers.store import RunStore

_REPORT_SECONDS = 0.5


class DriverLink(Protocol):
    """A worker's connection to the driver."""

    def next_job(self) -> Job | None:
        """Waits for the group's next job. Returns None when there are no more."""

    def emit(self, event: Event) -> None:
        """Sends an event to the driver, in order. Any thread may call it."""

    def stop_requested(self) -> bool: ...


def serve(worker_config: WorkerConfig, group: ProcessGroup, link: DriverLink) -> None:
    """Runs jobs, and returns once all uploads have ended. With several ranks, a failed training job ends them all."""
    # cuBLAS reads this when it starts, and is not reproducible without it.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if group.device.type == "cpu":
        keep_freed_memory()
    adopt_credentials(worker_config.credentials)
    worker = _Worker(worker_config, group, link)
    worker.emit(GroupReady())
    try:
        while job := link.next_job():
            try:
                with fork_global_rng(group.device):
                    worker.run(job)
            except Stopped:
                worker.emit(JobEnded())
            except Exception as error:
                if cause := machine_fault(error):
                    link.emit(GroupBroken(cause=cause))
                    raise
                # The other ranks may be waiting for this one in a collective.
                fatal = group.world_size > 1 and isinstance(job, TrainJob)
                link.emit(JobEnded(failure=describe_failure(error, job), fatal=fatal))
                if fatal:
                    raise
            else:
                worker.emit(JobEnded())
    finally:
        worker.close()


def forwarding_messages(link: DriverLink, group: ProcessGroup) -> AbstractContextManager[None]:
    """Sends the log messages of a worker in its own process to the driver. Only rank 0's are sent."""

    def forward(record: logging.LogRecord) -> None:
        if group.is_main:
            link.emit(Notice(text=record.getMessage(), warning=record.levelno >= logging.WARNING))

    return log_to(forward)


class _Worker:
    """Holds what lasts from job to job. All of a worker's jobs come from the same `train` command."""

    def __init__(self, config: WorkerConfig, group: ProcessGroup, link: DriverLink) -> None:
        self._store = RunStore.at(config.store, config.storage_options, retry_for=config.retry_for)
        self._group = group
        self._link = link
        self._reported = 0.0
        self._code: Code | None = None
        self._runners: dict[str, TrainJobRunner] = {}
        self._loaders = LoaderCache(config, group.device)
        self._evaluator = Evaluator(self._store, group, self._loaders, self._before_forward)

    def emit(self, event: Event) -> None:
        if self._group.is_main:
            self._link.emit(event)

    def run(self, job: Job) -> None:
        # Every job brings a copy of the user's code. The first is kept, as it holds the stages constructed so far.
        self._code = self._code or job.code
        specs = {stage.name: StageSpec(job.start, stage.name, self._code) for stage in job.start.config.stages}
        if isinstance(job, EvaluateJob):
            self._evaluate(job, specs[job.version.stage])
            return
        if self._group.is_main and not self._store.exists():
            raise UsageError(
                f"store: a worker on {self._group.info.host} does not see the run at {self._store.location}. "
                "Use a folder that every node mounts, or an object store."
            )
        if isinstance(job, TrainJob):
            self._train(job, specs[job.stage])
        elif self._group.is_main:
            self._preview(job, list(specs.values()))

    def _train(self, job: TrainJob, spec: StageSpec) -> None:
        self._free_device(keep=spec.name)
        if spec.name not in self._runners:
            self._runners[spec.name] = TrainJobRunner(self._store, spec, self._group, self.emit)
        tf32 = self._group.device.type == "cuda" and spec.config.precision != "fp32"
        with cpu_threads(spec.plan.threads), kernels(deterministic=job.start.config.deterministic, tf32=tf32):
            self._runners[spec.name].run(job, self._loaders.loader(spec), self._link.stop_requested)

    def _preview(self, job: PreviewJob, specs: list[StageSpec]) -> None:
        self._make_room_to_sample()
        with cpu_threads(job.threads):
            if saved := make_preview(job, specs, self._store, self._loaders, self._group.device, self._before_forward):
                self.emit(saved)

    def _evaluate(self, job: EvaluateJob, spec: StageSpec) -> None:
        self._make_room_to_sample()
        with cpu_threads(spec.plan.threads), kernels(deterministic=job.start.config.deterministic):
            if evaluation := self._evaluator.run(job, spec):
                self.emit(Evaluated(evaluation=evaluation))

    def _make_room_to_sample(self) -> None:
        if self._group.world_size == 1:  # several ranks would have to read their state from the store again
            self._free_device()

    def _before_forward(self) -> None:
        """Tells the watchdog that a job without steps is alive, and ends that job if the run is stopping."""
        if (now := time.monotonic()) - self._reported >= _REPORT_SECONDS:
            self._reported = now
            self.emit(Working())
        if self._link.stop_requested():
            raise Stopped

    def _free_device(self, keep: str | None = None) -> None:
        for name, runner in self._runners.items():
            if name != keep:
                runner.free_device()
        if keep is None and self._group.device.type == "cuda":
            torch.cuda.empty_cache()

    def close(self) -> None:
        self._loaders.close()
        for runner in self._runners.values():
            runner.close()
