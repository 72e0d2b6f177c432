"""The evaluation job: a team measures one published version, and its leader stores the scores."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from schemas.config.evaluation import HIGHER_IS_BETTER, RANKED
from schemas.errors import RunError, Stopped
from schemas.events import Failure
from schemas.jobs import EvaluateJob, StageSpec
from schemas.log import logger
from schemas.records.run import Version, VersionId, WorkerInfo
from schemas.records.scores import Evaluation, Score, find_score
from workers.distributed.process_group import ProcessGroup
from workers.evaluation.context import EvalContext
from workers.evaluation.features import FeatureNetwork
from workers.evaluation.measurement import Measurement
from workers.jobs.loaders import LoaderCache
from workers.runtime.failures import describe_failure, machine_fault
from workers.stages.build import make_stage
from workers.store import RunStore
from workers.store.scores import MAX_ATTEMPTS, best_with_weights, deciding_metric, latest_evaluation
from workers.store.selection import CheckpointChoice

_MAX_WORKERS = 16  # each reads the weights from the store


@dataclass(frozen=True)
class _Result:
    scores: list[Score]
    inputs: dict[str, VersionId]
    workers: list[WorkerInfo]


def _on_the_new_basis(before: list[Score], best: Version, scores: list[Score]) -> list[Score]:
    """Puts the best checkpoint's new scores in place of those that no longer compare. The patience is kept."""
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
    def __init__(
        self, store: RunStore, group: ProcessGroup, loader_cache: LoaderCache, before_forward: Callable[[], None]
    ) -> None:
        self._store, self._group, self._loader_cache, self._before_forward = (
            store,
            group,
            loader_cache,
            before_forward,
        )
        self._network = functools.lru_cache(1)(FeatureNetwork)

    def run(self, job: EvaluateJob, spec: StageSpec) -> Evaluation | None:
        """All workers reach each collective, whatever fails. Only the leader returns a result, or raises."""
        group, started = self._group, time.time()
        earlier: Any = group.broadcast_object(self._attempt(self._begin, job) if group.is_main else None)
        result: Any = self._measure_together(job, spec, job.version, earlier) if isinstance(earlier, dict) else earlier
        best: Any = self._attempt(self._best_to_score_again, job, result) if isinstance(result, _Result) else None
        best = group.broadcast_object(best)
        again = self._measure_together(job, spec, best, earlier) if isinstance(best, Version) else best
        if not group.is_main:
            return None
        if isinstance(result, Stopped) or isinstance(again, Stopped):
            raise Stopped
        if isinstance(result, Failure):
            raise RunError(result.message)

        stage = self._store.stage(job.version.stage)
        previous = latest_evaluation(stage, stage.parent_of(job.version), job.kind)
        before = previous.scores if previous else []
        if isinstance(again, _Result):
            before = _on_the_new_basis(before, best, again.scores)
        elif isinstance(again, Failure):
            logger.warning(
                f"The ranking of '{stage.name}' begins anew, as its best could not be scored: {again.message}"
            )
        evaluation = Evaluation(
            stage=job.version.stage,
            version=job.version.id,
            step=job.version.step,
            kind=job.kind,
            scores=self._ranked(job, spec, result.scores, before),
            inputs=result.inputs,
            start=job.start.number,
            started=started,
            finished=time.time(),
            workers=result.workers,
        )
        return stage.add_evaluation(evaluation)

    def _measure_together(
        self, job: EvaluateJob, spec: StageSpec, version: Version, earlier: dict[str, CheckpointChoice]
    ) -> "_Result | Failure | Stopped | None":
        """Returns the scores or what went wrong on the leader, and None on the other workers."""
        group, workers = self._group, min(self._group.world_size, _MAX_WORKERS)
        outcome = (
            self._attempt(self._measure, job, spec, version, earlier, workers) if group.rank < workers else (None, None)
        )
        measurement, share = outcome if isinstance(outcome, tuple) else (None, outcome)
        shares, infos = zip(*group.all_gather_object((share, group.info))[:workers], strict=True)
        if not group.is_main:
            return None
        for share in shares:
            if isinstance(share, Stopped | Failure):
                return share
        assert measurement is not None
        result: _Result | Failure | Stopped = self._attempt(
            lambda _: _Result(measurement.scores(shares), measurement.inputs(shares), list(infos)), job
        )
        return result

    def _best_to_score_again(self, job: EvaluateJob, result: "_Result") -> Version | None:
        """The best checkpoint so far, if its score no longer compares, as when other images are held out."""
        stage = self._store.stage(job.version.stage)
        parent = stage.parent_of(job.version)
        if parent is None or (previous := latest_evaluation(stage, parent, job.kind)) is None:
            return None
        metric = deciding_metric(stage, parent, job.start.config.stage(stage.name).keep)
        then, now = find_score(previous.scores, metric), find_score(result.scores, metric)
        if then is None or now is None or (then.basis, then.data) == (now.basis, now.data):
            return None
        return best_with_weights(stage, parent, metric)

    def _attempt(self, step: Callable[..., Any], job: EvaluateJob, *arguments: Any) -> Any:
        try:
            return step(job, *arguments)
        except Stopped:
            return Stopped()
        except Exception as error:
            if machine_fault(error):
                raise
            return describe_failure(error, job)

    def _begin(self, job: EvaluateJob) -> dict[str, CheckpointChoice]:
        """Pins the stages before it. They may publish meanwhile, and every worker must use the same versions."""
        if self._store.stage(job.version.stage).note_attempt(job.version.id, job.kind, job.start.number) > MAX_ATTEMPTS:
            raise RunError(
                f"{MAX_ATTEMPTS} starts have not finished it. If it outlasts a start, lower `evaluation.samples`. "
                "`cascade eval` can make up for it."
            )
        chain = job.start.config.chain(job.version.stage)[:-1] if job.kind == "quality" else []
        latest = filter(None, (self._store.stage(stage.name).latest() for stage in chain))
        return {version.stage: CheckpointChoice(version) for version in latest}

    def _measure(
        self, job: EvaluateJob, spec: StageSpec, version: Version, earlier: dict[str, CheckpointChoice], workers: int
    ) -> tuple[Measurement, Any]:
        start, name = job.start, job.version.stage
        assert start.config.evaluation is not None
        context = EvalContext(
            self._store,
            spec,
            start.config.evaluation,
            functools.partial(self._loader_cache.fixed_examples, spec),
            earlier | {name: CheckpointChoice(version)},
            self._group.device,
            self._before_forward,
            rank=self._group.rank,
            workers=workers,
        )
        measurement = Measurement(context, job.kind, self._loader_cache.validation_sets(spec), self._network)
        return measurement, measurement.share(context.load(name))

    def _ranked(self, job: EvaluateJob, spec: StageSpec, scores: list[Score], before: list[Score]) -> list[Score]:
        version = job.version
        stopping = job.start.config.stage(version.stage).early_stopping
        watched = find_score(scores, stopping.metric) if stopping else None
        # A last round between two intervals would not have been evaluated with more `steps`.
        intervals = job.start.config.evaluation.intervals() if job.start.config.evaluation else {}
        counts = (version.round or 0) % intervals.get(job.kind, 1) == 0
        goals = {name: "max" if name in HIGHER_IS_BETTER else "min" for name in RANKED}
        goals |= make_stage(spec).goals
        return [
            score.ranked(
                version.id,
                version.step,
                find_score(before, f"{score.name}/{score.data}"),
                stopping.min_delta if stopping and score is watched else 0,
                counts=counts,
                higher_is_better=goals[score.name] == "max",
            )
            if score.name in goals
            else score
            for score in scores
        ]
