"""Checks the Python objects of a config against those that a run was trained with, which it does not store."""

from collections.abc import Mapping

from schemas.config.code import is_instance
from schemas.config.evaluation import TRAINING_SET
from schemas.config.run import Cascade, Config
from schemas.errors import UsageError
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.run import Start
from workers.store import RunStore
from workers.store.selection import CheckpointChoice

Fingerprints = Mapping[str, Mapping[str, str]]


def _other_model(recorded: Cascade, config: Cascade, name: str) -> tuple[str, str] | None:
    """Returns the old and the new description, if the stage is now given another model object."""
    if all(stage.name != name for stage in recorded.stages):
        return None
    old, new = (each.stage(name).model.plugin for each in (recorded, config))
    if not (old and new and is_instance(new.target)):
        return None
    was, now = (plugin.target.rpartition(":")[2] for plugin in (old, new))
    return (was, now) if was != now else None


def check_weights_fit(store: RunStore, spec: StageSpec, trained: Start) -> None:
    """Refuses another model object that cannot take the stage's weights, before the run records it."""
    if _other_model(trained.config, spec.start.config, spec.name):
        from workers.stages.build import BuiltStage, WeightsDoNotFit
        from workers.weights.load import read_weights

        try:
            BuiltStage(spec, read_weights(store.stage(spec.name), spec.config, CheckpointChoice(raw=True))[1])
        except WeightsDoNotFit as error:
            raise UsageError(f"{error} Put the model back as it was, or train anew under another `store`.") from None


def check_models_for_sampling(recorded: Cascade, config: Cascade) -> None:
    """The object brings everything but the weights, so another one would silently draw other images."""
    for stage in config.stages:
        if (change := _other_model(recorded, config, stage.name)) is None:
            continue
        was, now = (each.stage(stage.name).model.model_dump().get("options") for each in (recorded, config))
        if stage.model.library and was != now:
            raise UsageError(f"stages.{stage.name}.model: has {now}, and was trained with {was}. Create it as it was.")
        logger.warning(f"'{stage.name}' was trained as {change[0]}, and is now given as {change[1]}.")


def dataset_changes(previous: Start, now: Fingerprints, config: Config, trained: Mapping[str, object]) -> list[str]:
    """Describes the dataset objects that have other examples. Refuses a new split, which would leak held-out ones."""
    changes = []
    for name, sets in now.items():
        before = previous.fingerprints.get(name, {})
        changed = [each for each in sets if before.get(each, sets[each]) != sets[each]]
        if TRAINING_SET in changed and len(changed) > 1 and trained.get(name) and not config.allow_new_data:
            raise UsageError(
                f"stages.{name}.dataset: its training and validation examples have both changed, as those of an "
                "unseeded `random_split` do, so it might be validated on what it has trained on. Seed the split, or "
                "use another `store`. If the change is meant, add --set allow_new_data=true."
            )
        changes += [f"the examples of the set '{each}' of '{name}'" for each in changed]
    return changes
