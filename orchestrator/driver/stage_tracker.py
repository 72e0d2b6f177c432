"""Tracks each stage's checkpoints, evaluations, failures and dependencies, from what the workers report."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator import scheduler
from orchestrator.console.text import duration
from orchestrator.scheduler import Stage
from orchestrator.startup.placement import RunPlan
from orchestrator.status.diagnosis import describe_blow_up
from orchestrator.status.early_stopping import EarlyStop, early_stop_after, early_stop_steps, stored_early_stops
from orchestrator.status.heartbeat import is_alive
from orchestrator.status.run_status import StageStatus, run_status
from orchestrator.status.scores import format_score_line
from schemas.config.evaluation import TRAINING_LOSS, ScoreKind
from schemas.config.evaluation_schedule import evaluation_schedules
from schemas.config.run import Cascade
from schemas.events import Failure, Progress
from schemas.log import logger
from schemas.records.checkpoints import Version, VersionId
from schemas.records.run import FailureKind, Start
from schemas.records.scores import Evaluation, main_score_name
from workers.checkpoint.metadata import conflict_with, describe_writer
from workers.store import RunStore
from workers.store.scores import PendingEvaluation, pending_evaluations

# A stage fails after this many commit conflicts with no checkpoint of its own in between.
_MAX_COMMIT_CONFLICTS = 3
# After this many evaluations in a row have lost their workers, the stage trains on without evaluation.
_MAX_LOST_EVALUATIONS = 3
_MAX_IDLE_JOBS = 5
_MAX_STEPS_TO_RECOVER = 1000
_FIRST_BACKOFF_SECONDS = 5
_MAX_BACKOFF_SECONDS = 300


@dataclass
class TrackedStage(scheduler.Stage):
    """The scheduler's view of a stage, together with what only the driver needs."""

    highest: int = 0
    resumed_version: int = 0
    newest: VersionId | None = None
    """This command saved that checkpoint last. It is the one being uploaded, if any is."""
    progress: Progress | None = None
    commit_conflicts: int = 0
    lost_groups: int = 0
    retry_at: float = 0
    upload_began: float = 0
    upload_seconds: float = 0
    failure: Failure | None = None
    pending_evaluations: list[PendingEvaluation] = field(default_factory=list)
    held_evaluations: list[Evaluation] = field(default_factory=list)
    """The scores of the checkpoint that is uploading, which take effect once it is committed."""
    lost_evaluations: int = 0
    blown_up_since: int | None = None
    step_at_dispatch: int = 0
    idle_jobs: int = 0
    """This many jobs in a row have ended with neither an error nor a result."""

    def take_pending(self, version: VersionId, kind: ScoreKind) -> bool:
        """Removes a pending evaluation, and returns whether it was there."""
        before = self.pending_evaluations
        self.pending_evaluations = [item for item in before if (item.version.id, item.kind) != (version, kind)]
        return len(self.pending_evaluations) < len(before)


