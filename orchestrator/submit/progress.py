"""Measures how much a run has saved, by which a cluster's job tells whether starting again is of any use."""

import contextlib

from orchestrator.api.run import open_store
from schemas.config.loading import load_config, parse_overrides
from schemas.errors import CascadeError
from schemas.jobs import WorkerConfig
from workers.store.prepared import PreparedStore


def work_saved(arguments: list[str]) -> int | None:
    """Returns a count that grows with every checkpoint and piece of prepared data, or None if it is unreadable.

    `arguments` are those of `cascade train`.
    """
    with contextlib.suppress(CascadeError, ValueError):
        settings = [argument.removeprefix("--set=") for argument in arguments if argument.startswith("--set=")]
        config = load_config(arguments[0], parse_overrides(settings))
        store, _ = open_store(config)
        versions = sum(store.stage(name).head().number for name in store.stage_names())
        return versions + PreparedStore.of(WorkerConfig.of(config)).count_results()
    return None
