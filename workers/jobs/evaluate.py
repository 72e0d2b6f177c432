"""The evaluation job: the ranks measure one checkpoint together, and rank 0 stores the scores."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

from schemas.config.evaluation import HIGHER_IS_BETTER, RANKED
from schemas.config.evaluation_schedule import evaluation_schedules
from schemas.errors import RunError, Stopped
from schemas.jobs import EvaluateJob, StageSpec
from schemas.log import logger
from schemas.records.checkpoints import Version, VersionId, WorkerInfo
from schemas.records.scores import Evaluation, Score, find_score
from workers.distributed.process_group import ProcessGroup
from workers.evaluation.context import EvalContext
from workers.evaluation.features import FeatureNetwork
from workers.evaluation.measurement import Measurement
from workers.jobs.at_hand import CommitWatcher
from workers.jobs.loaders import LoaderCache
from workers.runtime.failures import describe_failure, is_out_of_memory, machine_fault
from workers.sampling.sample import LoadedWeights, WeightsSource
from workers.stages.build import make_stage
from workers.store import RunStore
from workers.store.scores import MAX_ATTEMPTS, best_with_weights, deciding_metric, latest_evaluation
from workers.store.selection import CheckpointChoice

_MAX_WORKERS = 16  # each reads the weights from the store

T = TypeVar("T")
_Weights = dict[str, WeightsSource]


class _RankFailed(RunError):
    """A part of the evaluation failed on one rank. All ranks raise this after the same collective."""


class _Result(NamedTuple):
    scores: list[Score]
    inputs: dict[str, VersionId]
    workers: list[WorkerInfo]


def _rebase_scores(before: list[Score], best: Version, scores: list[Score]) -> list[Score]:
    """Replaces the scores that no longer compare by the best checkpoint's new ones. Early stopping keeps its count."""
    result = []
    for score in scores:
        old = find_score(before, f"{score.name}/{score.data}")
        if old and old.basis == score.basis:
            result.append(old)
        elif standing := score.ranked(best.id, best.step, None, 0).standing:
            waited = old.standing.waited if old and old.standing and old.standing.best == best.id else 0
            standing = standing.model_copy(update={"waited": waited, "since_gain": waited})
            result.append(score.model_copy(update={"standing": standing}))
    return result


