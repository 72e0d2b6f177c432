"""Runs the driver's loop, which asks the scheduler for actions, sends jobs, and handles the workers' events."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from orchestrator.console.progress import Display, StageRow
from orchestrator.console.text import counted
from orchestrator.driver.capacity import CapacityMonitor
from orchestrator.driver.pacing import PreviewBudget, last_round_of_job, rounds_per_upload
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


@dataclass(eq=False)
class Driver:
    """Trains the stages of one `train` command until all have finished or failed, or a stop is requested."""

    store: RunStore
    start: Start
    code: Code
    tracker: StageTracker
    groups: WorkerGroups
    capacity: CapacityMonitor
    display: Display

    def __post_init__(self) -> None:
        self._stages = self.tracker.all
        self._evicted = False
        self._workers = {name: stage.shape.workers for name, stage in self._stages.items()}
        self._state = State(self.groups.backend.pools(), self.tracker.in_training())
        self._preview_budget: PreviewBudget | None = None
        if (preview := self.start.config.preview) and len(self.start.without_samples) < len(self.start.plans):
            self._state.preview_every = 1 if preview.every == "auto" else preview.every
            if preview.every == "auto":
                self._preview_budget = PreviewBudget(self.groups.now())
                if self.store.preview():  # the round was probably left out on purpose, so training goes first
                    self._state.passed_round = current_round(self._state.stages)
        self._state.last_previewed_round = last_previewed_round(self.store, self.start, self._state.stages)
        for stage in self._state.stages:
            stage.last_job_round = current_round(self._state.stages)

    def run(self, stop_request: Callable[[], str | None], on_result: Callable[[], None] = lambda: None) -> None:
        """`stop_request` returns a reason to stop, if any. `on_result` is called when the store has news."""
        with HeartbeatWriter(self.store, self.start.number, on_result) as heartbeats:
            while True:
                self._refresh()
                if not self.groups.stopping and (reason := stop_request() or self._own_reason_to_stop()):
                    self.groups.request_stop()
                    again = " Ctrl-C again quits at once." if reason == "SIGINT" else ""
                    logger.info(f"Stopping for {reason}: each job saves the step it has reached.{again}")
                if not self.groups.stopping:
                    self._dispatch()
                stages = self._stages.values()
                heartbeats.update({stage.name: self._heartbeat_state(stage) for stage in stages})
                self.display.show([self._row(stage) for stage in stages], self._time_left)
                if self._is_done():
                    return
                for report in self.groups.poll():
                    self._handle(report)
                    if isinstance(report.event, events.Committed | events.Evaluated | events.PreviewSaved):
                        on_result()

    def _refresh(self) -> None:
        self.tracker.refresh(self.groups.now(), self.groups.start_seconds)
        self._state.stages = self.tracker.in_training()
        self._state.pools = self.groups.backend.pools()
        self._state.groups = self.groups.all()
        running_seconds = self.groups.job_seconds(self._state.previewing)
        if self._preview_budget and not self._preview_budget.allows_another(self.groups.now(), running_seconds):
            self._state.passed_round = current_round(self._state.stages)

    def _own_reason_to_stop(self) -> str | None:
        if self._evicted:
            return "the draining of the driver's node"
        # If one stage cannot write to the store, the others cannot either.
        failures = (stage.failure for stage in self._stages.values())
        return "the store's failure" if any(failure and failure.kind == "store" for failure in failures) else None

    def _is_done(self) -> bool:
        if self.groups.busy or any(stage.uploading is not None for stage in self._stages.values()):
            return False
        finished = all(stage.finished for stage in self._state.stages)
        # With no node left, the last scores wait for the next start.
        scores_follow = any(stage.has_pending_evaluation for stage in self._state.stages) and self.groups.all()
        preview_follows = due_preview(self._state) is not None and self.groups.all()
        return self.groups.stopping or (finished and not preview_follows and not scores_follow)

    def _dispatch(self) -> None:
        while actions := schedule(self._state):
            for action in actions:
                self._apply(action)
            self._state.groups = self.groups.all()
        shapes = {stage.name: stage.shape for stage in self._state.active() if not stage.busy}
        running = [stage.shape for stage in self._state.active() if stage.busy]
        for name, message in self.capacity.check(shapes, running, self.groups.now()).items():
            self.tracker.fail(name, Failure(message=message))

    def _apply(self, action: Action) -> None:
        match action:
            case Train(place, name, to_step):
                stage = self._stages[name]
                if (span := rounds_per_upload(stage, self._state.stages, stage.upload_seconds)) > 1:
                    to_step = stage.end_of_round(last_round_of_job(self.start.config, self._state, stage, span))
                job = TrainJob(
                    start=self.start,
                    code=self.code,
                    stage=name,
                    to_step=to_step,
                    resumed_version=stage.resumed_version,
                    needs=self.tracker.dependencies.steps_for(stage),
                )
                stage.group = self.groups.assign(place, job, self.start.config.stage(name).watchdog)
                stage.busy = True
                stage.last_job_round = current_round(self._state.stages)
                stage.step_at_dispatch = stage.reached
                if (before := self._workers[name]) != stage.shape.workers:
                    self._workers[name] = stage.shape.workers
                    logger.info(f"'{name}' goes on with {counted(stage.shape.workers, 'GPU')} in place of {before}.")
            case Evaluate(place, name):
                stage = self._stages[name]
                evaluation = EvaluateJob(start=self.start, code=self.code, **stage.pending_evaluations[0]._asdict())
                stage.group = self.groups.assign(place, evaluation, self.start.config.stage(name).watchdog)
                stage.busy = True
            case MakePreview(place, round_):
                watchdog = max(filter(None, (stage.watchdog for stage in self.start.config.stages)), default=None)
                self._state.previewing = self.groups.assign(place, self._preview_job(round_), watchdog)
                self._state.passed_round = round_
                if all(s.group == place or s.committed >= s.end_of_round(round_) for s in self._state.stages):
                    self._state.last_previewed_round = round_
            case StopGroup(group):
                self.groups.stop_group(group)
            case Resize(name, workers):
                self._stages[name].shape = self._stages[name].shape.of(workers)

    def _preview_job(self, round_: int) -> PreviewJob:
        reduction = 1
        if self._preview_budget and all(stage.finished for stage in self._state.stages):
            reduction = self._preview_budget.final_reduction(self.groups.now())
        elif self._preview_budget:
            # A stage that has reported no step has only a guess at its speed.
            stages = [stage for stage in self._current_stages() if self._stages[stage.name].progress]
            seconds_left = max(self._time_left().values(), default=0)
            reduction = self._preview_budget.reduction(self.start.config, stages, self.groups.now(), seconds_left)
        return PreviewJob(
            start=self.start,
            code=self.code,
            round=round_,
            threads=min(stage.plan.threads for stage in self._stages.values()),
            reduction=reduction,
            newest={stage.name: stage.newest for stage in self._stages.values() if stage.newest},
        )

    def _handle(self, report: Report) -> None:
        match event := report.event:
            case events.Progress():
                self._stages[event.stage].progress = event
            case events.Resumed():
                self._stages[event.stage].committed = event.step
                self._stages[event.stage].progress = None
            case events.Uploading():
                self.tracker.upload_began(event.draft, self.groups.now())
            case events.Committed():
                self.tracker.committed(event.version, self.groups.now())
                self.display.published(event.version, self._row(self._stages[event.version.stage]), self._time_left)
                self.tracker.release_evaluations(event.version.stage)
            case events.CommitLost():
                self._upload_lost(self._stages[event.stage])
                self.tracker.commit_lost(event.stage, event.winner)
            case events.StageFailed():
                self._upload_lost(self._stages[event.stage])
                self.tracker.fail(event.stage, event.failure)
            case events.JobEnded():
                if self._preview_budget and isinstance(report.ended_job, PreviewJob):
                    self._preview_budget.record(report.job_seconds, report.ended_job.reduction)
                self._job_ended(report.group, report.ended_job, event.failure)
            case events.GroupEnded():
                self._group_ended(report.group, event, report.ended_job)
            case events.Draining() if report.group is None:
                self._evicted = True
            case events.Draining():
                logger.info(f"The node {event.host} is being drained, so its workers save and move.")
            case events.PreviewSaved():
                self.display.previewed(
                    event.preview.round, event.location, lambda: self.store.preview_picture("latest")
                )
            case events.Evaluated():
                self.tracker.evaluation_done(event.evaluation)
            case events.Notice():
                logger.log(logging.WARNING if event.warning else logging.INFO, event.text)

    def _job_ended(self, group: int | None, job: Job | None, failure: Failure | None) -> None:
        told_to_stop = any(other.id == group and other.closing for other in self.groups.all())
        if isinstance(job, TrainJob):
            stage = self._stages[job.stage]
            stage.busy = False
            if not failure and not told_to_stop:
                failure = self.tracker.check_progress(stage.name, progressed=stage.reached != stage.step_at_dispatch)
            if failure:
                self.tracker.fail(stage.name, failure)
        elif isinstance(job, EvaluateJob):
            stage = self._stages[job.version.stage]
            stage.busy = False
            if not failure and not told_to_stop:
                pending = [(other.version.id, other.kind) for other in stage.pending_evaluations]
                failure = self.tracker.check_progress(stage.name, progressed=(job.version.id, job.kind) not in pending)
            if failure:
                self.tracker.evaluation_failed(PendingEvaluation(job.version, job.kind), failure.message)
        elif isinstance(job, PreviewJob):
            self._state.previewing = None
            if failure:
                logger.warning(f"The preview of round {job.round} failed, and training goes on: {failure.message}")

    def _upload_lost(self, stage: TrackedStage) -> None:
        """A preview that showed the lost checkpoint is never stored, so its round is due again."""
        if stage.uploading is not None:
            self.tracker.upload_lost(stage.name)
            self._state.last_previewed_round = min(self._state.last_previewed_round, stage.rounds_done)
            self._state.passed_round = min(self._state.passed_round, stage.rounds_done)

    def _group_ended(self, group: int | None, event: events.GroupEnded, job: Job | None) -> None:
        if isinstance(job, PreviewJob):
            self._job_ended(group, job, Failure(message=event.error) if event.error else None)
        for stage in self._stages.values():
            if stage.group == group and (stage.busy or stage.uploading is not None):
                stage.busy = False
                stage.progress = None
                stage.commits_first |= stage.uploading is not None and isinstance(job, EvaluateJob | PreviewJob)
                self._upload_lost(stage)
                self.tracker.adopt_checkpoint(self.store.stage(stage.name).latest())
                if event.unplaced:
                    logger.warning(f"{stage.name}: {event.error}. Asking again.")
                elif event.error and isinstance(job, EvaluateJob):
                    if job.version.stage == stage.name:
                        self.tracker.lost_evaluation(stage.name, event.error)
                elif event.error:
                    self.tracker.lost_group(stage.name, event.error, self.groups.now())

    def _state_of(self, stage: TrackedStage) -> StageState:
        if stage.failure:
            return "failed"
        if stage.committed >= stage.plan.steps:
            return "done"
        if self.groups.stopping and not stage.busy and stage.uploading is None:
            return "stopped"
        active = (stage.busy and self.groups.is_ready(stage.group)) or stage.uploading is not None
        return "running" if active else "waiting"

    def _heartbeat_state(self, stage: TrackedStage) -> StageActivity:
        state = self._state_of(stage)
        waiting_for = self.capacity.waiting_for.get(stage.name)
        if awaited := self._state.awaited_by(stage):
            waiting_for = " and ".join(f"'{name}'" for name in awaited) + " to finish"
        elif stage.missing_needs:
            waiting_for = " and ".join(f"'{name}' to reach step {step:,}" for name, step in stage.missing_needs.items())
        elif not stage.finished and self._state.waits_for_evaluation(stage):
            waiting_for = "the score that decides on early stopping or `keep.best`"
        waiting_for = waiting_for if state == "waiting" else None
        return StageActivity(state, stage.failure, waiting_for, self._row(stage).step, stage.committed)

    def _time_left(self) -> dict[str, float]:
        return time_left(self._state.pools, self._current_stages())

    def _current_stages(self) -> list[TrackedStage]:
        """Returns the stages with the step and speed that each job last reported, which are newer than a checkpoint."""
        training = self.tracker.in_training()
        running = {s.name: (s.progress.seconds_per_step, self._workers[s.name]) for s in training if s.progress}
        costs = self.tracker.throughput.costs(running)
        return [
            replace(stage, committed=self._row(stage).step, uploading=None, reported_step=0, cost=costs[stage.name])
            for stage in training
        ]

    def _row(self, stage: TrackedStage) -> StageRow:
        progress = stage.progress
        return StageRow(
            name=stage.name,
            state=self._state_of(stage),
            step=max(progress.step if progress and stage.busy else 0, stage.reached),
            plan=stage.plan,
            batch_size=self.start.config.stage(stage.name).batch_size,
            loss=progress.loss if progress else None,
            seconds_per_step=progress.seconds_per_step if progress else None,
            gpu_names=[progress.gpu_name] * self._workers[stage.name] if progress else [],
            precision=progress.precision if progress else "",
        )
