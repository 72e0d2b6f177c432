"""Implements `import`, which turns another trainer's checkpoint file into the first checkpoints of a run."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.api.run import Run, load
from orchestrator.api.wording import python_api
from orchestrator.console.progress import Display
from orchestrator.startup.preflight import Preflight
from orchestrator.startup.relocation import with_copies
from schemas.config.loading import ConfigSource, load_config
from schemas.config.run import Config
from schemas.config.stage import StageConfig
from schemas.errors import RunError, UsageError
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.checkpoints import VersionId, WorkerInfo
from schemas.records.run import NO_DATASET
from workers.checkpoint.metadata import checkpoint_metadata
from workers.checkpoint.snapshot import blob_contents
from workers.store import CommitConflict
from workers.store.checkpoints import new_nonce
from workers.weights.foreign_checkpoints import ForeignCheckpoint, SavedModel, to_training_state


@python_api
def import_checkpoint(
    file: str | os.PathLike[str],
    config: ConfigSource,
    *,
    stages: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Run:
    """Imports weights, EMA, optimizer state and steps into the config's stages of that library, or into `stages`.

    Nothing is written unless all of them fit. The data are read only if a stage counts in epochs.
    """
    loaded = load_config(config, overrides)
    checkpoint = ForeignCheckpoint(Path(file))
    started = time.time()
    with Display(quiet=quiet, live=False), contextlib.ExitStack() as stack:
        preflight = Preflight(loaded, stages)
        loaded, previous = preflight.config, preflight.previous
        chosen = _models_to_import(checkpoint, preflight, named=bool(stages))
        with preflight.data:
            in_epochs = any(stage.epochs or stage.epochs_per_job for stage in loaded.stages)
            examples = preflight.examples() if in_epochs else dict.fromkeys(preflight.latest, 1)
        plans = preflight.single_worker_plans(examples, threads=0)  # with 0, the first `train` chooses the threads
        if previous:
            plans |= {name: plan for name, plan in previous.plans.items() if preflight.latest.get(name)}
        draft = preflight.new_start_record(plans, previous.dataset if previous else NO_DATASET, "import", "cpu")
        states = {name: to_training_state(chosen[name], StageSpec(draft, name, preflight.code)) for name in chosen}

        preflight.store.create()
        writer = stack.enter_context(preflight.store.writing(states))
        start = preflight.store.add_start(
            with_copies(preflight.store, draft.amended(changes=draft.changes), loaded, preflight.code)
        )
        this_process = WorkerInfo(host=socket.gethostname(), pid=os.getpid(), gpu_ids=[])
        metadata = functools.partial(checkpoint_metadata, precision="fp32", micro_batch_size=None, train_seconds=0)
        for name, (position, snapshot) in states.items():
            identity = VersionId(number=preflight.last_numbers[name] + 1, nonce=new_nonce())
            version = metadata(start, name, identity, None, position, [], started=started, workers=[this_process])
            try:
                preflight.store.stage(name, writer).publish(version, blob_contents(snapshot))
            except CommitConflict:
                raise RunError(f"Another command is training '{name}'. Import into a new `store`.") from None
            logger.info(f"Imported '{name}' at step {position.step:,} of {plans[name].steps:,}.")
            _warn_of_differences(chosen[name], loaded.stage(name), loaded, plans[name].steps)
    return load(loaded)


def _models_to_import(checkpoint: ForeignCheckpoint, preflight: Preflight, *, named: bool) -> dict[str, SavedModel]:
    """Returns the checkpoint's trained models by stage name. A stage's place in its cascade picks its model."""
    config = preflight.config
    library = checkpoint.library
    stages = [stage for stage in map(config.stage, preflight.names) if stage.model.library == library]
    if not stages or (named and len(stages) < len(preflight.names)):
        raise UsageError(f"{checkpoint.path} is {library}'s. Give its stages `model.kind: {library}`.")
    places = {stage.name: len(config.chain(stage.name)) - 1 for stage in stages}
    if len(set(places.values())) < len(places):
        raise UsageError(f"Several of {', '.join(places)} could take the same model. Choose with --stage.")
    if not named and len(stages) < checkpoint.models:
        remedy = "Add a stage for each, or choose with --stage."
        raise UsageError(f"{checkpoint.path} has {checkpoint.models} UNets, and the config {len(stages)}. {remedy}")
    chosen = {}
    for name, place in places.items():
        saved = checkpoint.saved(place) if place < checkpoint.models else None
        if saved is None or not saved.step:
            logger.warning(f"{name}: the checkpoint has not trained it, so it is left out.")
        elif version := preflight.latest[name]:
            raise UsageError(
                f"Stage '{name}' is at step {version.step:,} in {preflight.store.location}, which is left as it is. "
                "Import into a new `store`, or name the other stages with --stage."
            )
        else:
            chosen[name] = saved
    if not chosen:
        raise UsageError(f"{checkpoint.path} has no trained model for these stages. Give a later checkpoint.")
    return chosen


def _warn_of_differences(saved: SavedModel, stage: StageConfig, config: Config, steps: int) -> None:
    def warn(text: str) -> None:
        logger.warning(f"{stage.name}: {text}")

    if saved.optimizer is None:
        warn("the checkpoint has no optimizer state, so Adam starts afresh.")
    else:
        group = saved.optimizer["param_groups"][0]
        theirs = {"lr": group.get("initial_lr", group["lr"]), "betas": tuple(group["betas"]), "eps": group["eps"]}
        for key, value in (theirs | {"weight_decay": group["weight_decay"]}).items():
            if (ours := getattr(stage.optimizer, key)) != value:
                warn(f"it was trained with {key} {value}, and goes on with the config's {ours}.")
    if saved.ema and not stage.ema:
        warn("its EMA is left out, as the stage has `ema: null`.")
    # Lower-casing follows diffusers' IF pipelines, and no trainer that we import from does it.
    if stage.model.reads_text and config.text and config.text.encoder and config.text.lowercase:
        warn(f"{stage.model.library} keeps the case of its captions. Set `text.lowercase: false` to do the same.")
    if saved.step >= steps:
        warn("it has reached its length. Raise `steps` or `epochs` to train on.")