class Evaluator:
    """Runs evaluation jobs on one worker.

    Whatever may fail before the last collective runs inside `_gather`, so that no rank is left waiting for another.
    """

    def __init__(
        self,
        store: RunStore,
        group: ProcessGroup,
        loader_cache: LoaderCache,
        commits: CommitWatcher,
        before_forward: Callable[[], None],
    ) -> None:
        self._store = store
        self._group = group
        self._loader_cache = loader_cache
        self._commits = commits
        self._before_forward = before_forward
        self._network = functools.lru_cache(2)(FeatureNetwork)

    def run(self, job: EvaluateJob, spec: StageSpec, at_hand: LoadedWeights | None) -> Evaluation | None:
        """Returns the evaluation on rank 0, which also raises the failure of any rank. The others get None."""
        started = time.time()
        try:
            (earlier,) = self._gather(job, lambda: self._begin(job))
            result = self._measure(job, spec, at_hand or CheckpointChoice(job.version), earlier)
            previous = self._previous_scores(job, spec, earlier, result.scores)
        except (_RankFailed, Stopped):
            if self._group.is_main:
                raise
            return None
        if not self._group.is_main:
            return None
        evaluation = Evaluation(
            stage=spec.name,
            version=job.version.id,
            step=job.version.step,
            kind=job.kind,
            scores=self._ranked(job, spec, result.scores, previous),
            inputs=result.inputs,
            start=job.start.number,
            started=started,
            finished=time.time(),
            workers=result.workers,
        )
        stage, stored = self._store.stage(spec.name), []
        self._commits.after_commit([job.version], lambda: stored.append(stage.add_evaluation(evaluation)))
        return stored[0] if stored else evaluation  # another command may have stored its scores first

    def _gather(self, job: EvaluateJob, compute: Callable[[], T], ranks: int = 1) -> list[T]:
        """Calls `compute` on the first `ranks` ranks. Every rank gets all results, or raises the first failure."""
        outcome: T | Stopped | _RankFailed | None = None
        try:
            if self._group.rank < ranks:
                outcome = compute()
        except Stopped:
            outcome = Stopped()
        except Exception as error:
            # A single worker can free memory and try again.
            if machine_fault(error) or (self._group.world_size == 1 and is_out_of_memory(error)):
                raise
            outcome = _RankFailed(describe_failure(error, job).message)
        outcomes = self._group.all_gather_object(outcome)[:ranks]
        if failures := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
            raise failures[0]
        return cast(list[T], outcomes)

    def _begin(self, job: EvaluateJob) -> _Weights:
        """Counts the attempt, and chooses the earlier stages' checkpoints once, since they may publish meanwhile."""
        store, version = self._store.stage(job.version.stage), job.version
        self._commits.after_commit([version], lambda: store.record_attempt(version.id, job.kind, job.start.number))
        if len(store.attempts(version.id, job.kind)) > MAX_ATTEMPTS:
            raise RunError(
                f"{MAX_ATTEMPTS} starts have not finished it. If it outlasts a start, lower `evaluation.samples`. "
                "Run `cascade eval` to get its scores."
            )
        chain = job.start.config.chain(job.version.stage)[:-1] if job.kind == "quality" else []
        latest = filter(None, (self._store.stage(stage.name).latest() for stage in chain))
        return {version.stage: CheckpointChoice(version) for version in latest}

    def _measure(self, job: EvaluateJob, spec: StageSpec, own: WeightsSource, earlier: _Weights) -> _Result:
        """Divides the measuring of a checkpoint among the ranks, and computes its scores on rank 0."""
        group, settings = self._group, job.start.config.evaluation
        assert settings is not None
        ranks = min(group.world_size, _MAX_WORKERS)
        examples = functools.partial(self._loader_cache.eval_set, spec)
        weights = earlier | {spec.name: own}
        context = EvalContext(
            self._store, spec, settings, examples, weights, group.device, self._before_forward, group.rank, ranks
        )

        @functools.cache
        def measurement() -> Measurement:  # creating it may fail, so that happens inside `_gather`
            return Measurement(context, job.kind, self._loader_cache.validation_sets(spec), self._network)

        results = self._gather(job, lambda: measurement().measure(context.load(spec.name)), ranks)
        workers = group.all_gather_object(group.info)[:ranks]
        return self._gather(job, lambda: _Result(*measurement().reduce(results), workers))[0]

    def _previous_scores(self, job: EvaluateJob, spec: StageSpec, earlier: _Weights, new: list[Score]) -> list[Score]:
        """Returns the scores to rank against. If they do not compare with `new`, the best is evaluated again."""
        stage = self._store.stage(spec.name)
        (previous,) = self._gather(job, lambda: latest_evaluation(stage, stage.parent_of(job.version), job.kind))
        if previous is None:
            return []
        try:
            if best := self._gather(job, lambda: self._best_to_score_again(job, previous.scores, new))[0]:
                again = self._measure(job, spec, CheckpointChoice(best), earlier)
                return _rebase_scores(previous.scores, best, again.scores)
        except _RankFailed as error:
            if self._group.is_main:
                logger.warning(f"The ranking of '{spec.name}' restarts, as its best could not be scored: {error}")
        return previous.scores

    def _best_to_score_again(self, job: EvaluateJob, previous: list[Score], scores: list[Score]) -> Version | None:
        """Returns the best checkpoint so far if its score no longer compares, as when other images are held out."""
        stage = self._store.stage(job.version.stage)
        if (parent := stage.parent_of(job.version)) is None:
            return None
        metric = deciding_metric(stage, parent, job.start.config.stage(stage.name).keep)
        old, new = find_score(previous, metric), find_score(scores, metric)
        if old is None or new is None or (old.basis, old.data) == (new.basis, new.data):
            return None
        return best_with_weights(stage, parent, metric)

    def _ranked(self, job: EvaluateJob, spec: StageSpec, scores: list[Score], before: list[Score]) -> list[Score]:
        version = job.version
        stopping = job.start.config.stage(version.stage).early_stopping
        watched = find_score(scores, stopping.metric) if stopping else None
        # A last round between two intervals would not have been evaluated with more `steps`.
        schedule = evaluation_schedules(job.start.config, spec.name, spec.plan.steps_per_job)[job.kind]
        counts = schedule.is_due(version.round or 0)
        goals = {name: "max" if name in HIGHER_IS_BETTER else "min" for name in RANKED}
        goals |= make_stage(spec).goals

        def ranked(score: Score) -> Score:
            old = find_score(before, f"{score.name}/{score.data}")
            min_delta = stopping.min_delta if stopping and score is watched else 0
            rises = goals[score.name] == "max"
            return score.ranked(version.id, version.step, old, min_delta, counts=counts, higher_is_better=rises)

        return [ranked(score) if score.name in goals else score for score in scores]