class StageTracker:
    """Updates the stages on each event, and decides when a stage is retried, stopped early or failed."""

    def __init__(self, store: RunStore, start: Start, run_plan: RunPlan, highest: Mapping[str, int]) -> None:
        """`highest` gives each stage's highest checkpoint number when the command began."""
        self._store = store
        self._start = start
        self.throughput = run_plan.throughput
        self.all = {
            stage.name: TrackedStage(**vars(stage), highest=highest[stage.name], resumed_version=highest[stage.name])
            for stage in run_plan.stages
        }
        self.dependencies = Dependencies(store, start, self.all)
        for stage in self.all.values():
            latest = store.stage(stage.name).latest()
            stage.schedules = evaluation_schedules(start.config, stage.name, stage.plan.steps_per_job)
            stage.saves_every_round = _saves_every_round(start.config, stage.name)
            stage.pending_evaluations = self._stored_pending_evaluations(stage.name, latest)
            # If the last command saved nothing, a preview or evaluation may have killed it during the upload.
            stage.commits_first = (latest.start if latest else 0) < start.number - 1

    def _stored_pending_evaluations(self, name: str, latest: Version | None) -> list[PendingEvaluation]:
        stage = self.all[name]
        return pending_evaluations(self._store.stage(name), latest, stage.schedules) if stage.evaluated else []

    def in_training(self) -> list[TrackedStage]:
        return [stage for stage in self.all.values() if stage.failure is None]

    def refresh(self, now: float, group_start_seconds: float) -> None:
        """Updates the fields that the scheduler reads."""
        costs = self.throughput.costs()
        for stage in self.all.values():
            stage.unevaluated_step = stage.pending_evaluations[0].version.step if stage.pending_evaluations else None
            stage.stops_on_commit = any(early_stop_after(self._start.config, held) for held in stage.held_evaluations)
            stage.backing_off = now < stage.retry_at
            stage.reported_step = stage.progress.step if stage.progress and stage.busy else 0
            stage.cost = costs[stage.name]
            stage.restart_seconds = group_start_seconds + 2 * stage.upload_seconds  # one upload, one download
        for stage in self.in_training():
            self._check_needs(stage, now)

    def _check_needs(self, stage: TrackedStage, now: float) -> None:
        before = stage.missing_needs
        stage.missing_needs = self.dependencies.missing_needs(stage, now)
        for name, step in stage.missing_needs.items():
            needs = f"it needs '{name}' at step {step:,}"
            if name in self.all and (failure := self.all[name].failure) and self.all[name].uploading is None:
                message = f"{needs}, which that has not reached."
                self.fail(stage.name, Failure(message=message, kind=_follower_kind(failure)))
            elif self.dependencies.is_abandoned(name, now):
                message = f"{needs}, and no command is training that. Add --stage {name}."
                self.fail(stage.name, Failure(message=message, kind="input"))
            elif name not in self.all and name not in before and stage.group is None:
                logger.info(f"'{stage.name}' waits: {needs}, which is left to another command.")

    def adopt_checkpoint(self, version: Version | None) -> None:
        """Catches up with a checkpoint that was found in the store, and that may have been evaluated already."""
        if version and version.number > (stage := self.all[version.stage]).highest:
            stage.highest, stage.committed = version.number, version.step
            stage.pending_evaluations = self._stored_pending_evaluations(stage.name, version)
            latest = dict.fromkeys(self._start.plans) | {stage.name: version}
            for early_stop in stored_early_stops(self._store, self._start.config, latest):
                self._stop_early(early_stop)

    def upload_began(self, draft: Version, now: float) -> None:
        stage = self.all[draft.stage]
        stage.uploading = draft.step
        stage.newest = draft.id
        stage.upload_began = now
        stage.pending_evaluations += [PendingEvaluation(draft, kind) for kind in draft.due if stage.evaluated]

    def upload_lost(self, name: str) -> None:
        """Forgets the checkpoint that was uploading, if any, with its scores."""
        stage = self.all[name]
        if stage.uploading is not None:
            stage.pending_evaluations = [item for item in stage.pending_evaluations if item.version.id != stage.newest]
            stage.held_evaluations = []
            stage.uploading = stage.newest = None

    def committed(self, version: Version, now: float) -> None:
        stage = self.all[version.stage]
        stage.highest, stage.committed = version.number, version.step
        stage.uploading = None
        stage.upload_seconds = now - stage.upload_began
        stage.commit_conflicts = stage.lost_groups = 0
        stage.commits_first = False
        # Only the committed record lists the files, which another group would have to read.
        stage.pending_evaluations = [
            item._replace(version=version) if item.version.id == version.id else item
            for item in stage.pending_evaluations
        ]
        self.throughput.record(version)
        self._check_blow_up(stage, version)

    def _check_blow_up(self, stage: TrackedStage, version: Version) -> None:
        """Fails a stage whose loss has blown up, but only after a while, since a spike often passes."""
        if (text := describe_blow_up(self._start.config.stage(stage.name), version)) is None:
            stage.blown_up_since = None
        elif stage.blown_up_since is None:
            stage.blown_up_since = version.step
            logger.warning(f"{stage.name}: {text}")
        elif version.step - stage.blown_up_since >= _MAX_STEPS_TO_RECOVER:
            self.fail(stage.name, Failure(message=text, kind="diverged"))
        if text and stage.finished:
            self._fail_followers(stage.name, Failure(message=text))

    def evaluation_done(self, evaluation: Evaluation) -> None:
        stage = self.all[evaluation.stage]
        stage.lost_evaluations = 0
        if not stage.take_pending(evaluation.version, evaluation.kind):
            return  # its checkpoint has been lost meanwhile
        if stage.uploading is not None and evaluation.version == stage.newest:
            stage.held_evaluations.append(evaluation)
        else:
            self._act_on(evaluation)

    def release_evaluations(self, name: str) -> None:
        """Acts on the scores that were measured before their checkpoint was committed."""
        while held := self.all[name].held_evaluations:
            self._act_on(held.pop(0))

    def _act_on(self, evaluation: Evaluation) -> None:
        has_no_ranking = evaluation.kind == "validation" and main_score_name(evaluation.scores) is None
        if has_no_ranking and self._start.config.stage(evaluation.stage).keep.best is None:
            self.all[evaluation.stage].saves_every_round = True  # its training loss decides
        if evaluation.scores:
            logger.info(format_score_line(evaluation.stage, evaluation.step, evaluation.scores))
        if early_stop := early_stop_after(self._start.config, evaluation):
            self._stop_early(early_stop)

    def _stop_early(self, early_stop: EarlyStop) -> None:
        for name, (step, _) in early_stop_steps(self._start.config, self._start.plans, [early_stop]).items():
            if (stage := self.all.get(name)) and step < stage.plan.steps:
                stage.plan = stage.plan.ending_at(step)
                logger.info(f"'{name}' stops early, at step {step:,}: {early_stop.reason}.")

    def evaluation_failed(self, item: PendingEvaluation, cause: str) -> None:
        stage = self.all[item.version.stage]
        stage.take_pending(item.version.id, item.kind)
        what = "validation" if item.kind == "validation" else "scoring of samples"
        step = item.version.step
        logger.warning(f"The {what} of '{stage.name}' at step {step:,} failed, and training goes on: {cause}")

    def lost_evaluation(self, name: str, cause: str) -> None:
        stage = self.all[name]
        stage.lost_evaluations += 1
        if stage.lost_evaluations < _MAX_LOST_EVALUATIONS:
            logger.warning(f"{name}: {cause}, during an evaluation. Trying again.")
            return
        stage.evaluated = False
        stage.pending_evaluations = []
        stage.gate = None
        outcome = "It trains on without any, until the next start."
        logger.warning(f"{name}: {cause}, during {stage.lost_evaluations} evaluations in a row. {outcome}")

    def commit_lost(self, name: str, winner: Version | None) -> None:
        stage = self.all[name]
        stage.commit_conflicts += 1
        self.adopt_checkpoint(winner)
        cause = f"another writer{f' ({describe_writer(winner)})' if winner else ''} published first"
        if winner and (conflict := conflict_with(winner, self._start)):
            self.fail(name, Failure(message=conflict))
        elif stage.finished or stage.failure:
            return
        elif stage.commit_conflicts >= _MAX_COMMIT_CONFLICTS:
            remedy = "Stop one of the two commands, or give each its own --stage."
            self.fail(name, Failure(message=f"{cause}, {stage.commit_conflicts} times in a row. {remedy}"))
        else:
            logger.warning(f"{name}: {cause}. Continuing from step {stage.committed:,}.")

    def check_progress(self, name: str, *, progressed: bool) -> Failure | None:
        """Returns a failure if the stage's jobs keep ending with nothing done, which could go on for ever."""
        stage = self.all[name]
        stage.idle_jobs = 0 if progressed else stage.idle_jobs + 1
        if stage.idle_jobs < _MAX_IDLE_JOBS:
            return None
        stage.idle_jobs = 0
        remedy = "Check that its code does not raise `Stopped`; `cascade train --debug` shows the traceback."
        return Failure(message=f"{_MAX_IDLE_JOBS} jobs in a row ended without any progress. {remedy}")

    def lost_group(self, name: str, cause: str, now: float) -> None:
        stage = self.all[name]
        retries = self._start.config.stage(name).retries
        stage.lost_groups += 1
        if stage.finished or stage.failure:
            return
        if stage.lost_groups > retries:
            times = f", {stage.lost_groups} times in a row" if stage.lost_groups > 1 else ""
            remedy = "If memory ran out, lower `micro_batch_size`; if the machines are at fault, raise `retries`."
            self.fail(name, Failure(message=f"{cause}{times}. {remedy}"))
            return
        backoff = retry_backoff(stage.lost_groups)
        stage.retry_at = now + backoff
        when = f" in {duration(backoff)}" if backoff else ""
        retry = f"retry {stage.lost_groups} of {retries}"
        logger.warning(f"{name}: {cause}. Continuing from step {stage.committed:,}{when} ({retry}).")

    def fail(self, name: str, failure: Failure) -> None:
        if self.all[name].failure:
            return
        self.all[name].failure = failure
        self._fail_followers(name, failure)
        if failure.kind != "store" and any(not other.finished for other in self.in_training()):
            logger.warning(f"Stage '{name}' failed, and the others go on: {failure.message.splitlines()[-1]}")

    def _fail_followers(self, name: str, failure: Failure) -> None:
        for stage in self.in_training():
            if name in stage.after and not stage.finished and not stage.failure:
                message = f"it comes after '{name}', which did not finish."
                stage.failure = Failure(message=message, kind=_follower_kind(failure))
                self._fail_followers(stage.name, failure)


