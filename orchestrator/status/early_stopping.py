"""Derives early stopping from the stored scores and the config alone, so more patience lets a run go on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from orchestrator.console.text import counted
from orchestrator.scheduler import EarlyStopGate
from schemas.config.evaluation import CASCADE_PREFIX, kind_of_score
from schemas.config.run import Cascade
from schemas.records.checkpoints import Version
from schemas.records.run import StagePlan, rounds_before
from schemas.records.scores import Evaluation
from workers.store import RunStore
from workers.store.scores import latest_evaluation


@dataclass(frozen=True)
class EarlyStop:
    """A decision to stop `stage`, or the whole run, after the evaluation at `step`."""

    stage: str
    step: int
    whole_run: bool
    reason: str


def early_stop_after(config: Cascade, evaluation: Evaluation) -> EarlyStop | None:
    stopping = config.stage(evaluation.stage).early_stopping
    if stopping is None or (standing := evaluation.out_of_patience(stopping)) is None:
        return None
    margin = f" by more than {stopping.min_delta:g}" if stopping.min_delta else ""
    reason = (
        f"the {stopping.metric} of '{evaluation.stage}' has not improved{margin} for "
        f"{counted(standing.waited, 'evaluation')}, and was best at step {standing.best_step:,} "
        f"({standing.best_value:.4g})"
    )
    return EarlyStop(evaluation.stage, evaluation.step, stopping.stops == "run", reason)


def stored_early_stops(store: RunStore, config: Cascade, latest: Mapping[str, Version | None]) -> list[EarlyStop]:
    evaluations = (
        latest_evaluation(store.stage(stage.name), latest[stage.name], kind_of_score(stage.early_stopping.metric))
        for stage in config.stages
        if stage.early_stopping
    )
    return list(filter(None, (early_stop_after(config, evaluation) for evaluation in filter(None, evaluations))))


def early_stop_steps(
    config: Cascade, plans: Mapping[str, StagePlan], early_stops: Iterable[EarlyStop]
) -> dict[str, tuple[int, EarlyStop]]:
    """Returns the last step of each stage that is cut short. A stop of the run ends all with the same round."""
    ends: dict[str, tuple[int, EarlyStop]] = {}
    for early_stop in early_stops:
        round_ = rounds_before(config, plans, early_stop.stage) + plans[early_stop.stage].rounds_done(early_stop.step)
        for name in plans if early_stop.whole_run else [early_stop.stage]:
            step = early_stop.step
            if name != early_stop.stage:
                step = plans[name].end_of_round(max(round_ - rounds_before(config, plans, name), 0))
            if step < (ends[name][0] if name in ends else plans[name].steps):
                ends[name] = step, early_stop
    return ends


def early_stop_gate(config: Cascade, name: str) -> EarlyStopGate | None:
    """Returns who waits for the stage's scores. A cascade's score needs that even if it only decides `keep.best`."""
    stage = config.stage(name)
    stopping = stage.early_stopping
    metrics = [metric for metric in stage.deciding_metrics().values() if metric.startswith(CASCADE_PREFIX)]
    sources = [source.name for source in config.chain(name)[:-1]] if metrics else []
    if stopping:
        metrics.append(stopping.metric)
    if not metrics or config.evaluation is None:
        return None
    stops_run = stopping is not None and stopping.stops == "run"
    followers = [other.name for other in config.stages] if stops_run else [*sources, name]
    return EarlyStopGate(set(map(kind_of_score, metrics)), followers, sources)
