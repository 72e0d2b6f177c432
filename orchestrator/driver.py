"""The driver's loop: asks the scheduler, sends jobs, and follows what comes back."""

from orchestrator import scheduler
from orchestrator.display import Display, StageRow
from orchestrator.groups import Groups
from orchestrator.heartbeat import Heartbeats
from orchestrator.scheduler import MakePreview, StopGroup, Train
from orchestrator.signals import StopRequest
from orchestrator.stage_books import StageBook, StageBooks
from schemas import events
from schemas.events import Event, Failure
from schemas.jobs import Job, PreviewJob, TrainJob
from schemas.records import StageState, Start
from workers.store import RunStore


def previewed_round(store: RunStore, stages: list[scheduler.Stage]) -> int:
    """Counts the current round as previewed only if the last preview shows all of it."""
    round_, preview = scheduler.current_round(stages), store.latest_preview()
    shown = preview.steps if preview else {}
    complete = all(shown.get(stage.name, 0) >= stage.plan.end_of_round(round_) for stage in stages)
    return round_ if complete else round_ - 1


class Driver:
    def __init__(
        self, store: RunStore, start: Start, books: StageBooks, capacity: int, groups: Groups, display: Display
    ) -> None:
        self._store = store
        self._start = start
        self._books = books
        self._stages = books.all
        self._groups = groups
        self._display = display
        self._state = scheduler.State(
            capacity,
            books.in_training(),
            preview_every=start.config.preview.every if start.config.preview else None,
            previewed_round=previewed_round(store, books.in_training()),
        )

    def run(self, stop_request: StopRequest) -> None:
        with Heartbeats(self._store) as heartbeats:
            while True:
                self._state.stages = self._books.in_training()
                if not self._groups.stopping and (reason := stop_request() or self._store_failure()):
                    again = " Ctrl-C again quits at once." * (reason == "SIGINT")
                    self._display.say(f"Stopping for {reason}: each job saves the step it has reached.{again}")
                    self._groups.request_stop()
                if not self._groups.stopping:
                    self._dispatch()
                stages = self._stages.values()
                heartbeats.update(
                    {s.name: (self._state_of(s), s.failure.message if s.failure else None) for s in stages}
                )
                self._display.show([self._row(stage) for stage in stages], self._state.capacity)
                if self._at_rest():
                    return
                for event, ended_job in self._groups.poll():
                    self._handle(event, ended_job)

    def _store_failure(self) -> str | None:
        """What keeps one stage from saving will do the same to the others."""
        failures = (stage.failure for stage in self._stages.values())
        return "the store's failure" if any(failure and failure.kind == "store" for failure in failures) else None

    def _at_rest(self) -> bool:
        if self._groups.busy or any(stage.uploading is not None for stage in self._stages.values()):
            return False
        finished = all(stage.finished for stage in self._state.stages)
        return self._groups.stopping or (finished and scheduler.due_preview(self._state) is None)

    def _dispatch(self) -> None:
        # A preview that has begun releases the stages that waited for it, hence the repetition.
        while True:
            self._state.groups = self._groups.all()
            for action in scheduler.schedule(self._state):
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
                group = self._groups.assign(place, PreviewJob(start=self._start, round=round_, threads=threads))
                self._state.previewed_round, self._state.previewing = round_, group
            case StopGroup(group):
                self._groups.dismiss(group)

    def _handle(self, event: Event, ended_job: Job | None) -> None:
        match event:
            case events.Progress():
                self._stages[event.stage].progress = event
            case events.Resumed():
                self._stages[event.stage].committed, self._stages[event.stage].progress = event.step, None
            case events.Uploading():
                self._stages[event.stage].uploading = event.step
            case events.Committed():
                self._books.committed(event.version)
                self._display.published(event.version, self._row(self._stages[event.version.stage]))
            case events.Outrun():
                self._books.outrun(event.stage, event.winner)
            case events.StageFailed():
                self._stages[event.stage].uploading = None
                self._books.fail(event.stage, event.failure)
            case events.JobEnded():
                self._job_ended(ended_job, event.failure)
            case events.GroupEnded():
                self._group_ended(event, ended_job)
            case events.PreviewSaved():
                self._display.say(f"Preview of round {event.preview.round}: {event.location}")
            case events.Notice():
                self._display.notice(event)

    def _job_ended(self, job: Job | None, failure: Failure | None) -> None:
        if isinstance(job, TrainJob):
            self._stages[job.stage].busy = False
            if failure:
                self._books.fail(job.stage, failure)
        elif isinstance(job, PreviewJob):
            self._state.previewing = None
            if failure:
                self._display.warn(f"The preview of round {job.round} failed, and training goes on: {failure.message}")

    def _group_ended(self, event: events.GroupEnded, job: Job | None) -> None:
        cause = event.error or "its workers ended"
        if isinstance(job, PreviewJob):
            self._job_ended(job, Failure(message=cause))
        for stage in self._stages.values():
            if stage.group == event.group and (stage.busy or stage.uploading is not None):
                stage.busy, stage.uploading, stage.progress = False, None, None
                self._books.note(self._store.stage(stage.name).latest())
                self._books.setback(stage.name, cause, remedy="If memory ran out, lower `micro_batch_size`.")

    def _state_of(self, stage: StageBook) -> StageState:
        if stage.failure:
            return "failed"
        if stage.committed >= stage.plan.steps:
            return "done"
        active = (stage.busy and self._groups.is_ready(stage.group)) or stage.uploading is not None
        return "running" if active else "waiting"

    def _row(self, stage: StageBook) -> StageRow:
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
