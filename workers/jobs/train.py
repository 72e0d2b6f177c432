"""A training job: take up the stage's latest state, train it up to a step, publish."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from schemas.errors import RunError, UsageError
from schemas.events import Event, Notice, Resumed
from schemas.jobs import TrainJob
from schemas.records.run import Needed, Position, StepMetrics, Version, VersionId
from workers.checkpoint.async_writer import AsyncCheckpointWriter
from workers.checkpoint.metadata import checkpoint_metadata, conflict_with
from workers.checkpoint.snapshot import Snapshot, read_snapshot
from workers.data.loader import Loader
from workers.distributed.process_group import ProcessGroup
from workers.runtime.failures import describe_failure
from workers.stages.base import FrozenStage
from workers.stages.model import WeightsDoNotFit
from workers.store import RunStore
from workers.store.versions import new_nonce
from workers.training.loop import train_up_to
from workers.training.offload import Parked
from workers.training.trainer import Trainer, passes_of
from workers.weights.frozen import frozen, read_needed
from workers.weights.load import initial_weights


@dataclass
class _Held:
    """The state that this worker last published or read, committed or not."""

    version: Version | None
    highest: int
    """The highest number taken. It is above the version's own after damage."""
    snapshot: Snapshot | None = None
    """Its tensors in host memory, which spare a lone worker the read when the stage's turn comes again."""


class _Given(NamedTuple):
    asked: int
    record: Needed
    stage: FrozenStage


