"""Opens a run's data at startup, and checks how they have changed since the last start."""

import math
from collections.abc import Mapping
from pathlib import Path

from orchestrator.startup.stored_run import worker_config_of
from schemas.config.run import Cascade, Config
from schemas.errors import StoreError, UsageError
from schemas.jobs import WorkerConfig
from schemas.records.checkpoints import Version
from schemas.records.prepared import Dataset
from schemas.records.run import Encoders, Start
from workers.data.overlap import StageImages
from workers.data.preparation.plan import DataPlan
from workers.io.credentials import credential_variables
from workers.store import RunStore
from workers.store.prepared import DamagedData, PreparedStore


def epoch_offsets(
    store: RunStore, previous: Start, latest: Mapping[str, Version | None], examples: Mapping[str, int]
) -> dict[str, int]:
    """Returns each stage's `epoch_offset`, such that removing images adds no epochs to those it has done."""
    dataset = store.prepared.dataset(previous.dataset)
    counts = (dataset.examples() if dataset else {}) | previous.own_examples
    offsets = {name: plan.epoch_offset for name, plan in previous.plans.items()}
    for name, version in latest.items():
        if version and examples[name] < counts.get(name, 0):
            done = max(version.cursor - offsets[name], 0) * examples[name] / counts[name]
            offsets[name] = version.cursor - math.ceil(done)
    return offsets


def stages_with_other_data(
    store: RunStore, config: Config, previous: Start, dataset: Dataset, place: PreparedStore
) -> list[str]:
    """Returns the trained stages whose images have all been replaced, which is refused without `allow_new_data`."""
    # Data that the last start used were checked or allowed then.
    unchecked = [name for name in dataset.training if previous.dataset != dataset.id or name not in previous.plans]
    replaced = [name for name in unchecked if not _was_trained_on(store, config, name, dataset, place)]
    if replaced and not config.allow_new_data:
        raise UsageError(
            f"data.path: the images in {' and '.join(_paths(dataset, replaced[0]))} are not those that stage "
            f"'{replaced[0]}' of {store.location} was trained on. For a new model, choose another `store`; `init_from` "
            "starts it from these weights. To go on training this one on the new images, add --set allow_new_data=true."
        )
    return replaced


def _paths(dataset: Dataset, stage: str) -> list[str]:
    return sorted({dataset.parts[chosen.part].path for chosen in dataset.training[stage]})


def _was_trained_on(store: RunStore, config: Config, name: str, dataset: Dataset, place: PreparedStore) -> bool:
    version = store.stage(name).latest()
    trained = store.start(version.start) if version else None
    before = store.prepared.dataset(trained.dataset) if trained else None
    if trained is None or before is None or name not in before.training or before.has_examples_of(dataset, name):
        return True
    try:
        old_place = PreparedStore.of(worker_config_of(store, trained, config))
        return StageImages(old_place, before, name).overlap(StageImages(place, dataset, name))
    except (DamagedData, StoreError):  # the earlier pixels are gone, so only the paths can be compared
        return not set(_paths(before, name)).isdisjoint(_paths(dataset, name))


def resolve_encoders(config: Config, previous: Start | None) -> Encoders:
    if config.text is None:
        return Encoders(None)
    from workers.encoders.resolve import resolve_encoder

    known = previous.encoders if previous else Encoders(None)
    own = {
        stage.name: resolve_encoder(stage.text, known.own.get(stage.name), f"stages.{stage.name}.text")
        for stage in config.stages
        if stage.text
    }
    if own and not any(stage.may_use_text_encoder and not stage.has_own_text for stage in config.stages):
        return Encoders(next(iter(own.values())), own)
    return Encoders(resolve_encoder(config.text, known.main), own)


def model_paths(config: Cascade, encoders: Encoders) -> list[tuple[str, str]]:
    """Returns the folders of the pretrained models that workers load, with their config keys."""
    paths = [("text.encoder", encoder.source) for encoder in encoders.distinct()]
    for stage in config.stages:
        sections = {"model.pretrained": stage.model.pretrained_model, "autoencoder": stage.autoencoder}
        paths += [(f"stages.{stage.name}.{key}", each.pretrained) for key, each in sections.items() if each]
    return [(key, path) for key, path in paths if Path(path).is_absolute()]


def open_data_plan(config: Config, encoders: Encoders, previous: Start | None, limit: int | None = None) -> DataPlan:
    # Preparation tasks on other machines need this machine's credentials.
    credentials = credential_variables(also=config.cluster.secrets)
    worker_config = WorkerConfig.of(config).model_copy(update={"credentials": credentials})
    return DataPlan(config.cascade(), worker_config, encoders, previous, limit=limit)
