"""Implements `verify`, `gc` and `rollback`."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from orchestrator.startup.config_diff import describe_changes
from orchestrator.startup.relocation import with_relocated_data
from orchestrator.startup.stored_run import worker_config_of
from schemas.config.run import Cascade, Config
from schemas.config.stage import StageConfig
from schemas.errors import CascadeError, UsageError
from schemas.records.checkpoints import Version, VersionId
from workers.store import DamagedCheckpoint, RunStore, StageStore
from workers.store.checkpoints import roll_back
from workers.store.prepared import PreparedStore
from workers.store.retention import collect_garbage, still_needed
from workers.store.scores import best_to_keep
from workers.store.selection import describe_kept, kept_at_step
from workers.store.verification import Verification, verify_run


@dataclass(frozen=True)
class Collected:
    """What `gc` has deleted, or would delete in a dry run."""

    versions: dict[str, list[int]]
    """For each stage, the numbers of the checkpoints that lost their weights. Their records and metrics stay."""
    bytes: int
    """The size of those weights."""
    leftovers: int
    """The number of uploads and temporary files left by writers that lost a commit conflict or were killed."""


def verify(store: RunStore, config: Config | None) -> Verification:
    from workers.data.prepared_data import verify_data

    start = store.current_start()
    result = verify_run(store)
    if not start.config.data.prepared:
        verify_data(store.prepared, start.dataset, result)
        return result
    # Shared data are no part of the store, which is whole without them.
    start = with_relocated_data(store, start, config)
    try:
        place = PreparedStore.of(worker_config_of(store, start, config))
        absence = None if place.holds(start.dataset) else "which are not there"
    except CascadeError as error:
        absence = f"which cannot be read from here: {str(error).rstrip('.')}"
    if absence:
        result.unchecked.append(f"the shared prepared data in {start.config.data.prepared}, {absence}")
    else:
        verify_data(place, start.dataset, result)
    return result


def collect(store: RunStore, config: Config | None, *, dry_run: bool) -> Collected:
    """Deletes what `keep` does not spare. New `keep` settings in `config` are recorded, since `verify` uses them."""
    start = store.current_start()
    keeps = {stage.name: stage.keep for stage in store.with_recorded_defaults(config)[0].stages} if config else {}
    stages = [stage.model_copy(update={"keep": keeps.get(stage.name, stage.keep)}) for stage in start.config.stages]
    updated = start.config.model_copy(update={"stages": stages})
    try:
        Cascade.model_validate(updated.model_dump())
    except ValidationError:
        raise UsageError("keep.best: the run has not measured this metric. Train with this config first.") from None
    versions = {}
    size = 0
    leftovers = store.remove_leftovers(dry_run=dry_run)
    for stage in stages:
        needed = still_needed(store, start, stage.name)
        garbage = collect_garbage(store.stage(stage.name), stage.keep, needed, dry_run=dry_run)
        retired = [item.version for item in garbage if item.version]
        versions[stage.name] = [version.number for version in retired]
        size += sum(file.size for version in retired for file in version.files.values())
        leftovers += len(garbage) - len(retired)
    changes = describe_changes(start.config, updated)
    if not dry_run and (changes or start.pinned.keys() & versions.keys()):
        pinned = {name: number for name, number in start.pinned.items() if name not in versions}
        store.add_start(start.amended(config=updated, changes=changes, pinned=pinned))
    return Collected(versions, size, leftovers)


def roll_back_stages(store: RunStore, names: Sequence[str], version: int | None, step: int | None) -> list[Version]:
    """Rolls the stages back. Every target checkpoint is found and checked before any stage is changed."""
    config = store.current_start().config
    if version is not None and step is not None:
        raise UsageError("Give either --version or --step to roll back to, not both.")
    if not names and version is None and step is None and len(config.stages) > 1:
        raise UsageError("Say what to roll back: --stage NAME to go back one checkpoint, or --version or --step.")
    chosen = [config.stage(name) for name in dict.fromkeys(names)] or config.stages
    with store.writing(stage.name for stage in chosen) as writer:
        stages = [store.stage(stage.name, writer) for stage in chosen]
        targets = [_rollback_target(stage, version, step) for stage in stages]
        return [
            roll_back(stage, target, _checkpoints_to_spare(stage, settings))
            for stage, settings, target in zip(stages, chosen, targets, strict=True)
        ]


def _checkpoints_to_spare(stage: StageStore, settings: StageConfig) -> list[VersionId]:
    if (latest := stage.latest()) is None:
        return []
    best = best_to_keep(stage, latest, settings.keep)
    return [*latest.spared, best.id] if best else latest.spared


def _rollback_target(stage: StageStore, number: int | None, step: int | None) -> Version:
    latest, with_blobs = stage.latest(), stage.with_blobs()
    if latest is None:
        raise UsageError(f"Stage '{stage.name}' has no checkpoint yet. Name other stages with --stage.")
    if number is not None:
        target, wanted = stage.version(number), f"checkpoint {number}"
    elif step is not None:
        # A checkpoint that an earlier rollback left behind is accepted too.
        kept = (version for blobs in reversed(with_blobs) if (version := stage.version(blobs.number)))
        left_behind = (version for version in kept if version.step == step and version.id in with_blobs)
        target, wanted = kept_at_step(stage, step) or next(left_behind, None), f"step {step:,}"
    else:
        earlier = (version for version in stage.lineage(latest) if version.step < latest.step)
        target, wanted = next(earlier, None), "the checkpoint before its latest"

    if target is None or target.id not in with_blobs:
        raise UsageError(f"Stage '{stage.name}' has no weights for {wanted}. {describe_kept(stage)}")
    try:
        stage.check(target)
    except DamagedCheckpoint as damage:
        checkpoint = f"Checkpoint {target.number} of '{stage.name}'"
        raise UsageError(f"{checkpoint} is damaged: {damage}. Choose another.") from None
    return target
