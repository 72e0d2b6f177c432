"""A training job: take up the stage's latest state, train it up to a step, publish."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from schemas.errors import RunError
from schemas.events import Committed, Event, Notice
from schemas.jobs import TrainJob
from schemas.records import StepMetrics, Version
from workers.data.batches import ExampleStream, PreparedData
from workers.store import RunStore
from workers.store.versions import new_nonce
from workers.training.loop import mean_loss, train_up_to
from workers.training.publisher import Publisher
from workers.training.snapshot import Snapshot, read_snapshot
from workers.training.team import Team
from workers.training.trainer import Trainer


@dataclass
class _Held:
    """The version that this worker last published or read, committed or not."""

    version: Version
    snapshot: Snapshot | None
    """Its tensors in host memory, which spare a lone worker the read when the stage's turn comes again."""


class StageJobs:
    """Runs one stage's jobs on one worker, keeping between them what saves a reload."""

    def __init__(self, store: RunStore, name: str, team: Team, emit: Callable[[Event], None]) -> None:
        self._run = store
        self._store = store.stage(name)
        self._name = name
        self._team = team
        self._emit = emit
        self._publisher = Publisher(self._store, emit)
        self._held: _Held | None = None
        self._trainer: Trainer | None = None

    def leave_device(self) -> None:
        self._trainer = None

    def close(self) -> None:
        self._publisher.close()

    def run(self, job: TrainJob, data: PreparedData, wants_stop: Callable[[], bool]) -> None:
        try:
            self._run_job(job, data, wants_stop)
        except BaseException:
            self._held = self._trainer = None
            raise

    def _run_job(self, job: TrainJob, data: PreparedData, wants_stop: Callable[[], bool]) -> None:
        started = time.time()
        stage = job.start.config.stage(self._name)
        parent = self._latest(job)
        if parent and parent.step >= job.to_step:
            return
        trainer, parent = self._take_up(job, parent)
        workers = self._team.gather(self._team.info)

        began = time.monotonic()
        stream = ExampleStream(data, job.start, self._name)
        metrics = train_up_to(
            job.to_step, trainer, stream, stage, lambda: wants_stop() or self._publisher.dropped, self._emit
        )
        train_seconds = time.monotonic() - began

        # A version commits only after its parent has; otherwise both are dropped.
        parent_committed, nonce = self._team.gather((self._publisher.wait(), new_nonce()))[0]
        if not parent_committed:
            self._held = self._trainer = None
            return
        if not metrics:  # the version that was read in the end had reached the step already
            return
        draft = Version(
            **trainer.position.model_dump(),
            stage=self._name,
            number=parent.number + 1 if parent else 1,
            nonce=nonce,
            parent=parent.id if parent else None,
            start=job.start.number,
            recipe=job.start.recipe(self._name),
            from_step=parent.step if parent else 0,
            loss=mean_loss(metrics),
            precision=trainer.precision,
            started=started,
            finished=time.time(),
            train_seconds=train_seconds,
            workers=workers,
        )
        self._held = _Held(draft, None)  # frees the last snapshot before the next is made
        if self._team.leads:
            snapshot = trainer.snapshot()
            self._held.snapshot = snapshot if self._team.size == 1 else None
            self._warn_of_skipped(metrics, trainer.precision)
            self._publisher.submit(draft, snapshot, metrics, stage)

    def _latest(self, job: TrainJob) -> Version | None:
        """The version to continue from, as the leader sees it."""
        latest = self._look_up(job) if self._team.leads else None
        return self._team.gather(latest)[0]

    def _look_up(self, job: TrainJob) -> Version | None:
        held = self._held
        if held and self._publisher.in_flight and (self._trainer or held.snapshot):
            return held.version
        self._publisher.forget()
        latest = self._store.latest()
        if latest and not (held and held.version.id == latest.id):
            if latest.number > job.resumed_version and latest.recipe != job.start.recipe(self._name):
                raise RunError(self._rival(latest))
            self._emit(Committed(version=latest, own=False))
        return latest

    def _rival(self, version: Version) -> str:
        start = self._run.start(version.start)
        writer = f" (process {start.pid} on {start.host})" if start else ""
        return (
            f"another command{writer} is training it with different settings, and has published "
            f"version {version.number}. Stop that command, or give this one a store of its own."
        )

    def _take_up(self, job: TrainJob, version: Version | None) -> tuple[Trainer, Version | None]:
        """A trainer at `version`, and the version that it is really at, should retention overtake the read."""
        held = self._held if self._held and version and self._held.version.id == version.id else None
        if held and self._trainer:
            return self._trainer, version
        self._trainer = None
        if version is None:
            saved = None
        elif held and held.snapshot:
            saved = held.version, held.snapshot
        else:
            saved = self._store.read_following(version, lambda v: read_snapshot(self._store, v, v.files))
            version = saved[0]
            if len(set(self._team.gather(version.id))) > 1:
                raise RunError("its workers read different versions, as another command is training it too.")
            self._held = _Held(version, None)
        self._trainer = Trainer(job.start, self._name, self._team, saved)
        return self._trainer, version

    def _warn_of_skipped(self, metrics: list[StepMetrics], precision: str) -> None:
        skipped = sum(step.loss is None for step in metrics)
        # fp16 skips a step now and then by design, as its scaler probes for the largest safe scale.
        if skipped and (precision != "fp16" or metrics[-1].loss is None):
            text = f"{self._name}: skipped {skipped} of {len(metrics)} steps, whose loss or gradient was not finite."
            self._emit(Notice(text=text, warning=True))
