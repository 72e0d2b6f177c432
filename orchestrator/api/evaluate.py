"""Implements `eval`, which measures stored weights on this machine."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from orchestrator.backends.local_executor import LocalExecutors
from orchestrator.console.progress import Display
from orchestrator.console.text import counted
from orchestrator.startup.relocation import relocated_start
from orchestrator.startup.stored_run import (
    Choices,
    chosen_device,
    trained_stages,
    worker_config_of,
)
from orchestrator.startup.user_code import trusted_code
from orchestrator.status.scores import StageScore, stage_scores
from schemas.config.data import Source
from schemas.config.diffusion import TIMESTEPS
from schemas.config.evaluation import CLIP_SCORE, INCEPTION, TRAINING_SET, EvaluationConfig
from schemas.config.loading import locate
from schemas.config.run import Cascade, Config, DeviceChoice
from schemas.errors import UsageError, suggest
from schemas.jobs import StageSpec, WorkerConfig
from schemas.log import logger
from schemas.records.run import Start
from schemas.urls import secrets_in_urls
from workers.data.preparation.plan import DataPlan
from workers.data.preparation.prepare import prepare
from workers.data.sources.scan import Reading
from workers.store import RunStore

_TEST_SET = "test"


@dataclass(frozen=True)
class EvalRequest:
    """The options of `Run.evaluate`, which describes them."""

    stages: Sequence[str]
    on: str | None
    data: str | os.PathLike[str] | None
    settings: Mapping[str, Any]
    """These keys replace those of the run's `evaluation` section."""
    guidance: Sequence[float]
    noise_levels: Sequence[int]
    device: DeviceChoice
    trust_code: bool

    def points(self, *, upsamples: bool) -> list[dict[str, float]]:
        """Returns every combination of the sampling settings that are swept."""
        axes = {"guidance": self.guidance, "noise_level": self.noise_levels if upsamples else ()}
        axes = {key: list(dict.fromkeys(values)) for key, values in axes.items() if values}
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def evaluate(
    store: RunStore, config: Config | None, request: EvalRequest, weights: Choices, display: Display
) -> Iterator[StageScore]:
    """Yields each score as soon as it is measured."""
    config = config and store.with_recorded_defaults(config)[0]
    start = relocated_start(store, config)
    code = trusted_code(store, start, config, trust_code=request.trust_code)
    names = trained_stages(store, start, request.stages)
    settings = _settings(start, config, request)
    _check_sweep(start, names, request, settings)
    weights = {name: choice for name, choice in weights.items() if store.stage(name).latest()}
    for stage in {stage.name: stage for name in names for stage in start.config.chain(name)}.values():
        if stage.name in names or (settings.metrics and stage.name in weights):
            weights[stage.name].versions(store.stage(stage.name), stage)

    import torch

    from workers.evaluation.context import EvalContext
    from workers.evaluation.features import FeatureNetwork
    from workers.evaluation.measurement import sweep
    from workers.jobs.loaders import LoaderCache
    from workers.runtime.devices import local_device_kind

    worker_config = worker_config_of(store, start, config, local_device_kind(chosen_device(request.device, config)))
    device = torch.device(worker_config.device)
    network = functools.lru_cache(2)(FeatureNetwork)
    if set(settings.metrics) - {CLIP_SCORE}:
        network(settings.network)
    dataset = store.prepared.dataset(start.dataset)
    has_own_test = dataset is not None and any(_TEST_SET in sets for sets in dataset.held_out.values())
    on = request.on
    label = None
    own_data = [name for name in names if start.config.stage(name).dataset]
    if request.data is not None and own_data:
        raise UsageError(f"--data: '{own_data[0]}' has a `dataset`. Name a set of its `dataset.validation` with --on.")
    if request.data is not None or (on == _TEST_SET and not has_own_test and not own_data):
        start = _with_test_data(start, worker_config, request, display)
        on = TRAINING_SET
        label = _TEST_SET if request.data is None else os.fspath(request.data)
    settings = settings.model_copy(update={"reference": on or settings.reference})

    with contextlib.closing(LoaderCache(worker_config, device)) as loader_cache:
        for name in names:
            spec = StageSpec(start, name, code)
            examples = functools.cache(functools.partial(loader_cache.eval_set, spec))
            context = EvalContext(store, spec, settings, examples, weights, device)
            sets = [on] if on else loader_cache.validation_sets(spec)
            points = request.points(upsamples=start.config.stage(name).is_upsampler)
            for step, sampling, scores in sweep(context, sets, points, network):
                for score in stage_scores(name, step, scores):
                    yield score.model_copy(update={"sampling": sampling, "data": label or score.data})


