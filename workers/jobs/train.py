"""The training job: load the stage's latest checkpoint, train up to a step, and publish a new checkpoint."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from schemas.errors import RunError, UsageError
from schemas.events import Event, Resumed
from schemas.jobs import StageSpec, TrainJob
from schemas.log import logger
from schemas.records.checkpoints import NeededWeights, Position, StepMetrics, Version, VersionId
from workers.checkpoint.async_writer import AsyncCheckpointWriter
from workers.checkpoint.metadata import checkpoint_metadata, conflict_with
from workers.checkpoint.restore import SavedState, broadcast_tensors, join_shards, load_latest
from workers.checkpoint.snapshot import Snapshot, Tensors
from workers.data.loader import Loader
from workers.distributed.process_group import ProcessGroup
from workers.runtime.failures import describe_failure
from workers.runtime.process import return_freed_memory
from workers.stages.base import FrozenStage
from workers.stages.build import WeightsDoNotFit, make_stage
from workers.store import RunStore
from workers.store.checkpoints import new_nonce
from workers.training.loop import train_up_to
from workers.training.micro_batch import fit_micro_batch, fits_automatically
from workers.training.state import shards_model
from workers.training.trainer import Trainer, micro_batches_at
from workers.weights.load import frozen_stage, initial_weights, read_needed


@dataclass
class _LastCheckpoint:
    """The checkpoint that this worker last loaded or published. Its upload may still be in flight."""

    version: Version | None
    highest: int
    """The highest checkpoint number in the store. It is above the version's own if later ones are damaged."""
    snapshot: Snapshot | None = None
    """What this rank saved of it, in host memory. That spares the read when the stage's turn comes again."""


class _Dependency(NamedTuple):
    requested_step: int
    record: NeededWeights
    stage: FrozenStage


