"""Uploads a stage's checkpoints in the background while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from schemas.errors import CascadeError, Diverged, RunError
from schemas.events import CommitLost, Committed, Event, GroupBroken, StageFailed, Uploading
from schemas.log import logger
from schemas.records.checkpoints import StepMetrics, StoredFile, Version
from schemas.records.run import Start
from workers.checkpoint.snapshot import Snapshot, blob_contents
from workers.distributed.process_group import ProcessGroup
from workers.runtime.failures import describe_failure, machine_fault
from workers.store import CommitConflict, RunStore, StageStore
from workers.store.retention import prune, still_needed

_Files = dict[str, StoredFile]


def upload_snapshot(store: StageStore, draft: Version, snapshot: Snapshot, rank: int = 0) -> _Files:
    """Uploads a rank's files, and checks meanwhile that their numbers are finite."""
    blobs = blob_contents(snapshot, rank)
    # A checksum takes one core, which a disk outruns. An object store's client uploads in parallel by itself.
    with ThreadPoolExecutor(len(blobs) if store.is_local else 1) as threads:
        uploads = {name: threads.submit(store.upload, draft.id, name, blob) for name, blob in blobs.items()}
        try:
            for blob, tensors in snapshot.items():
                if name := tensors.first_nonfinite():
                    raise Diverged(
                        f"it diverged: {name} ({blob}) was not finite at step {draft.step}, so that step was "
                        "not published. Lower `optimizer.lr`."
                    )
            return {name: upload.result() for name, upload in uploads.items()}
        finally:
            threads.shutdown(cancel_futures=True)


class AsyncCheckpointWriter:
    """Uploads and commits one checkpoint at a time on a thread, and then deletes old ones.

    If the model is `sharded`, every rank submits its own snapshot, and rank 0 commits once all have been uploaded.
    """

    def __init__(
        self, run: RunStore, stage: str, group: ProcessGroup, emit: Callable[[Event], None], *, sharded: bool
    ) -> None:
        self._run = run
        self._store = run.stage(stage)
        self._rank = group.rank
        self._all_gather: Callable[[_Files | CascadeError], list[_Files | CascadeError]] | None = None
        if sharded:
            self._all_gather = group.for_another_thread()
        self._emit = emit
        self._thread = ThreadPoolExecutor(1)
        self._upload: Future[Version | None] | None = None

    @property
    def in_flight(self) -> bool:
        return self._upload is not None and not self._upload.done()

    @property
    def failed(self) -> bool:
        """Whether the last upload has failed, so that the steps trained since then cannot be committed either."""
        return self._upload is not None and self._upload.done() and not self._upload.result()

    def committed(self) -> Version | None:
        """Waits for the last upload. On rank 0, it returns the checkpoint if that was committed."""
        return self._upload.result() if self._upload and self._rank == 0 else None

    def wait(self) -> bool:
        """Waits for the last upload and forgets it. Returns False if it failed."""
        upload, self._upload = self._upload, None
        return upload is None or upload.result() is not None

    def submit(self, draft: Version, snapshot: Snapshot, metrics: list[StepMetrics], start: Start) -> None:
        self._emit(Uploading(stage=draft.stage, step=draft.step, draft=draft))
        self._upload = self._thread.submit(self._publish, draft, snapshot, metrics, start)

    def _publish(self, draft: Version, snapshot: Snapshot, metrics: list[StepMetrics], start: Start) -> Version | None:
        store = self._run.stage(draft.stage, start.writer)
        try:
            if self._rank:
                self._upload_from_all(store, draft, snapshot)
                return draft
            with store.discarding_on_error(draft.id):
                files = self._upload_from_all(store, draft, snapshot)
            version = store.commit(draft, files, metrics)
        except CommitConflict as conflict:
            self._emit(CommitLost(stage=draft.stage, winner=conflict.winner))
            return None
        except Exception as error:
            if cause := machine_fault(error):
                self._emit(GroupBroken(cause=cause))
            else:
                self._emit(StageFailed(stage=draft.stage, failure=describe_failure(error)))
            return None
        self._emit(Committed(version=version))
        try:
            keep = start.config.stage(draft.stage).keep
            needed = still_needed(self._run, start, draft.stage)
            prune(self._store, version, keep, needed, start.pinned.get(draft.stage, 0))
        except Exception as error:  # the checkpoint is safe, and the next commit prunes again
            logger.warning(f"Could not delete old checkpoints of '{draft.stage}': {error}")
        return version

    def _upload_from_all(self, store: StageStore, draft: Version, snapshot: Snapshot) -> _Files:
        """Returns the files of all ranks, or raises the first one's error. Either way, all have stopped writing."""
        if self._all_gather is None:
            return upload_snapshot(store, draft, snapshot)
        own: _Files | CascadeError
        try:
            own = upload_snapshot(store, draft, snapshot, self._rank)
        except Exception as error:  # only our own errors are sure to survive pickling
            own = error if isinstance(error, CascadeError) else RunError(describe_failure(error).message)
        files: _Files = {}
        for outcome in self._all_gather(own):
            if isinstance(outcome, CascadeError):
                raise outcome
            files |= outcome
        return files

    def close(self) -> None:
        self._thread.shutdown()