class StageJobs:
    """Runs one stage's jobs on one worker, keeping between them what saves a reload."""

    def __init__(self, store: RunStore, name: str, process_group: ProcessGroup, emit: Callable[[Event], None]) -> None:
        self._run = store
        self._store = store.stage(name)
        self._name = name
        self._process_group = process_group
        self._emit = emit
        self._writer = AsyncCheckpointWriter(store, name, emit)
        self._held: _Held | None = None
        self._trainer: Trainer | None = None
        self._parked: Parked | None = None
        self._needs: dict[str, _Given] = {}
        self._fitted_micro_batch: int | None = None

    def leave_device(self) -> None:
        if self._trainer is None or self._parked:
            return
        self._needs = {}
        if self._held and self._held.snapshot and self._trainer.can_park:
            self._parked = self._trainer.park(self._held.snapshot)
        else:
            self._trainer = None
            self._collect()

    def _collect(self) -> None:
        """A compiled model refers to itself, and a handled error's traceback may refer to any."""
        if self._process_group.device.type != "cpu":
            gc.collect()

    def _forget(self) -> None:
        self._held = self._trainer = self._parked = None

    def close(self) -> None:
        self._writer.close()

    def run(self, job: TrainJob, loader: Loader, wants_stop: Callable[[], bool]) -> None:
        try:
            self._run_job(job, loader, wants_stop)
        except BaseException:
            self._forget()
            raise

    def _run_job(self, job: TrainJob, loader: Loader, wants_stop: Callable[[], bool]) -> None:
        started = time.time()
        stage = job.start.config.stage(self._name)
        trainer, held = self._take_up(job, loader)
        to_step, plan = job.to_step, job.start.plans[self._name]
        if job.needs:  # which are those of one round
            round_ = plan.rounds_done(trainer.position.step) + 1
            to_step = min(to_step, plan.end_of_round(round_))
            trainer.give({})  # so that the old ones leave the device first
            self._give_needs(job, trainer, round_)
        # With fewer GPUs than before, a worker's share may no longer fit in one pass.
        share_varies = job.elastic and stage.micro_batch_size is None and self._process_group.device.type == "cuda"
        if stage.micro_batch_size == "auto" or share_varies:
            self._fit_micro_batch(trainer, loader, stage.batch_size, held.version)
        if held.version is None and stage.init_from:
            # Published first, so that the stage no longer depends on a source that may change.
            held = self._publish(job, trainer, held, [], started, 0, 0) or held

        began, waited = time.monotonic(), loader.waited

        def should_end() -> bool:
            overdue = stage.save_every is not None and time.monotonic() - began >= stage.save_every
            return overdue or wants_stop() or self._writer.dropped

        metrics = train_up_to(to_step, trainer, loader, stage, should_end, self._emit)
        if metrics:  # another writer may have reached the step already
            self._publish(job, trainer, held, metrics, started, time.monotonic() - began, loader.waited - waited)

    def _publish(
        self,
        job: TrainJob,
        trainer: Trainer,
        held: _Held,
        metrics: list[StepMetrics],
        started: float,
        seconds: float,
        waited: float,
    ) -> _Held | None:
        # A version commits only after its parent has; otherwise both are dropped.
        parent_committed, nonce = self._process_group.broadcast_object((self._writer.settle(), new_nonce()))
        if not parent_committed:
            self._forget()
            return None
        draft = checkpoint_metadata(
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
            data_seconds=waited,
            workers=self._process_group.all_gather_object(self._process_group.info),
            needs={name: given.record for name, given in self._needs.items() if metrics},
        )
        spare, held.snapshot = held.snapshot, None  # its upload has ended
        self._held = _Held(draft, draft.number)
        snapshot = trainer.snapshot(spare)
        if self._process_group.is_main:
            self._held.snapshot = snapshot if self._process_group.world_size == 1 else None
            self._writer.submit(draft, snapshot, metrics, job.start)
        if (
            self._process_group.world_size > 1
            and len(set(self._process_group.all_gather_object(trainer.fingerprint()))) > 1
        ):
            self._trainer = None
            text = (
                f"{self._name}: its workers' weights differ at step {draft.step:,}, so all go on from the first "
                "one's. GPUs of mixed types can do this (set `gpu_type`), and so can a faulty one."
            )
            self._emit(Notice(text=text, warning=True))
        if trainer.listeners("after_publish") and (version := self._writer.committed()):
            self._after_publish(trainer, version)
        return self._held

    def _after_publish(self, trainer: Trainer, version: Version) -> None:
        try:
            trainer.published(version)
        except Exception as error:
            text = f"{self._name}: `after_publish` failed, and training goes on: {describe_failure(error).message}"
            self._emit(Notice(text=text, warning=True))

    def _take_up(self, job: TrainJob, loader: Loader) -> tuple[Trainer, _Held]:
        """A trainer at the stage's latest state, which is read from the store only if it is not at hand."""
        at_hand = self._process_group.broadcast_object(self._process_group.is_main and self._holds_latest())
        if at_hand and self._held:
            if self._parked:
                self._parked.refill()
                self._parked = None
            elif self._trainer is None and self._held.snapshot:
                self._trainer = self._trainer_from(job, self._held.version, self._held.snapshot)
            if self._trainer:
                return self._trainer, self._held

        self._forget()
        self._collect()
        held, snapshot = self._read_latest(job) if self._process_group.is_main else (_Held(None, 0), {})
        held, stage = self._process_group.broadcast_object(held), job.start.config.stage(self._name)
        most = None if stage.micro_batch_size == "auto" else stage.micro_batch_size
        position = held.version or Position()
        loader.expect(lambda ahead: passes_of(stage, self._process_group, position, ahead, loader.examples, most))
        self._trainer = self._trainer_from(job, held.version, _hand_around(self._process_group, snapshot))
        self._held = held
        self._emit(Resumed(stage=self._name, step=self._trainer.position.step))
        return self._trainer, held

    def _read_latest(self, job: TrainJob) -> tuple[_Held, Snapshot]:
        head, loaded = self._store.load(lambda version: read_snapshot(self._store, version, version.files))
        rival = head.version if head.version and head.version.number > job.resumed_version else None
        if rival and (objection := conflict_with(rival, job.start)):
            raise RunError(objection)
        return _Held(loaded.version if loaded else None, head.number), loaded.value if loaded else {}

    def _holds_latest(self) -> bool:
        held = self._held if self._held and (self._trainer or self._held.snapshot) else None
        if held and self._writer.in_flight:
            return True
        return self._writer.settle() and held is not None and self._store.head().number == held.highest

    def _trainer_from(self, job: TrainJob, version: Version | None, snapshot: Snapshot) -> Trainer:
        if version is None:
            weights = initial_weights(self._run, job.start, self._name)
            return Trainer(
                job.start, self._name, self._process_group, (Position(), {"weights": weights}) if weights else None
            )
        try:
            return Trainer(job.start, self._name, self._process_group, (version, snapshot))
        except WeightsDoNotFit as error:
            raise UsageError(f"{error} Put the model back as it was, or train anew under another name.") from None

    def _give_needs(self, job: TrainJob, trainer: Trainer, round_: int) -> None:
        for name, at_most in job.needs.items():
            # After damage, the stage may be in an earlier round than the driver knew.
            step = min(job.start.needed_step(self._name, round_, name), at_most)
            if name not in self._needs or self._needs[name].asked != step:
                self._needs.pop(name, None)
                read = (
                    read_needed(self._run, job.start, self._name, name, step)
                    if self._process_group.is_main
                    else (None, None)
                )
                record = self._process_group.broadcast_object(read[0])
                assert record is not None
                weights = _hand_around(self._process_group, {"weights": read[1]} if read[1] else {}).get("weights")
                stage = frozen(job.start, name, weights, record.step, self._process_group.device)
                self._needs[name] = _Given(step, record, stage)
        trainer.give({name: given.stage for name, given in self._needs.items()})

    def _fit_micro_batch(self, trainer: Trainer, loader: Loader, batch: int, version: Version | None) -> None:
        if self._fitted_micro_batch is None:
            recorded = version.micro_batch_size if version else None
            # A worker's whole share says nothing of the memory that a larger one would find.
            was_split = version and recorded and recorded < version.largest_share(batch)
            fitted = trainer.fit_micro_batch(loader, at_most=recorded if was_split else None)
            self._fitted_micro_batch = min(self._process_group.all_gather_object(fitted))
            if self._fitted_micro_batch != recorded:
                self._emit(Notice(text=f"{self._name}: micro_batch_size is {self._fitted_micro_batch}, which fits."))
        trainer.micro_batch_size = self._fitted_micro_batch


def _hand_around(process_group: ProcessGroup, snapshot: Snapshot) -> Snapshot:
    """The leader's snapshot on every worker, which spares the store one download for each."""
    if process_group.world_size == 1:
        return snapshot
    outlines = process_group.broadcast_object(
        {blob: replace(tensors, tensors={}) for blob, tensors in snapshot.items()}
    )
    for blob, outline in outlines.items():
        received = process_group.send(snapshot[blob].tensors if process_group.is_main else {}, source=0)
        outline.tensors.update({name: value for name, value in received.items() if isinstance(value, Tensor)})
    return snapshot if process_group.is_main else outlines