class TrainJobRunner:
    """Runs one stage's training jobs on one worker. It keeps the trainer between jobs, which saves a reload."""

    def __init__(self, store: RunStore, spec: StageSpec, group: ProcessGroup, emit: Callable[[Event], None]) -> None:
        self._run = store
        self._store = store.stage(spec.name)
        self._spec = spec
        self._group = group
        self._emit = emit
        self._sharded = shards_model(spec.config, group)
        if self._sharded:
            _check_all_see_the_store(store, group)
        if self._sharded and group.device.type == "cpu":
            return_freed_memory()
        self._writer = AsyncCheckpointWriter(store, spec.name, group, emit, sharded=self._sharded)
        self._last: _LastCheckpoint | None = None
        self._trainer: Trainer | None = None
        self._dependencies: dict[str, _Dependency] = {}
        self._fitted_micro_batch: int | None = None

    def run(self, job: TrainJob, loader: Loader, wants_stop: Callable[[], bool]) -> None:
        try:
            self._run_job(job, loader, wants_stop)
        except BaseException:
            self._forget()
            raise

    def _run_job(self, job: TrainJob, loader: Loader, wants_stop: Callable[[], bool]) -> None:
        started = time.time()
        config, plan = self._spec.config, self._spec.plan
        trainer, last = self._resume(job, loader)
        to_step = job.to_step
        if job.needs:  # the weights of other stages hold for one round
            round_ = plan.rounds_done(trainer.state.position.step) + 1
            to_step = min(to_step, plan.end_of_round(round_))
            self._load_dependencies(job, trainer, round_)
        if fits_automatically(config, self._group.device):
            self._fit_micro_batch(trainer, loader, last.version)
        has_start = config.init_from or config.model.pretrained_model or trainer.state.frozen.in_a_checkpoint
        if last.version is None and has_start:
            # Step 0 is published first. It is what training must beat, and it holds the frozen parameters for all.
            last = self._publish(trainer, last, [], started, 0, 0) or last

        began, waited = time.monotonic(), loader.waited

        def should_end() -> bool:
            save_is_due = config.save_every is not None and time.monotonic() - began >= config.save_every
            return save_is_due or wants_stop() or self._writer.failed

        metrics = train_up_to(to_step, trainer, last.version, loader, should_end, self._emit)
        if metrics:  # another writer may have reached the step already
            self._publish(trainer, last, metrics, started, time.monotonic() - began, loader.waited - waited)

    def _resume(self, job: TrainJob, loader: Loader) -> tuple[Trainer, _LastCheckpoint]:
        """Returns a trainer at the latest checkpoint, which is read from the store only if it is not in memory."""
        group, last = self._group, self._last
        if group.broadcast_object(group.is_main and self._has_latest_checkpoint()):
            assert last is not None
            if self._trainer is None:
                assert last.version and last.snapshot is not None
                saved = SavedState.in_memory(last.version, last.snapshot, group, sharded=self._sharded)
                saved = saved.with_frozen(self._store, last.version, sharded=self._sharded)
                self._trainer = self._resumed_trainer(saved, loader)
            self._trainer.state.reload()
            return self._trainer, last

        def load(version: Version) -> Trainer:
            self._collect_garbage()
            self._check_for_conflict(job, version)
            return self._resumed_trainer(
                SavedState.in_store(self._store, version, group, sharded=self._sharded), loader
            )

        self._forget()
        self._writer.wait()
        head, loaded = load_latest(self._store, group, load)
        self._check_for_conflict(job, head.version)
        self._trainer = loaded.value if loaded else self._first_trainer(loader)
        self._last = _LastCheckpoint(loaded.version if loaded else None, head.number)
        self._emit(Resumed(stage=self._spec.name, step=self._trainer.state.position.step))
        return self._trainer, self._last

    def _has_latest_checkpoint(self) -> bool:
        last = self._last if self._last and (self._trainer or self._last.snapshot) else None
        if last and self._writer.in_flight:
            return True
        return self._writer.wait() and last is not None and self._store.head().number == last.highest

    @staticmethod
    def _check_for_conflict(job: TrainJob, version: Version | None) -> None:
        if version and version.number > job.resumed_version and (conflict := conflict_with(version, job.start)):
            raise RunError(conflict)

    def _first_trainer(self, loader: Loader) -> Trainer:
        self._collect_garbage()
        self._prefetch(Position(), loader)
        if self._spec.config.init_from is None:
            return Trainer(self._spec, self._group, None)
        weights = initial_weights(self._run, self._spec) if self._group.is_main else None
        saved = SavedState.in_memory(Position(), {"weights": weights} if weights else {}, self._group)
        return Trainer(self._spec, self._group, saved)

    def _resumed_trainer(self, saved: SavedState, loader: Loader) -> Trainer:
        self._prefetch(saved.position, loader)
        try:
            return Trainer(self._spec, self._group, saved)
        except WeightsDoNotFit as error:
            raise UsageError(f"{error} Put the model back as it was, or train anew under another name.") from None

    def _prefetch(self, position: Position, loader: Loader) -> None:
        config = self._spec.config
        size = self._fitted_micro_batch or (None if config.micro_batch_size == "auto" else config.micro_batch_size)
        loader.prefetch(lambda ahead: micro_batches_at(config, self._group, position, ahead, loader.examples, size))

    def _load_dependencies(self, job: TrainJob, trainer: Trainer, round_: int) -> None:
        """Puts frozen copies of the stages in `needs` into the stage's context."""
        trainer.context.needs = {}  # so that the old ones leave the device first
        for name, at_most in job.needs.items():
            # After damage, the stage may be in an earlier round than the driver knew.
            step = min(job.start.needed_step(self._spec.name, round_, name), at_most)
            if name in self._dependencies and self._dependencies[name].requested_step == step:
                continue
            self._dependencies.pop(name, None)
            record, weights = read_needed(self._run, self._spec, name, step) if self._group.is_main else (None, None)
            record, has_weights = self._group.broadcast_object((record, weights is not None))
            assert record is not None
            weights = broadcast_tensors(self._group, weights) if has_weights else None
            stage = frozen_stage(self._spec.sibling(name), weights, record.step, self._group.device)
            self._dependencies[name] = _Dependency(step, record, stage)
        trainer.context.needs = {name: dependency.stage for name, dependency in self._dependencies.items()}

    def _fit_micro_batch(self, trainer: Trainer, loader: Loader, version: Version | None) -> None:
        if self._fitted_micro_batch is None:
            recorded = version.micro_batch_size if version else None
            # The recorded size is a limit only if the local batch had to be split for it.
            was_split = version and recorded and recorded < version.local_batch_size(trainer.config.batch_size)
            fitted = fit_micro_batch(trainer, loader, at_most=recorded if was_split else None)
            self._fitted_micro_batch = min(self._group.all_gather_object(fitted))
            if self._fitted_micro_batch != recorded:
                logger.info(f"{self._spec.name}: micro_batch_size is {self._fitted_micro_batch}, which fits.")
        trainer.micro_batch_size = self._fitted_micro_batch

    def _publish(
        self,
        trainer: Trainer,
        parent: _LastCheckpoint,
        metrics: list[StepMetrics],
        started: float,
        train_seconds: float,
        data_seconds: float,
    ) -> _LastCheckpoint | None:
        """Copies the state to host memory and starts its upload. Returns None if the parent failed to commit."""
        group, state, name = self._group, trainer.state, self._spec.name
        parent_committed, nonce = group.broadcast_object((self._writer.wait(), new_nonce()))
        if not parent_committed:
            self._forget()
            return None
        # The parent's upload has ended, so its memory is free.
        snapshot = state.snapshot(parent.snapshot, with_frozen=parent.version is None)
        frozen_in = None
        if parent.version and state.frozen.in_a_checkpoint:
            frozen_in = parent.version.frozen_in or parent.version.id
        version = checkpoint_metadata(
            self._spec.start,
            name,
            VersionId(number=parent.highest + 1, nonce=nonce),
            parent.version,
            state.position,
            metrics,
            precision=state.precision,
            micro_batch_size=trainer.micro_batch_size,
            started=started,
            train_seconds=train_seconds,
            data_seconds=data_seconds,
            workers=group.all_gather_object(group.info),
            needs={other: dependency.record for other, dependency in self._dependencies.items() if metrics},
            frozen_in=frozen_in,
        )
        if self._sharded:  # no rank may begin an upload that another cannot join
            group.all_gather_object(None)
        parent.snapshot = None
        self._last = _LastCheckpoint(version, version.number, snapshot)
        if state.parallel.saves_here:
            self._writer.submit(version, snapshot, metrics, self._spec.start)
        if not state.parallel.weights_agree(state.model):
            self._trainer = None
            logger.warning(
                f"{name}: its workers' weights differ at step {version.step:,}, so all continue from those of rank 0. "
                "GPUs of mixed types can do this (set `gpu_type`), and so can a faulty one."
            )
        if trainer.listeners("after_publish") and (committed := self._writer.committed()):
            try:
                trainer.after_publish(committed)
            except Exception as error:
                logger.warning(
                    f"{name}: `after_publish` failed, and training goes on: {describe_failure(error).message}"
                )
        return self._last

    @property
    def version_at_hand(self) -> Version | None:
        """The checkpoint that this group published last, if it is still in memory. It may not be committed yet."""
        return self._last.version if self._last and self._last.snapshot is not None else None

    def weights_at_hand(self, *, everywhere: bool) -> Tensors | None:
        """Returns the weights to sample `version_at_hand` with, on rank 0 or on all ranks. Every rank must call it."""
        assert self._last and self._last.version and self._last.snapshot is not None
        snapshot = self._last.snapshot
        blob = self._last.version.blob_to_sample(snapshot)
        if self._sharded:
            return join_shards(self._group, snapshot[blob], keep=everywhere or self._group.is_main)
        return broadcast_tensors(self._group, snapshot.get(blob)) if everywhere else snapshot.get(blob)

    def free_device(self) -> None:
        """Makes room for another job, by offloading the trainer's state or else by dropping the trainer."""
        if self._trainer is None or self._trainer.state.is_offloaded:
            return
        self._dependencies = {}
        self._trainer.context.needs = {}
        # Users' code may hold the tensors or share them with other stages, and may keep more on the device.
        has_user_code = self._spec.config.model.runs_user_code or self._spec.config.callbacks
        if self._last and self._last.snapshot and self._group.world_size == 1 and not has_user_code:
            self._trainer.state.offload(self._last.snapshot)
        else:
            self._trainer = None
            make_stage(self._spec)  # resets the attributes in which a stage may hold its model
            self._collect_garbage()

    def _collect_garbage(self) -> None:
        # A compiled model refers to itself, and a handled error's traceback may refer to any model.
        if self._group.device.type != "cpu":
            gc.collect()

    def _forget(self) -> None:
        self._last = self._trainer = None

    def close(self) -> None:
        self._writer.close()


def _check_all_see_the_store(store: RunStore, group: ProcessGroup) -> None:
    """Each rank of a sharded model writes its own files, which must not end up on one node's own disk."""
    seen = group.all_gather_object((store.run_id(), group.info.host))
    if host := next((host for run, host in seen if run != seen[0][0]), None):
        raise UsageError(
            f"store: a worker on {host} does not see the run at {store.location}, and with `shard_model` all workers "
            "save. Use a folder that every node mounts, or an object store."
        )
