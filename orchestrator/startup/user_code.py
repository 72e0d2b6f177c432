"""Inspects the user's code before training, and decides which code a stored run may execute."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from orchestrator.startup.objects import check_models_for_sampling
from schemas.config.code import Code, LiveTarget, Plugin
from schemas.config.evaluation import metric_name, unknown_metric
from schemas.config.fields import given_keys
from schemas.config.messages import explain
from schemas.config.run import Config
from schemas.errors import UsageError, some
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.run import Start
from workers.store import RunStore
from workers.user_code import code_of, gather

if TYPE_CHECKING:
    from workers.stages.base import Stage


def with_inherited_models(config: Config, code: Code, training: Sequence[str], store: RunStore) -> Config:
    """Returns the config with `model.inherited` set for each subclass of the built-in stage.

    That gives such a stage the built-in defaults and checks. Only its code can tell, so loading a config does not.
    """
    if not any(stage.model.runs_user_code for stage in config.stages):
        return config
    raw = given_keys(config)
    previous = store.latest_start()
    for stage, section in zip(config.stages, raw["stages"], strict=True):
        if not stage.model.runs_user_code:
            continue
        recorded = store.recorded_stage(stage.name, previous) if previous else None
        inherited = getattr(recorded and recorded.model, "inherited", None)
        # A stage that was trained without the built-in defaults must continue without them.
        keeps_its_own = inherited is None and store.stage(stage.name).latest()
        if recorded is None or (stage.name in training and not keeps_its_own):
            from workers.stages.build import construct_stage

            inherited = construct_stage(stage, config.seed, code).inherited()
        section["model"].pop("inherited", None)
        if inherited:
            section["model"]["inherited"] = given_keys(inherited)
    if raw == given_keys(config):
        return config
    try:
        return Config.model_validate(raw)
    except ValidationError as error:
        raise UsageError(explain(error, raw)) from None


@dataclass
class CodeInfo:
    """The facts about each stage that only its own code and its dataset's can tell."""

    own_examples: dict[str, int] = field(default_factory=dict)
    fingerprints: dict[str, dict[str, str]] = field(default_factory=dict)
    without_samples: list[str] = field(default_factory=list)
    fixed_keys: dict[str, Sequence[str]] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)


def inspect_code(specs: Sequence[StageSpec], training: Sequence[str], previous: Start | None) -> CodeInfo:
    """Creates each stage and dataset, but no model. A stage that another command trains is taken as recorded."""
    info = CodeInfo()
    for spec in specs:
        name, config = spec.name, spec.config
        known = previous and name in previous.plans and (name in previous.own_examples) == bool(config.dataset)
        if previous and known and name not in training:
            if config.dataset:
                info.own_examples[name] = previous.own_examples[name]
            if name in previous.fingerprints:
                info.fingerprints[name] = previous.fingerprints[name]
            if name in previous.without_samples:
                info.without_samples.append(name)
        elif config.plugins() or config.model.library:  # the built-in stage is not worth importing torch for
            _inspect_stage(spec, info)
    return info


def _inspect_stage(spec: StageSpec, info: CodeInfo) -> None:
    from workers.data.fingerprint import fingerprint
    from workers.data.user_dataset import DatasetStream, check_captions, dataset_rows, open_dataset
    from workers.stages.base import HOOKS, Callback
    from workers.stages.build import make_callbacks, make_stage

    name, config = spec.name, spec.config
    stage = make_stage(spec)
    for callback in make_callbacks(spec):
        if all(getattr(getattr(callback, hook), "__func__", None) is getattr(Callback, hook) for hook in HOOKS):
            logger.warning(
                f"The callback {type(callback).__name__} is never called. Give it one of {', '.join(HOOKS)}."
            )
    info.fixed_keys[name] = stage.fixed_keys
    if not stage.defines("sample"):
        info.without_samples.append(name)
    for key, metric in config.deciding_metrics().items():
        if problem := unknown_metric(metric, stage.goals):
            raise UsageError(f"stages.{name}.{key}: {problem} A score of `validate` needs an entry in `goals`.")
        if not _measures(stage, metric_name(metric)):
            raise UsageError(f"stages.{name}.{key}: its model gives no {metric}. Name one of its `goals`.")
    if config.dataset:
        dataset = open_dataset(spec)
        info.own_examples[name] = len(dataset)
        check_captions(dataset, spec)
        for phase in range(len(config.curriculum)):
            dataset_rows(dataset, config, phase)
        for held_out in config.dataset.validation:
            open_dataset(spec, held_out)
        for each in config.dataset.sets_of_objects:
            given = open_dataset(spec, each)
            info.fingerprints.setdefault(name, {})[each] = fingerprint(
                DatasetStream(given, spec, fixed=True), len(given)
            )


def _measures(stage: "Stage", name: str) -> bool:
    if name in stage.goals:
        return True
    if name == "validation_loss":
        return any(map(stage.defines, ("loss", "validate", "denoising_errors")))
    needed = "denoising_errors" if name == "caption_gap" else "sample"
    return stage.defines(needed) and stage.context.config.has_image_batches


def trusted_code(store: RunStore, start: Start, config: Config | None, *, trust_code: bool) -> Code:
    """Returns the code that the user's own config names. What a stored start names is added only with `trust_code`."""
    if config and config.shipped_code:
        return code_of(config)
    if config:
        check_models_for_sampling(start.config, config)
    stored = {key: plugin for key, plugin in start.config.plugins().items() if ".callbacks[" not in key}
    own = {key: plugin for key, plugin in (config.plugins() if config else {}).items() if key in stored}
    return stored_code(store, start, stored | own) if trust_code else gather(own)


def stored_code(store: RunStore, start: Start, plugins: Mapping[str, Plugin]) -> Code:
    """Gathers the code of a stored run. Where a recorded target's file is gone, the store's copy stands in for it."""
    copy = (start.code_copy and store.copies.code(start.code_copy)) or Code()
    recorded = {key: plugin.target for key, plugin in start.config.plugins().items()}
    copied = {}
    for key, (module, name) in copy.targets.items():
        plugin = plugins.get(key)
        if not plugin or isinstance(plugin.target, LiveTarget) or plugin.target != recorded.get(key):
            continue
        file = plugin.target.rpartition(":")[0]
        if module in copy.modules and not Path(file if file.endswith(".py") else copy.modules[module].path).is_file():
            copied[key] = (module, name)
    code = gather({key: plugin for key, plugin in plugins.items() if key not in copied})
    if copied:
        gone = some(sorted({copy.modules[module].path for module, _ in copied.values()}))
        logger.info(f"Using the store's copy of {gone}.")
        code.targets |= copied
        code.modules = copy.modules | code.modules
    return code
