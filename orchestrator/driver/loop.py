"""Runs the driver's loop, which asks the scheduler for actions, sends jobs, and handles the workers' events."""

import logging
from collections.abc import Callable
from dataclasses import replace

from orchestrator.console.progress import Display, StageRow
from orchestrator.console.text import counted
from orchestrator.driver.capacity import CapacityMonitor
from orchestrator.driver.stage_tracker import StageTracker, TrackedStage
from orchestrator.driver.worker_groups import Report, WorkerGroups
from orchestrator.scheduler.allocation import time_left
from orchestrator.scheduler.policy import current_round, due_preview, schedule
from orchestrator.scheduler.state import Action, Evaluate, MakePreview, Resize, State, StopGroup, Train
from orchestrator.startup.placement import last_previewed_round
from orchestrator.status.heartbeat import HeartbeatWriter, StageActivity
from schemas import events
from schemas.config.code import Code
from schemas.events import Failure
from schemas.jobs import EvaluateJob, Job, PreviewJob, TrainJob
from schemas.log import logger
from schemas.records.run import StageState, Start
from workers.store import RunStore
from workers.store.scores import PendingEvaluation


class Driver:
    """Trains the stages of one `train` command until all have finished or failed, or a stop is requested."""

    def __init__(
        self,
        store: RunStore,
        start: Start,
        code: Code,
        tracker: StageTracker,
        groups: WorkerGroups,
        capacity: CapacityMonitor,
        display: Display,
    ) -> None:
        self._store = store
        self._start = start
        self._code = code
        self._tracker = tracker
        self._stages = tracker.all
        self._groups = groups
        self._capacity = capacity
        self._display = display
        self._evicted = False
        self._workers = {name: stage.shape.workers for name, stage in tracker.all.items()}
        has_samples = len(start.without_samples) < len(start.plans)
        self._state = State(
            groups.backend.pools(),
            tracker.in_training(),
            preview_every=start.config.preview.every if start.config.preview and has_samples else None,
            last_previewed_round=last_previewed_round(store, start, tracker.in_training()),
        )
        for stage in self._state.stages:
            stage.last_job_round = current_round(self._state.stages)

    def run(self, stop_request: Callable[[], str | None], on_result: Callable[[], None] = lambda: None) -> None:
        """`stop_request` returns a reason to stop, if any. `on_result` is called for each new result in the store."""
        with HeartbeatWriter(self._store) as heartbeats:
            while True:
                self._refresh()
                if not self._groups.stopping and (reason := stop_request() or self._own_reason_to_stop()):
                    self._groups.request_stop()
                    again = " Ctrl-C again quits at once." if reason == "SIGINT" else ""
                    logger.info(f"Stopping for {reason}: each job saves the step it has reached.{again}")
                if not self._groups.stopping:
                    self._dispatch()
                stages = self._stages.values()
                heartbeats.update({stage.name: self._heartbeat_state(stage) for stage in stages})
                self._display.show([self._row(stage) for stage in stages], self._time_left)
                if self._is_done():
                    return
                for report in self._groups.poll():
                    self._handle(report)
                    if isinstance(report.event, events.Committed | events.Evaluated | events.PreviewSaved):
                        on_result()

    def _refresh(self) -> None:
        self._tracker.refresh(self._groups.now(), self._groups.start_seconds)
        self._state.stages = self._tracker.in_training()
        self._state.pools = self._groups.backend.pools()
        self._state.groups = self._groups.all()

    def _own_reason_to_stop(self) -> str | None:
        if self._evicted:
            return "the draining of the driver's node"
        # If one stage cannot write to the store, the others cannot either.
        failures = (stage.failure for stage in self._stages.values())
        return "the store's failure" if any(failure and failure.kind == "store" for failure in failures) else None

    def _is_done(self) -> bool:
        if self._groups.busy or any(stage.uploading is not None for stage in self._stages.values()):
            return False
        finished = all(stage.finished for stage in self._state.stages)
        # With no node left, the last scores wait for the next start.
        scores_follow = any(stage.has_pending_evaluation for stage in self._state.stages) and self._groups.all()
        preview_follows = due_preview(self._state) is not None and self._groups.all()
        return self._groups.stopping or (finished and not preview_follows and not scores_follow)

    def _dispatch(self) -> None:
        while actions := schedule(self._state):
            for action in actions:
                self._apply(action)
            self._state.groups = self._groups.all()
        shapes = {stage.name: stage.shape for stage in self._state.active() if not stage.busy}
        running = [stage.shape for stage in self._state.active() if stage.busy]
        for name, message in self._capacity.check(shapes, running, self._groups.now()).items():
            self._tracker.fail(name, Failure(message=message))

    def _apply(self, action: Action) -> None:
        match action:
            case Train(place, name, to_step):
                stage = self._stages[name]
                job = TrainJob(
                    start=self._start,
                    code=self._code,
                    stage=name,
                    to_step=to_step,
                    resumed_version=stage.resumed_version,
                    elastic=stage.elastic,
                    needs=self._tracker.dependencies.steps_for(stage),
                )
                stage.group = self._groups.assign(place, job, self._start.config.stage(name).watchdog)
                stage.busy = True
                stage.last_job_round = current_round(self._state.stages)
                stage.step_at_dispatch = stage.reached
                if (before := self._workers[name]) != stage.shape.workers:
                    self._workers[name] = stage.shape.workers
                    logger.info(f"'{name}' goes on with {counted(stage.shape.workers, 'GPU')} in place of {before}.")
            case Evaluate(place, name):
                stage = self._stages[name]
                evaluation = EvaluateJob(start=self._start, code=self._code, **stage.pending_evaluations[0]._asdict())
                stage.group = self._groups.assign(place, evaluation, self._start.config.stage(name).watchdog)
                stage.busy = True
            case MakePreview(place, round_):
                threads = min(stage.plan.threads for stage in self._stages.values())
                watchdog = max(filter(None, (stage.watchdog for stage in self._start.config.stages)), default=None)
                preview = PreviewJob(start=self._start, code=self._code, round=round_, threads=threads)
                self._state.previewing = self._groups.assign(place, preview, watchdog)
                self._state.last_previewed_round = round_
            case StopGroup(group):
                self._groups.stop_group(group)
            case Resize(name, workers):
                self._stages[name].shape = self._stages[name].shape.of(workers)

    def _handle(self, report: Report) -> None:
        match event := report.event:
            case events.Progress():
                self._stages[event.stage].progress = event
            case events.Resumed():
                self._stages[event.stage].committed = event.step
                self._stages[event.stage].progress = None
            case events.Uploading():
                self._stages[event.stage].uploading = event.step
                self._stages[event.stage].upload_began = self._groups.now()
            case events.Committed():
                self._tracker.committed(event.version, self._groups.now())
                self._display.published(event.version, self._row(self._stages[event.version.stage]), self._time_left)
            case events.CommitLost():
                self._tracker.commit_lost(event.stage, event.winner)
            case events.StageFailed():
                self._stages[event.stage].uploading = None
                self._tracker.fail(event.stage, event.failure)
            case events.JobEnded():
                self._job_ended(report.ended_job, event.failure or self._lack_of_progress(report))
            case events.GroupEnded():
                self._group_ended(report.group, event, report.ended_job)
            case events.Draining() if report.group is None:
                self._evicted = True
            case events.Draining():
                logger.info(f"The node {event.host} is being drained, so its workers save and move.")
            case events.PreviewSaved():
                logger.info(f"Preview of round {event.preview.round}: {event.location}")
            case events.Evaluated():
                self._tracker.evaluation_done(event.evaluation)
            case events.Notice():
                logger.log(logging.WARNING if event.warning else logging.INFO, event.text)

    def _lack_of_progress(self, report: Report) -> Failure | None:
        if any(group.id == report.group and group.closing for group in self._groups.all()):
            return None  # the job was told to stop
        job = report.ended_job
        if isinstance(job, TrainJob):
            stage = self._stages[job.stage]
            return self._tracker.check_progress(stage.name, progressed=stage.reached != stage.step_at_dispatch)
        if isinstance(job, EvaluateJob):
            stage = self._stages[job.version.stage]
            is_scored = PendingEvaluation(job.version, job.kind) not in stage.pending_evaluations
            return self._tracker.check_progress(stage.name, progressed=is_scored)
        return None

    def _job_ended(self, job: Job | None, failure: Failure | None) -> None:
        if isinstance(job, TrainJob):
            self._stages[job.stage].busy = False
            if failure:
                self._tracker.fail(job.stage, failure)
        elif isinstance(job, EvaluateJob):
            self._stages[job.version.stage].busy = False
            if failure:
                self._tracker.evaluation_failed(PendingEvaluation(job.version, job.kind), failure.message)
        elif isinstance(job, PreviewJob):
            self._state.previewing = None
            if failure:
                logger.warning(f"The preview of round {job.round} failed, and training goes on: {failure.message}")

    def _group_ended(self, group: int | None, event: events.GroupEnded, job: Job | None) -> None:
        if isinstance(job, PreviewJob):
            self._job_ended(job, Failure(message=event.error) if event.error else None)
        for stage in self._stages.values():
            if stage.group == group and (stage.busy or stage.uploading is not None):
                stage.busy = False
                stage.uploading = stage.progress = None
                self._tracker.adopt_checkpoint(self._store.stage(stage.name).latest())
                if event.unplaced:
                    logger.warning(f"{stage.name}: {event.error}. Asking again.")
                elif event.error and isinstance(job, EvaluateJob):
                    if job.version.stage == stage.name:
                        self._tracker.lost_evaluation(stage.name, event.error)
                elif event.error:
                    self._tracker.lost_group(stage.name, event.error, self._groups.now())

    def _state_of(self, stage: TrackedStage) -> StageState:
        if stage.failure:
            return "failed"
        if stage.committed >= stage.plan.steps:
            return "done"
        active = (stage.busy and self._groups.is_ready(stage.group)) or stage.uploading is not None
        return "running" if active else "waiting"

    def _heartbeat_state(self, stage: TrackedStage) -> StageActivity:
        state = self._state_of(stage)
        waiting_for = self._capacity.waiting_for.get(stage.name)
        if awaited := self._state.awaited_by(stage):
            waiting_for = " and ".join(f"'{name}'" for name in awaited) + " to finish"
        elif stage.missing_needs:
            waiting_for = " and ".join(f"'{name}' to reach step {step:,}" for name, step in stage.missing_needs.items())
        elif not stage.finished and self._state.waits_for_evaluation(stage):
            waiting_for = "the score that decides on early stopping"
        return StageActivity(state, stage.failure, waiting_for if state == "waiting" else None)

    def _time_left(self) -> dict[str, float]:
        """Forecasts from the step and the speed that each job last reported, which are newer than its checkpoint."""
        stages = []
        for stage in self._tracker.in_training():
            row = self._row(stage)
            current = replace(stage, committed=row.step, uploading=None, reported_step=0)
            if row.seconds_per_step:
                current.seconds_per_example *= row.seconds_per_step / stage.seconds_per_step(self._workers[stage.name])
            stages.append(current)
        return time_left(self._state.pools, stages)

    def _row(self, stage: TrackedStage) -> StageRow:
        progress = stage.progress
        return StageRow(
            name=stage.name,
            state=self._state_of(stage),
            step=max(progress.step if progress and stage.busy else 0, stage.reached),
            plan=stage.plan,
            batch_size=self._start.config.stage(stage.name).batch_size,
            loss=progress.loss if progress else None,
            seconds_per_step=progress.seconds_per_step if progress else None,
        )
