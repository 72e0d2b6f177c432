"""A training job: take up the stage's latest state, train it up to a step, publish."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass

from safetensors import SafetensorError

from schemas.errors import RunError, UsageError
from schemas.events import Event, Notice, Resumed
from schemas.jobs import TrainJob, Workplace
from schemas.records import Position, StepMetrics, Version, VersionId
from workers.data.batches import ExampleStream, PreparedData
from workers.initial_weights import InitialWeights
from workers.store import RunStore
from workers.store.versions import new_nonce
from workers.training.drafts import draft_version
from workers.training.loop import train_up_to
from workers.training.publisher import Publisher
from workers.training.rivals import objection_to
from workers.training.snapshot import Snapshot, Tensors, read_snapshot
from workers.training.team import Team
from workers.training.trainer import Trainer, WeightsDoNotFit


@dataclass
class _Held:
    """The state that this worker last published or read, committed or not."""

    version: Version | None
    highest: int
    """The highest number taken. It is above the version's own after damage."""
    snapshot: Snapshot | None = None
    """Its tensors in host memory, which spare a lone worker the read when the stage's turn comes again."""


class StageJobs:
    """Runs one stage's jobs on one worker, keeping between them what saves a reload."""

    def __init__(
        self, workplace: Workplace, store: RunStore, name: str, team: Team, emit: Callable[[Event], None]
    ) -> None:
        self._workplace = workplace
        self._run = store
        self._store = store.stage(name)
        self._name = name
        self._team = team
        self._emit = emit
        self._publisher = Publisher(self._store, emit)
        self._held: _Held | None = None
        self._trainer: Trainer | None = None
        self._fitted_micro_batch: int | None = None

    def leave_device(self) -> None:
        was_there, self._trainer = self._trainer is not None, None
        if was_there and self._team.device.type != "cpu":
            gc.collect()  # a handled error's traceback may still refer to it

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
        stream = ExampleStream(data, job.start, self._name)
        trainer, held = self._take_up(job)
        if stage.micro_batch_size == "auto":
            self._fit_micro_batch(trainer, stream, held.version)
        if held.version is None and stage.init_from:
            # Published first, so that the stage no longer depends on a source that may change.
            held = self._publish(job, trainer, held, [], started, 0) or held

        began = time.monotonic()

        def should_end() -> bool:
            overdue = stage.save_every is not None and time.monotonic() - began >= stage.save_every
            return overdue or wants_stop() or self._publisher.dropped

        metrics = train_up_to(job.to_step, trainer, stream, stage, should_end, self._emit)
        if metrics:  # another writer may have reached the step already
            self._publish(job, trainer, held, metrics, started, time.monotonic() - began)

    def _publish(
        self, job: TrainJob, trainer: Trainer, held: _Held, metrics: list[StepMetrics], started: float, seconds: float
    ) -> _Held | None:
        # A version commits only after its parent has; otherwise both are dropped.
        reports = self._team.gather((self._publisher.settle(), new_nonce(), self._team.info))
        parent_committed, nonce, _ = reports[0]
        if not parent_committed:
            self._held = self._trainer = None
            return None
        draft = draft_version(
            job.start,
            self._name,
            VersionId(number=held.highest + 1, nonce=nonce),
            held.version,
            trainer.position,
            metrics,
            precision=trainer.precision,
            micro_batch_size=trainer.micro_batch_size,
            started=started,
            train_seconds=seconds,
            workers=[info for _, _, info in reports],
        )
        held.snapshot = None  # freed before the next is made
        self._held = _Held(draft, draft.number)
        if self._team.leads:
            snapshot = trainer.snapshot()
            self._held.snapshot = snapshot if self._team.size == 1 else None
            self._publisher.submit(draft, snapshot, metrics, job.start.config.stage(self._name).keep)
        return self._held

    def _take_up(self, job: TrainJob) -> tuple[Trainer, _Held]:
        """A trainer at the stage's latest state, which is read from the store only if it is not at hand."""
        at_hand = self._team.gather(self._team.leads and self._holds_latest())[0]
        if at_hand and self._held:
            if self._trainer is None and self._held.version and self._held.snapshot:
                self._trainer = Trainer(job.start, self._name, self._team, (self._held.version, self._held.snapshot))
            if self._trainer:
                return self._trainer, self._held

        self._held = self._trainer = None
        head, loaded = self._store.load(lambda version: read_snapshot(self._store, version, version.files))
        rival = head.version if head.version and head.version.number > job.resumed_version else None
        if rival and (objection := objection_to(rival, job.start)):
            raise RunError(objection)
        if len(set(self._team.gather((head.number, loaded and loaded.version.id)))) > 1:
            return self._take_up(job)  # another writer published while the workers were reading

        if loaded:
            self._trainer = Trainer(job.start, self._name, self._team, (loaded.version, loaded.value))
        else:
            self._trainer = self._first_trainer(job)
        self._held = _Held(loaded.version if loaded else None, head.number)
        self._emit(Resumed(stage=self._name, step=self._trainer.position.step))
        return self._trainer, self._held

    def _holds_latest(self) -> bool:
        held = self._held if self._held and (self._trainer or self._held.snapshot) else None
        if held and self._publisher.in_flight:
            return True
        return self._publisher.settle() and held is not None and self._store.head().number == held.highest

    def _first_trainer(self, job: TrainJob) -> Trainer:
        source = job.start.config.stage(self._name).init_from
        if source is None:
            return Trainer(job.start, self._name, self._team, None)
        place = self._workplace
        weights = InitialWeights(self._name, source, place.store, place.storage_options, self._run.warn)
        try:
            with weights.file() as path:
                tensors = Tensors.load(path)
            if name := tensors.first_nonfinite():
                raise WeightsDoNotFit(f"{name} is not finite.")
            return Trainer(job.start, self._name, self._team, (Position(), {"weights": tensors}))
        except (SafetensorError, WeightsDoNotFit) as error:
            raise UsageError(
                f"{weights.key}: cannot start from {weights.location}: {error} Give an export of the same `model`."
            ) from None

    def _fit_micro_batch(self, trainer: Trainer, stream: ExampleStream, version: Version | None) -> None:
        if self._fitted_micro_batch is None:
            recorded = version.micro_batch_size if version else None
            self._fitted_micro_batch = min(self._team.gather(trainer.fit_micro_batch(stream, at_most=recorded)))
            if self._fitted_micro_batch != recorded:
                self._emit(Notice(text=f"{self._name}: micro_batch_size is {self._fitted_micro_batch}, which fits."))
        trainer.micro_batch_size = self._fitted_micro_batch
