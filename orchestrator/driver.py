"""The driver's loop: asks the scheduler, sends jobs, and keeps account of what comes back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from orchestrator import scheduler
from orchestrator.display import Display, StageRow
from orchestrator.groups import Groups
from orchestrator.heartbeat import Heartbeats
from orchestrator.scheduler import MakePreview, Shape, StopGroup, Train
from schemas import events
from schemas.events import Event
from schemas.jobs import Job, PreviewJob, TrainJob
from schemas.records import StageState, Start, Version
from workers.store import RunStore

# Setbacks in a row, without a version of its own in between, after which a stage is given up.
_MOST_SETBACKS = 3


@dataclass
class _Stage(scheduler.Stage):
    version: int = 0
    resumed_version: int = 0
    progress: events.Progress | None = None
    setbacks: int = 0
    error: str | None = None


def previewed_round(store: RunStore, stages: list[scheduler.Stage]) -> int:
    """Counts the current round as previewed only if the last preview shows all of it."""
    round_, preview = scheduler.current_round(stages), store.latest_preview()
    shown = preview.steps if preview else {}
    complete = all(shown.get(stage.name, 0) >= stage.plan.end_of_round(round_) for stage in stages)
    return round_ if complete else round_ - 1


class Driver:
    def __init__(
        self,
        store: RunStore,
        start: Start,
        shapes: Mapping[str, Shape],
        capacity: int,
        groups: Groups,
        display: Display,
    ) -> None:
        """`shapes` names the stages to train."""
        self._store = store
        self._start = start
        self._groups = groups
        self._display = display
        self._stages = {name: _Stage(name, start.plans[name], shape) for name, shape in shapes.items()}
        for stage in self._stages.values():
            self._note(store.stage(stage.name).latest())
            stage.resumed_version = stage.version
        preview = start.config.preview
        self._state = scheduler.State(
            capacity, list(self._stages.values()), preview_every=preview.every if preview else None
        )
        self._state.previewed_round = previewed_round(store, self._state.stages)

    @property
    def failures(self) -> dict[str, str]:
        return {name: stage.error for name, stage in self._stages.items() if stage.error}

    @property
    def steps(self) -> dict[str, int]:
        return {name: stage.committed for name, stage in self._stages.items()}

    def run(self, stop_requested: Callable[[], bool]) -> None:
        with Heartbeats(self._store) as heartbeats:
            while True:
                if stop_requested() and not self._groups.stopping:
                    self._display.say("Stopping: each job saves the step it has reached. Ctrl-C again quits at once.")
                    self._groups.request_stop()
                if not self._groups.stopping:
                    self._dispatch()
                heartbeats.update({name: (self._state_of(s), s.error) for name, s in self._stages.items()})
                self._display.show([self._row(stage) for stage in self._stages.values()], self._state.capacity)
                if self._at_rest():
                    return
                for event, ended_job in self._groups.poll():
                    self._handle(event, ended_job)

    def _at_rest(self) -> bool:
        if self._groups.busy or any(stage.uploading is not None for stage in self._stages.values()):
            return False
        finished = all(stage.finished for stage in self._state.stages)
        return self._groups.stopping or (finished and scheduler.due_preview(self._state) is None)

    def _dispatch(self) -> None:
        # A preview that has begun releases the stages that waited for it, hence the repetition.
        while True:
            self._state.groups = self._groups.all()
            actions = scheduler.schedule(self._state)
            for action in actions:
                self._apply(action)
                if isinstance(action, MakePreview):
                    break
            else:
                return

    def _apply(self, action: scheduler.Action) -> None:
        match action:
            case Train(place, name, to_step):
                stage = self._stages[name]
                job = TrainJob(start=self._start, stage=name, to_step=to_step, resumed_version=stage.resumed_version)
                stage.group, stage.busy = self._groups.assign(place, job), True
            case MakePreview(place, round_):
                threads = min(stage.plan.threads for stage in self._stages.values())
                self._groups.assign(place, PreviewJob(start=self._start, round=round_, threads=threads))
                self._state.previewed_round, self._state.previewing = round_, True
            case StopGroup(group):
                self._groups.dismiss(group)

    def _handle(self, event: Event, ended_job: Job | None) -> None:
        match event:
            case events.Progress():
                self._stages[event.stage].progress = event
            case events.Uploading():
                self._stages[event.stage].uploading = event.step
            case events.Committed():
                self._committed(event)
            case events.Outrun():
                self._outrun(event.winner)
            case events.StageFailed():
                self._stages[event.stage].uploading = None
                self._fail(self._stages[event.stage], event.message)
            case events.JobEnded():
                self._job_ended(ended_job, event.error)
            case events.GroupEnded():
                self._group_ended(event, ended_job)
            case events.PreviewSaved():
                self._display.say(f"Preview of round {event.preview.round}: {event.location}")
            case events.Notice():
                self._display.notice(event)

    def _note(self, version: Version | None) -> None:
        if version and version.number > (stage := self._stages[version.stage]).version:
            stage.version, stage.committed = version.number, version.step

    def _committed(self, event: events.Committed) -> None:
        self._note(event.version)
        if event.own:
            stage = self._stages[event.version.stage]
            stage.uploading, stage.setbacks = None, 0
            self._display.published(event.version, self._row(stage))

    def _outrun(self, winner: Version) -> None:
        self._note(winner)
        stage, writer = self._stages[winner.stage], winner.workers[0]
        stage.uploading = None
        cause = f"another writer (process {writer.pid} on {writer.host}) published version {winner.number} first"
        self._setback(stage, cause, remedy="Stop one of the two commands, or give each its own --stage.")

    def _job_ended(self, job: Job | None, error: str | None) -> None:
        if isinstance(job, TrainJob):
            self._stages[job.stage].busy = False
            if error:
                self._fail(self._stages[job.stage], error)
        elif isinstance(job, PreviewJob):
            self._state.previewing = False
            if error:
                self._display.warn(f"The preview of round {job.round} failed, and training goes on: {error}")

    def _group_ended(self, event: events.GroupEnded, job: Job | None) -> None:
        if isinstance(job, PreviewJob):
            self._job_ended(job, event.error)
        for stage in self._stages.values():
            if stage.group == event.group and (stage.busy or stage.uploading is not None):
                stage.busy, stage.uploading, stage.progress = False, None, None
                self._note(self._store.stage(stage.name).latest())
                remedy = "If memory ran out, lower `micro_batch_size`."
                self._setback(stage, event.error or "its workers ended", remedy)

    def _setback(self, stage: _Stage, cause: str, remedy: str) -> None:
        stage.setbacks += 1
        if stage.finished or stage.error:
            return
        if stage.setbacks >= _MOST_SETBACKS:
            self._fail(stage, f"{cause}, {stage.setbacks} times in a row. {remedy}")
        else:
            self._display.warn(f"{stage.name}: {cause}. Continuing from step {stage.committed:,}.")

    def _fail(self, stage: _Stage, error: str) -> None:
        if stage.error:
            return
        stage.error = error
        self._state.stages.remove(stage)
        if any(not other.finished for other in self._state.stages):
            self._display.warn(f"Stage '{stage.name}' failed, and the others go on: {error.splitlines()[-1]}")

    def _state_of(self, stage: _Stage) -> StageState:
        if stage.error:
            return "failed"
        if stage.committed >= stage.plan.steps:
            return "done"
        active = (stage.busy and self._groups.is_ready(stage.group)) or stage.uploading is not None
        return "running" if active else "waiting"

    def _row(self, stage: _Stage) -> StageRow:
        progress = stage.progress
        return StageRow(
            name=stage.name,
            state=self._state_of(stage),
            step=max(progress.step if progress and stage.busy else 0, stage.reached),
            plan=stage.plan,
            batch_size=self._start.config.stage(stage.name).batch_size,
            slots=stage.shape.slots,
            loss=progress.loss if progress else None,
            seconds_per_step=progress.seconds_per_step if progress else None,
        )