def _saves_every_round(config: Cascade, name: str) -> bool:
    """Returns whether the stage takes part in a `needs`, or has its rounds ranked by their training loss."""
    stage = config.stage(name)
    by_loss = stage.keep.best == TRAINING_LOSS or config.evaluation is None
    return by_loss or bool(stage.needed) or any(name in other.needed for other in config.stages)


def _follower_kind(cause: Failure) -> FailureKind:
    """A stage that fails because another has diverged has not diverged itself."""
    return "other" if cause.kind == "diverged" else cause.kind


def retry_backoff(retry: int) -> float:
    """Returns the exponential backoff. The first retry is immediate, since most failures do not repeat."""
    return 0 if retry == 1 else min(_FIRST_BACKOFF_SECONDS << min(retry - 2, 16), _MAX_BACKOFF_SECONDS)


_POLL_SECONDS = 2
# A command that trains the needed stage on another machine may start a little later than this one.
_ABANDONED_TIMEOUT_SECONDS = 120


class Dependencies:
    """Resolves `needs` to the steps of other stages that a job loads, and checks that those are committed."""

    def __init__(self, store: RunStore, start: Start, stages: Mapping[str, Stage]) -> None:
        """`stages` are those that this command trains. The store is polled for the others."""
        self._store = store
        self._start = start
        self._stages = stages
        self._others: dict[str, StageStatus] = {}
        self._polled = -math.inf
        self._idle_since: dict[str, float] = {}

    def steps_for(self, stage: Stage) -> dict[str, int]:
        round_ = stage.plan.rounds_done(stage.reached) + 1
        names = self._start.config.stage(stage.name).needed
        return {name: min(self._start.needed_step(stage.name, round_, name), self._end(name)) for name in names}

    def missing_needs(self, stage: Stage, now: float) -> dict[str, int]:
        if stage.finished:
            return {}
        if self._not_reached(stage).keys() - self._stages.keys() and now - self._polled >= _POLL_SECONDS:
            self._poll(now)
        return self._not_reached(stage)

    def is_abandoned(self, name: str, now: float) -> bool:
        """Returns whether no other command is training a stage that this command leaves out."""
        return now - self._idle_since.get(name, now) > _ABANDONED_TIMEOUT_SECONDS

    def _not_reached(self, stage: Stage) -> dict[str, int]:
        return {name: step for name, step in self.steps_for(stage).items() if self._committed(name) < step}

    def _committed(self, name: str) -> int:
        if name in self._stages:
            return self._stages[name].committed
        return self._others[name].step if name in self._others else 0

    def _end(self, name: str) -> int:
        """Returns the stage's last step, which early stopping may have lowered."""
        if name in self._stages:
            return self._stages[name].plan.steps
        known = self._others.get(name)
        return known.step if known and known.stopped_early else self._start.plans[name].steps

    def _poll(self, now: float) -> None:
        self._polled = now
        self._others = {s.name: s for s in run_status(self._store, self._start) if s.name not in self._stages}
        for name in self._others:
            beat = self._store.stage(name).heartbeat()
            if beat and beat.state in ("running", "waiting") and is_alive(beat):
                self._idle_since.pop(name, None)
            else:
                self._idle_since.setdefault(name, now)
