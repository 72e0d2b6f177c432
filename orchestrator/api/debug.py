"""`train --debug`: a few steps of every stage in this thread, where a debugger reaches them. No store is written."""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.backends import local_resources
from orchestrator.backends.local_executor import LocalExecutors
from orchestrator.console.progress import Display
from orchestrator.scheduler import GroupShape
from orchestrator.startup.placement import Placement, plan_stage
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
    """Takes three steps of each stage from where it stands, then saves, reloads, validates and samples it in memory.

    Whatever fails is raised as it is.
    """
    loaded = load_config(config, overrides)
    with contextlib.ExitStack() as stack:
        stack.enter_context(Display(quiet=quiet, live=False))
        preflight = Preflight(loaded, stages)
        stack.enter_context(preflight.data)
        resources = local_resources(loaded, concurrent=False)
        worker_config, cascade, dataset = (
            WorkerConfig.of(loaded, resources.device),
            preflight.cascade,
            preflight.data.prepared,
        )
        if dataset is None:
            preflight.data.check_sources()
            logger.info("The data are not prepared, so this takes the first of them, without any curriculum.")
            worker_config = worker_config.model_copy(
                update={"prepared": stack.enter_context(tempfile.TemporaryDirectory())}
            )
            data_plan = stack.enter_context(DataPlan(cascade, worker_config, preflight.encoder, preflight.previous))
            executors = LocalExecutors(loaded.device, in_process=True)
            dataset = prepare(data_plan, executors, lambda *_: None, most_units=_MAX_UNITS_PREPARED).dataset
            plain = [s if s.dataset else s.model_copy(update={"curriculum": []}) for s in cascade.stages]
            cascade = cascade.model_copy(update={"stages": plain})
        examples, alone = preflight.examples(), Placement(resources.cpus, GroupShape(1))
        plans = {s.name: plan_stage(s, alone, examples[s.name], preflight.latest[s.name]) for s in cascade.stages}
        start = preflight.new_start_record(plans, dataset.id, "debug", resources.device).model_copy(
            update={"config": cascade}
        )
        logger.info(f"Device: {resources.describe()}")

        from workers.jobs.smoke_test import smoke_test

        smoke_test(preflight.store, worker_config, [StageSpec(start, name, preflight.code) for name in preflight.names])
        logger.info(f"All went well, and {preflight.store.location} is as it was.")
