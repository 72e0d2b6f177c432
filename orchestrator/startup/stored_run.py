"""Finds a stored run's data, encoder, trained stages and chosen weights, for the commands that do not train."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from schemas.config.evaluation import TRAINING_LOSS, unknown_metric
from schemas.config.run import Cascade, Config, DeviceChoice, DeviceKind
from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from schemas.jobs import WorkerConfig
from schemas.log import logger
from schemas.records.checkpoints import Version
from schemas.records.run import Start
from workers.store import RunStore
from workers.store.run_store import INTERACTIVE_RETRY_SECONDS
from workers.store.selection import CheckpointChoice, guide_for

At = str | int | Sequence[str] | Mapping[str, str | int]
Choices = Mapping[str, CheckpointChoice]


def worker_config_of(store: RunStore, start: Start, config: Config | None, device: DeviceKind = "cpu") -> WorkerConfig:
    """Returns a `WorkerConfig` for the run's data. `config` adds their credentials and this machine's cache."""
    known = WorkerConfig.of(config).model_dump(include={"data_options", "cache", "cache_size"}) if config else {}
    return WorkerConfig(
        store=store.location,
        storage_options=store.options,
        retry_for=INTERACTIVE_RETRY_SECONDS,
        device=device,
        prepared=start.config.data.prepared,
        **known,
    )


def chosen_device(asked: DeviceChoice, config: Config | None) -> DeviceChoice:
    """Resolves `auto` to the CPU if the config has `device: cpu`, since torch may be unable to use the GPU."""
    return "cpu" if asked == "auto" and config and config.device == "cpu" else asked


def completed_config(config: Config, store: RunStore) -> tuple[Config, dict[str, Any]]:
    """Adds what the config's pretrained models and the stored run decide. Also returns the run's own defaults."""
    if any(stage.model.pretrained_model or stage.autoencoder for stage in config.stages):
        from orchestrator.startup.pretrained import with_pretrained_models

        config = with_pretrained_models(config, store.trained_stages(config))
    return store.with_recorded_defaults(config)


def trained_stages(store: RunStore, start: Start, asked: Sequence[str] = ()) -> list[str]:
    """Returns the stages in `asked`, or by default all that are trained. Raises if one has no checkpoint."""
    chosen = {start.config.stage(name).name for name in asked}
    trained = [stage.name for stage in start.config.stages if store.stage(stage.name).latest()]
    if not trained or chosen - set(trained):
        which = f"Stage '{min(chosen - set(trained))}' is not" if chosen else f"No stage of {store.location} is"
        raise UsageError(f"{which} trained yet. Run `cascade train` first.")
    return [name for name in trained if name in chosen or not chosen]


def checkpoint_choices(config: Cascade, at: At, *, raw: bool, average: int) -> Choices:
    """Parses `--at`, `--raw` and `--average`, which choose the weights of each stage."""
    if average < 1:
        raise UsageError(f"--average: should be 1 or more, not {average}.")
    if isinstance(at, Mapping):
        at = [f"{stage}={value}" for stage, value in at.items()]
    named = {}
    for item in [str(at)] if isinstance(at, str | int) else at:
        stage, value = match.groups() if (match := re.fullmatch(r"([\w.-]+)=(.*)", item)) else ("", item)
        # A custom stage may define metrics of its own, so their names cannot be checked here.
        checked = not any(s.model.runs_user_code for s in ([config.stage(stage)] if stage else config.stages))
        named[stage and config.stage(stage).name] = _parse_choice(value, raw, average, checked=checked)
    usual = named.get("") or CheckpointChoice(raw=raw, average=average)
    return {stage.name: named.get(stage.name, usual) for stage in config.stages}


def _parse_choice(value: str, raw: bool, average: int, *, checked: bool) -> CheckpointChoice:
    kind, _, metric = value.partition(":")
    if re.fullmatch(r"[0-9][0-9,_]{0,20}", value):
        return CheckpointChoice(step=int(re.sub("[,_]", "", value)), raw=raw, average=average)
    if value == "latest":
        return CheckpointChoice(raw=raw, average=average)
    if kind != "best":
        remedy = "Write latest, best, best:METRIC or a step, after STAGE= or not."
        raise UsageError(f"--at: '{value}' is not understood. {remedy}")
    if metric and checked and (problem := unknown_metric(metric, [TRAINING_LOSS])):
        raise UsageError(f"--at: {problem}")
    return CheckpointChoice(best=metric, raw=raw, average=average)


def warn_of_unrecorded_sampling(stage: StageConfig, config: Config | None) -> None:
    """Sampling follows the settings that the run recorded, so an edit of the config alone would go unnoticed."""
    edited = next((each.sampling for each in (config.stages if config else []) if each.name == stage.name), None)
    for key in sorted(edited.model_fields_set) if edited else []:
        if (recorded := getattr(stage.sampling, key)) != getattr(edited, key):
            logger.warning(
                f"'{stage.name}' uses `sampling.{key}: {recorded}`, as the run recorded it. To record the config's "
                "value, run `cascade train` once more, which takes no steps on a finished run."
            )


def check_guide(store: RunStore, stage: StageConfig, chosen: Sequence[Version], asked: float | None = None) -> None:
    """Says so if autoguidance lacks an early checkpoint. That is an error only if a command has `asked` for it."""
    weight = stage.sampling.autoguidance if asked is None else asked
    if weight == 1 or (version := chosen[0] if chosen else store.stage(stage.name).latest()) is None:
        return
    if weight < 1:
        logger.warning(f"An autoguidance of {weight:g} pulls '{stage.name}' towards its early checkpoint. 1 is off.")
    if stage.model.backbone is None:
        logger.warning(f"'{stage.name}' is not the built-in model, so it has no autoguidance.")
    elif guide_for(store.stage(stage.name), version.step) is None:
        problem = f"'{stage.name}' has kept no checkpoint from the first half of its {version.step:,} steps"
        if asked is not None:
            remedy = "Choose a later checkpoint, or" if stage.keep.guide else "Set `keep.guide: true`, and"
            raise UsageError(f"autoguidance: {problem}, to serve as the guide. {remedy} train on.")
        logger.warning(f"{problem}, so it goes without autoguidance.")
