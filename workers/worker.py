"""The worker loop, which takes jobs from the driver until there are no more. Every backend runs this same loop."""

import gc
import logging
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import torch

from schemas.config.code import Code
from schemas.errors import Stopped, UsageError
from schemas.events import Evaluated, Event, GroupBroken, GroupReady, JobEnded, Notice, Working
from schemas.jobs import EvaluateJob, Job, PreviewJob, StageSpec, TrainJob, WorkerConfig
from schemas.log import log_to
from workers.distributed.process_group import ProcessGroup
from workers.io.credentials import adopt_credentials
from workers.jobs.at_hand import CommitWatcher, weights_at_hand
from workers.jobs.evaluate import Evaluator
from workers.jobs.loaders import LoaderCache
from workers.jobs.preview import PreviewMaker
from workers.jobs.train import TrainJobRunner
from workers.runtime.devices import cpu_threads, kernels
from workers.runtime.failures import describe_failure, is_out_of_memory, machine_fault
from workers.runtime.global_rng import fork_global_rng
from workers.runtime.process import keep_freed_memory
from workers.store import RunStore
from workers.training.loop import training_kernels

_REPORT_SECONDS = 0.5

T = TypeVar("T")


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
        self._commits = CommitWatcher()
        self._evaluator = Evaluator(self._store, group, self._loaders, self._commits, self._before_forward)
        # Only CUDA reports a lack of memory in a way that a job can recover from.
        self._samples_beside_trainer = group.device.type == "cuda"

    def emit(self, event: Event) -> None:
        if self._group.is_main:
            self._commits.observe(event)
            self._link.emit(event)

    def run(self, job: Job) -> None:
        # Only the first job need bring the user's code. That copy holds the stages constructed so far.
        self._code = self._code or job.code
        specs = {stage.name: StageSpec(job.start, stage.name, self._code) for stage in job.start.config.stages}
        if isinstance(job, EvaluateJob):
            self._evaluate(job, specs[job.version.stage])
        elif isinstance(job, TrainJob):
            self._train(job, specs[job.stage])
        else:
            self._preview(job, list(specs.values()))

    def _check_store(self) -> None:
        if self._group.is_main and not self._store.exists():
            raise UsageError(
                f"store: a worker on {self._group.info.host} does not see the run at {self._store.location}. "
                "Use a folder that every node mounts, or an object store."
            )

    def _train(self, job: TrainJob, spec: StageSpec) -> None:
        self._check_store()
        self._free_device(keep=spec.name)
        if spec.name not in self._runners:
            self._runners[spec.name] = TrainJobRunner(self._store, spec, self._group, self.emit)
        with training_kernels(spec, self._group.device):
            self._runners[spec.name].run(job, self._loaders.loader(spec), self._link.stop_requested)

    def _preview(self, job: PreviewJob, specs: list[StageSpec]) -> None:
        group = self._group
        at_hand = weights_at_hand(self._runners, job.newest, group, everywhere=False)
        if not group.is_main:
            return
        self._check_store()
        with cpu_threads(job.threads):
            maker = PreviewMaker(job, specs, self._store, self._loaders, group.device, self._before_forward)
            if initial := self._with_room_to_sample(maker.draw_step_zero):
                self.emit(initial.save(self._store))
            drawn = self._with_room_to_sample(lambda: maker.draw_round(at_hand))
        if drawn:
            shown = [weights.version for weights in at_hand.values()]
            self._commits.after_commit(shown, lambda: self.emit(drawn.save(self._store)))

    def _evaluate(self, job: EvaluateJob, spec: StageSpec) -> None:
        at_hand = weights_at_hand(self._runners, {spec.name: job.version.id}, self._group, everywhere=True)
        config = job.start.config
        chosen = kernels(deterministic=config.deterministic, shapes_vary=config.data.fit == "buckets")
        with cpu_threads(spec.plan.threads), chosen:
            if evaluation := self._with_room_to_sample(lambda: self._evaluator.run(job, spec, at_hand.get(spec.name))):
                self.emit(Evaluated(evaluation=evaluation))

    def _with_room_to_sample(self, sample: Callable[[], T]) -> T:
        """Calls `sample`. On a GPU, the trainer is offloaded for that only if memory has run out beside it."""
        if self._group.world_size > 1:  # several ranks cannot offload, and would have to build their model again
            return sample()
        if self._samples_beside_trainer:
            try:
                return sample()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._samples_beside_trainer = False
            gc.collect()  # the error's traceback may refer to a model
        self._free_device()
        return sample()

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
