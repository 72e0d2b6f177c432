"""Has the data prepared by a group of workers, and tells what became of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.display import Display
from orchestrator.groups import Groups
from orchestrator.scheduler import Room, Shape, Stage, State
from orchestrator.shortages import Shortages
from orchestrator.signals import STOPPED_EARLY, StopRequest
from orchestrator.terminal import counted
from schemas.config import Cascade
from schemas.errors import RunError, Stopped, UsageError
from schemas.events import GroupEnded, JobEnded, Notice, Preparing
from schemas.jobs import PrepareJob
from schemas.records import Dataset
from workers.data.scan import describe_skipped
from workers.store import RunStore


def run_preparation(
    job: PrepareJob,
    store: RunStore,
    groups: Groups,
    stages: Sequence[Stage],
    shortages: Shortages,
    display: Display,
    stop_requested: StopRequest,
) -> Dataset:
    encoder = job.encoder and job.encoder.source
    fetched = ", which is downloaded on first use" if encoder and not Path(encoder).is_absolute() else ""
    display.say(f"Preparing the data in {job.config.data.path}" + (f", with {encoder}{fetched}" if encoder else ""))
    shapes = {stage.name: stage.shape for stage in State([], stages).active() or stages[:1]}
    retries, done = max(stage.retries for stage in job.config.stages), False

    while groups.busy or not (done or groups.stopping):
        if (reason := stop_requested()) and not groups.stopping:
            display.say(f"Stopping for {reason}.")
            groups.request_stop()
        if not groups.busy and not groups.stopping and not _hand_out(job, groups, shapes):
            for name, message in shortages.review(shapes, [], groups.now()).items():
                raise RunError(f"Stage '{name}' could not begin: {message}")
        for _, event, ended_job in groups.poll():
            if isinstance(event, Preparing):
                display.preparing(event)
            elif isinstance(event, Notice):
                display.notice(event)
            elif isinstance(event, JobEnded) and event.failure:
                if event.failure.kind == "input":
                    raise UsageError(event.failure.message)
                raise RunError(f"Preparing the data failed: {event.failure.message}")
            elif isinstance(event, JobEnded):
                done = store.prepared.dataset(job.dataset) is not None  # or else its node was drained
            elif isinstance(event, GroupEnded) and ended_job and event.error:
                if (retries := retries - (not event.unplaced)) < 0:
                    raise RunError(f"Preparing the data failed: {event.error}")
                display.warn(f"Preparing the data begins again: {event.error}.")

    dataset = store.prepared.dataset(job.dataset)
    if dataset is None or groups.stopping:
        raise Stopped(STOPPED_EARLY)
    return dataset


def _hand_out(job: PrepareJob, groups: Groups, shapes: Mapping[str, Shape]) -> bool:
    """Starts the stages' groups, if there are none. One of them prepares, while the others start up."""
    if not groups.all():
        room = Room(groups.backend.pools(), shapes.values())
        for new in filter(None, map(room.seat, shapes.values())):
            groups.start(new)
    group = next((group for group in groups.all() if not group.closing), None)
    if group:
        groups.assign(group.id, job)
    return group is not None


def describe_dataset(dataset: Dataset, config: Cascade, display: Display) -> None:
    captions = f", {counted(dataset.captions, 'distinct caption')} ({dataset.layout})" if config.text else ""
    display.say(f"Data: {counted(dataset.train, 'training image')}, {dataset.validation:,} held out{captions}")
    if dataset.skipped:
        display.warn(f"Skipped {counted(len(dataset.skipped), 'image')}: {describe_skipped(dataset.skipped)}.")
    if dataset.truncated_captions and config.text:
        display.warn(
            f"Cut {counted(dataset.truncated_captions, 'caption')} to {config.text.max_tokens} tokens. "
            "Raise `text.max_tokens` to keep them whole."
        )
    for stage in config.stages:
        if enlarged := dataset.enlarged[stage.image_size]:
            display.warn(
                f"Enlarged {counted(enlarged, 'image')} to the {stage.image_size} px of '{stage.name}', "
                "which cannot learn fine detail from them."
            )
