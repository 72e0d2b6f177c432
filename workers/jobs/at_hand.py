"""Lets previews and evaluations use a checkpoint from memory, and stores their results only once it is committed."""

import threading
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from schemas.events import CommitLost, Committed, Event, StageFailed, Uploading
from schemas.log import logger
from schemas.records.checkpoints import Version, VersionId
from workers.distributed.process_group import ProcessGroup
from workers.jobs.train import TrainJobRunner
from workers.runtime.failures import CollectiveError
from workers.sampling.sample import LoadedWeights


def weights_at_hand(
    runners: Mapping[str, TrainJobRunner], wanted: Mapping[str, VersionId], group: ProcessGroup, *, everywhere: bool
) -> dict[str, LoadedWeights]:
    """Returns the wanted checkpoints that the group has in memory, on rank 0 or all ranks. Every rank must call it."""
    held = [runner.version_at_hand for runner in runners.values() if group.is_main]
    versions = group.broadcast_object([v for v in held if v and v.id == wanted.get(v.stage)])
    found = {}
    for version in versions:
        try:
            weights = runners[version.stage].weights_at_hand(everywhere=everywhere)
        except (RuntimeError, MemoryError) as error:  # the other ranks are left in a collective, so the group must end
            raise CollectiveError(f"sharing the weights failed: {error}") from error
        if weights:
            found[version.stage] = LoadedWeights(version, weights)
    return found


class _Write(NamedTuple):
    awaited: set[VersionId]
    run: Callable[[], object]


class CommitWatcher:
    """Follows a worker's uploads, and holds back what must not be stored before they are committed.

    A score or preview of a checkpoint that is never committed thus leaves nothing in the store.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._uploading: dict[str, VersionId] = {}
        self._lost: set[VersionId] = set()
        self._writes: list[_Write] = []

    def after_commit(self, versions: Collection[Version], write: Callable[[], object]) -> None:
        """Calls `write` once all of these are committed: now, or later on an upload's thread, or never."""
        ids = {version.id for version in versions}
        with self._lock:
            if ids & self._lost:
                return
            if awaited := ids.intersection(self._uploading.values()):
                self._writes.append(_Write(awaited, write))
                return
        write()

    def observe(self, event: Event) -> None:
        """Takes each event before it is sent, so a checkpoint's results are stored when the driver hears of it."""
        due = []
        with self._lock:
            if isinstance(event, Uploading):
                self._uploading[event.stage] = event.draft.id
            elif isinstance(event, Committed):
                self._uploading.pop(event.version.stage, None)
                for write in self._writes:
                    write.awaited.discard(event.version.id)
                due = [write for write in self._writes if not write.awaited]
                self._writes = [write for write in self._writes if write.awaited]
            elif isinstance(event, CommitLost | StageFailed) and (lost := self._uploading.pop(event.stage, None)):
                self._lost.add(lost)
                self._writes = [write for write in self._writes if lost not in write.awaited]
        for write in due:
            try:
                write.run()
            except Exception as error:  # the checkpoint itself is safe
                logger.warning(f"Could not store a preview or scores, and training goes on: {error}")
