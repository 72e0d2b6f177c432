"""Uploads a stage's versions in the background, one at a time, while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from schemas.errors import RunError
from schemas.events import Committed, Event, Notice, Outrun, StageFailed, Uploading
from schemas.records import StepMetrics, Version
from schemas.stage import KeepConfig
from workers.failures import describe_failure
from workers.store import LostRace, StageStore
from workers.store.retention import prune
from workers.training.snapshot import Snapshot, writers


class Publisher:
    def __init__(self, store: StageStore, emit: Callable[[Event], None]) -> None:
        self._store = store
        self._emit = emit
        self._thread = ThreadPoolExecutor(1)
        self._upload: Future[bool] | None = None

    @property
    def in_flight(self) -> bool:
        return self._upload is not None and not self._upload.done()

    @property
    def dropped(self) -> bool:
        """Whether the last upload has failed, which makes worthless all that was trained on top of it."""
        return self._upload is not None and self._upload.done() and not self._upload.result()

    def settle(self) -> bool:
        """Waits for the last upload, and forgets it. False if it was dropped."""
        upload, self._upload = self._upload, None
        return upload is None or upload.result()

    def submit(self, draft: Version, snapshot: Snapshot, metrics: list[StepMetrics], keep: KeepConfig) -> None:
        self._emit(Uploading(stage=draft.stage, step=draft.step))
        self._upload = self._thread.submit(self._publish, draft, snapshot, metrics, keep)

    def _publish(self, draft: Version, snapshot: Snapshot, metrics: list[StepMetrics], keep: KeepConfig) -> bool:
        try:
            for blob, tensors in snapshot.items():
                if name := tensors.first_nonfinite():
                    raise RunError(
                        f"it diverged: {name} ({blob}) was not finite at step {draft.step}, so that step was "
                        "not published. Lower `optimizer.lr`."
                    )
            version = self._store.publish(draft, writers(snapshot), metrics)
        except LostRace as race:
            self._emit(Outrun(stage=draft.stage, winner=race.winner))
            return False
        except Exception as error:
            self._emit(StageFailed(stage=draft.stage, failure=describe_failure(error)))
            return False
        self._emit(Committed(version=version))
        try:
            prune(self._store, version, keep)
        except Exception as error:  # the version is safe, and the next commit prunes again
            self._emit(Notice(text=f"Could not delete old versions of '{draft.stage}': {error}", warning=True))
        return True

    def close(self) -> None:
        self._thread.shutdown()
