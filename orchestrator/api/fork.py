"""Implements `fork`, which starts a new run from a kept checkpoint of another."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.startup.config_diff import describe_changes
from orchestrator.startup.relocation import relocated_start, with_relocated_sources
from orchestrator.startup.stored_run import At, Choices, checkpoint_choices, trained_stages
from schemas.config.loading import locate
from schemas.config.run import Config
from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from schemas.log import logger
from schemas.records.checkpoints import Version
from workers.store import DamagedCheckpoint, RunStore, StageStore
from workers.store.fork import ForkStore
from workers.store.selection import CheckpointChoice


def fork_run(
    parent: RunStore,
    config: Config | None,
    to: str | os.PathLike[str],
    at: At,
    storage_options: Mapping[str, Any] | None,
    *,
    exist_ok: bool,
) -> RunStore:
    """Writes the fork, with the parent's latest settings, and returns its store. It only reads the parent."""
    url = locate(os.fspath(to), Path.cwd())
    if storage_options is None:
        storage_options = parent.options if _protocol(url) == _protocol(parent.location) else {}
    fork = ForkStore.at(url, storage_options)
    if _lies_in(fork.location, parent.location):
        raise UsageError(f"--to: {fork.location} lies in the run that is forked. Give a folder outside it.")

    recorded = parent.current_start()
    choices = checkpoint_choices(recorded.config, at, raw=False, average=1)
    if fork.exists():
        if not (exist_ok and _is_that_fork(fork, parent, choices)):
            raise UsageError(f"--to: {fork.location} is a run already. Train that one on, or give a new folder.")
        return fork
    stages = list(map(recorded.config.stage, trained_stages(parent, recorded)))
    chosen = {s.name: _checkpoint(parent.stage(s.name), s, choices[s.name], alone=len(stages) == 1) for s in stages}
    then = parent.start(max(version.start for version in chosen.values()))
    changes = describe_changes(then.config, recorded.config) if then else []
    pinned = {name: min(number, chosen[name].number) for name, number in recorded.pinned.items() if name in chosen}
    # Paths that have moved along with the parent are found from there, and not from the fork.
    start = with_relocated_sources(parent, relocated_start(parent, config))
    fork.write(parent, chosen, start.amended(changes=changes, pinned=pinned, store=fork.location, writer=None))

    steps = " and ".join(f"'{name}' at step {version.step:,}" for name, version in chosen.items())
    logger.info(f"Forked {steps} into {fork.location}")
    for change in changes:
        logger.info(f"It has this later change of its parent: {change}")
    if (prepared := start.config.data.prepared) and _lies_in(prepared, parent.location):
        logger.warning(f"Its `data.prepared`, {prepared}, lies in its parent. Keep that when you delete the parent.")
    return fork


def _is_that_fork(fork: RunStore, parent: RunStore, choices: Choices) -> bool:
    """Only a step says which checkpoint was meant. The parent may have a newer latest or best by now."""
    if (origin := fork.origin()) is None or origin.run_id != parent.run_id():
        return False
    return all(choices[name].step in (None, step) for name, step in origin.steps.items() if name in choices)


def _lies_in(path: str, folder: str) -> bool:
    return f"{path}/".replace(os.sep, "/").startswith(f"{folder}/".replace(os.sep, "/"))


def _protocol(url: str) -> str:
    return url.partition("://")[0] if "://" in url else ""


def _checkpoint(stage: StageStore, settings: StageConfig, choice: CheckpointChoice, *, alone: bool) -> Version:
    """Returns the chosen checkpoint, once its files have matched their checksums."""
    try:
        versions = choice.versions(stage, settings)
    except UsageError as error:
        if alone or choice.step is None:
            raise
        raise UsageError(f"{error} To give each stage a step of its own, use --at {stage.name}=STEP.") from None
    if not versions:
        if (sound := stage.load(stage.check)[1]) is None:
            raise UsageError(f"Stage '{stage.name}' has no undamaged checkpoint. Train it before you fork it.")
        return sound.version
    try:
        stage.check(versions[0])
    except DamagedCheckpoint as damage:
        raise UsageError(f"Step {versions[0].step:,} of '{stage.name}' is damaged: {damage}. Choose another.") from None
    return versions[0]
