"""The evaluation job: a team measures one published version, and its leader stores the scores."""

import functools
import time
from collections.abc import Callable
from typing import Any

from schemas.errors import RunError, Stopped
from schemas.evaluation import HIGHER_IS_BETTER, RANKED
from schemas.events import Failure
from schemas.jobs import EvaluateJob
from schemas.scores import Evaluation, Score, find_score
from workers.evaluation.bench import Bench
from workers.evaluation.features import FeatureNetwork
from workers.evaluation.measurement import Measurement
from workers.failures import describe_failure, machine_fault
from workers.models.stages import make_stage
from workers.store import RunStore
from workers.store.choice import WeightChoice
from workers.store.scores import MOST_ATTEMPTS, latest_evaluation
from workers.training.feeding import Feeding
from workers.training.team import Team

_MOST_WORKERS = 16  # each reads the weights from the store


class Evaluator:
    def __init__(self, store: RunStore, team: Team, feeding: Feeding, before_pass: Callable[[], None]) -> None:
        self._store, self._team, self._feeding, self._before_pass = store, team, feeding, before_pass
        self._network = functools.lru_cache(1)(FeatureNetwork)

    def run(self, job: EvaluateJob) -> Evaluation | None:
        """All workers reach each collective, whatever fails. Only the leader returns a result, or raises."""
        team, started, workers = self._team, time.time(), min(self._team.size, _MOST_WORKERS)
        earlier = team.announce(self._attempt(self._begin, job) if team.leads else None)
        outcome = earlier
        if isinstance(earlier, dict):
            outcome = self._attempt(self._measure, job, earlier, workers) if team.rank < workers else (None, None)
        measurement, share = outcome if isinstance(outcome, tuple) else (None, outcome)
        shares, infos = zip(*team.gather((share, team.info))[:workers], strict=True)
        if not team.leads:
            return None
        for share in shares:
            if isinstance(share, Stopped | Failure):
                raise share if isinstance(share, Stopped) else RunError(share.message)
        assert measurement is not None
        evaluation = Evaluation(
            stage=job.version.stage,
            version=job.version.id,
            step=job.version.step,
            kind=job.kind,
            scores=self._ranked(job, measurement.scores(shares)),
            inputs=measurement.inputs(shares),
            start=job.start.number,
            started=started,
            finished=time.time(),
            workers=list(infos),
        )
        return self._store.stage(evaluation.stage).add_evaluation(evaluation)

    def _attempt(self, step: Callable[..., Any], job: EvaluateJob, *arguments: Any) -> Any:
        try:
            return step(job, *arguments)
        except Stopped:
            return Stopped()
        except Exception as error:
            if machine_fault(error):
                raise
            return describe_failure(error, job)

    def _begin(self, job: EvaluateJob) -> dict[str, WeightChoice]:
        """Pins the stages before it. They may publish meanwhile, and every worker must use the same versions."""
        if (
            self._store.stage(job.version.stage).note_attempt(job.version.id, job.kind, job.start.number)
            > MOST_ATTEMPTS
        ):
            raise RunError(
                f"{MOST_ATTEMPTS} starts have not finished it. If it outlasts a start, lower `evaluation.samples`. "
                "`cascade eval` can make up for it."
            )
        chain = job.start.config.chain(job.version.stage)[:-1] if job.kind == "quality" else []
        latest = filter(None, (self._store.stage(stage.name).latest() for stage in chain))
        return {version.stage: WeightChoice(version) for version in latest}

    def _measure(self, job: EvaluateJob, earlier: dict[str, WeightChoice], workers: int) -> tuple[Measurement, Any]:
        start, name = job.start, job.version.stage
        assert start.config.evaluation is not None
        bench = Bench(
            self._store,
            start,
            name,
            start.config.evaluation,
            functools.partial(self._feeding.fixed_examples, start, name),
            earlier | {name: WeightChoice(job.version)},
            self._team.device,
            self._before_pass,
            rank=self._team.rank,
            workers=workers,
        )
        measurement = Measurement(bench, job.kind, self._feeding.validation_sets(start, name), self._network)
        return measurement, measurement.share(bench.load(name))

    def _ranked(self, job: EvaluateJob, scores: list[Score]) -> list[Score]:
        stage, version = self._store.stage(job.version.stage), job.version
        before = latest_evaluation(stage, stage.parent_of(version), job.kind)
        stopping = job.start.config.stage(version.stage).early_stopping
        watched = find_score(scores, stopping.metric) if stopping else None
        # A last round between two intervals would not have been evaluated with more `steps`.
        intervals = job.start.config.evaluation.intervals() if job.start.config.evaluation else {}
        counts = (version.round or 0) % intervals.get(job.kind, 1) == 0
        goals = {name: "max" if name in HIGHER_IS_BETTER else "min" for name in RANKED}
        goals |= make_stage(job.start, version.stage).goals
        return [
            score.ranked(
                version.id,
                version.step,
                find_score(before.scores, f"{score.name}/{score.data}") if before else None,
                stopping.min_delta if stopping and score is watched else 0,
                counts=counts,
                higher_is_better=goals[score.name] == "max",
            )
            if score.name in goals
            else score
            for score in scores
        ]
