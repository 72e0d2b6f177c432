"""Implements `train --debug`, which runs a few steps in this thread, for a debugger, and writes no store."""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.backends import local_resources
from orchestrator.backends.local_executor import LocalExecutors
from orchestrator.console.progress import Display
from orchestrator.startup.preflight import Preflight
from schemas.config.loading import ConfigSource, load_config
from schemas.jobs import StageSpec, WorkerConfig
from schemas.log import logger
from workers.data.preparation.plan import DataPlan
from workers.data.preparation.prepare import prepare

_MAX_UNITS_PREPARED = 2


def debug(
    config: ConfigSource,
    *,
    stages: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> None:
    """Resumes each stage for three steps, then saves, reloads, validates and samples it in memory.

    Exceptions are raised unchanged, with their tracebacks.
    """
    loaded = load_config(config, overrides)
    with Display(quiet=quiet, live=False), contextlib.ExitStack() as stack:
        preflight = Preflight(loaded, stages)
        stack.enter_context(preflight.data)
        resources = local_resources(loaded, concurrent=False)
        worker_config = WorkerConfig.of(loaded, resources.device)
        cascade = preflight.cascade
        if (dataset := preflight.data.prepared) is None:
            preflight.data.check_sources()
            logger.info("The data are not prepared, so this takes the first of them, without any curriculum.")
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            worker_config = worker_config.model_copy(update={"prepared": scratch})
            data_plan = stack.enter_context(DataPlan(cascade, worker_config, preflight.encoder, preflight.previous))
            executors = LocalExecutors(loaded.device, in_process=True)
            dataset = prepare(data_plan, executors, lambda *_: None, max_units=_MAX_UNITS_PREPARED).dataset
            plain = [s if s.dataset else s.model_copy(update={"curriculum": []}) for s in cascade.stages]
            cascade = cascade.model_copy(update={"stages": plain})
        plans = preflight.single_worker_plans(preflight.examples(), resources.cpus)
        start = preflight.new_start_record(plans, dataset.id, "debug", resources.device)
        start = start.model_copy(update={"config": cascade})
        logger.info(f"Device: {resources.describe()}")

        from workers.jobs.smoke_test import smoke_test

        smoke_test(preflight.store, worker_config, [StageSpec(start, name, preflight.code) for name in preflight.names])
        logger.info(f"All went well, and {preflight.store.location} is as it was.")
