"""Implements `train --debug`, which runs a few steps in this thread, for a debugger, and writes no store."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.api.trial import trial
from orchestrator.api.wording import python_api
from orchestrator.backends import local_resources
from orchestrator.console.progress import Display
from orchestrator.startup.preflight import Preflight
from orchestrator.startup.recorded_config import config_to_train
from schemas.config.loading import ConfigSource
from schemas.jobs import StageSpec
from schemas.log import logger


@python_api
def debug(
    config: ConfigSource,
    *,
    stages: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
    trust_code: bool = False,
) -> None:
    """Resumes each stage for three steps, then saves, reloads, validates and samples it in memory.

    Exceptions are raised unchanged, with their tracebacks.
    """
    loaded = config_to_train(config, overrides, trust_code=trust_code)
    with Display(quiet=quiet, live=False), contextlib.ExitStack() as stack:
        preflight = Preflight(loaded, stages)
        stack.enter_context(preflight.data)
        resources = local_resources(loaded, concurrent=False)
        plans = preflight.single_worker_plans(preflight.examples(), resources.cpus)
        worker_config, start = stack.enter_context(trial(preflight, plans, resources.device))
        logger.info(f"Device: {resources.describe()}")

        from workers.jobs.smoke_test import smoke_test

        smoke_test(preflight.store, worker_config, [StageSpec(start, name, preflight.code) for name in preflight.names])
        logger.info(f"All went well, and {preflight.store.location} is as it was.")