def _settings(start: Start, config: Config | None, request: EvalRequest) -> EvaluationConfig:
    given = {key: value for key, value in request.settings.items() if value is not None}
    if (network := given.get("network", INCEPTION)) != INCEPTION and os.path.exists(network):  # noqa: PTH110
        given["network"] = locate(os.fspath(network), Path.cwd())
    usual = (config.evaluation if config else start.config.evaluation) or EvaluationConfig()
    try:
        settings = EvaluationConfig(**usual.model_dump() | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{first['loc'][0]}: {first['msg']}, not {first['input']!r}.") from None
    if not settings.metrics and given.keys() & {"samples", "network"}:
        raise UsageError("--samples and --network are for the scores of samples. Add --metric fid.")
    return settings


def _check_sweep(start: Start, names: Sequence[str], request: EvalRequest, settings: EvaluationConfig) -> None:
    if request.device not in get_args(DeviceChoice):
        raise UsageError(f"device: there is no '{request.device}'. {suggest(request.device, get_args(DeviceChoice))}")
    if request.data is not None and secrets_in_urls(os.fspath(request.data)):
        raise UsageError("--data: may hold a password or token. Give that in the config's `data.storage_options`.")
    if request.on is not None and request.data is not None:
        raise UsageError("Give either --on or --data, not both.")
    if not all(0 <= value < math.inf for value in request.guidance):
        raise UsageError(f"--guidance: should be 0 or more, not {list(request.guidance)}.")
    upsamplers = [stage for stage in map(start.config.stage, names) if stage.is_upsampler]
    highest = min((stage.diffusion.max_noise_level for stage in upsamplers), default=TIMESTEPS)
    if request.noise_levels and not upsamplers:
        raise UsageError("--noise-level is for upsamplers, and none is evaluated. Leave it out.")
    if not all(0 <= level <= highest for level in request.noise_levels):
        raise UsageError(f"--noise-level: should be from 0 to {highest}, the highest that it was trained with.")
    if CLIP_SCORE in settings.metrics and not (start.encoder and start.encoder.source):
        raise UsageError(f"--metric: {CLIP_SCORE} needs captions, and this run has none. Leave it out.")
    if request.guidance and not (start.encoder and (settings.metrics or upsamplers)):
        remedy = "Add --metric fid." if start.encoder else "This run has no text, so leave it out."
        raise UsageError(f"--guidance: would change no score. {remedy}")


def _with_test_data(start: Start, worker_config: WorkerConfig, request: EvalRequest, display: Display) -> Start:
    """Prepares the test images, and returns a copy of `start` whose training set they are."""
    config: dict[str, Any] = start.config.model_dump() | {"evaluation": None, "preview": None}
    for stage in config["stages"]:
        stage |= {"early_stopping": None, "keep": {}, "curriculum": []}
        own = stage["data"] and {key: value for key, value in stage["data"].items() if key != "validation"}
        stage["data"] = own if request.data is None else None
    config["data"] |= {"validation": 0}
    if request.data is not None:
        source = Source(path=locate(os.fspath(request.data), Path.cwd())).under(start.config.data)
        config["data"] |= source.model_dump() | {"sources": [], "layout": "auto"}
    cascade = Cascade.model_validate(config)
    reading: Reading = "test" if request.data is None else "whole"
    with DataPlan(cascade, worker_config, start.encoders, start, reading) as data_plan:
        if (dataset := data_plan.prepared) is None:
            logger.info("Preparing the test images")
            executors = LocalExecutors(worker_config.device, in_process="memory://" in worker_config.store)
            dataset = prepare(data_plan, executors, display.preparing).dataset
            display.clear()
    for part in dataset.parts:
        for item in part.skipped:
            images = counted(item.count, "image")
            logger.warning(f"Skipped {images} of {part.path} ({item.reason}), such as {item.example}.")
    return start.model_copy(update={"config": cascade, "dataset": dataset.id})
