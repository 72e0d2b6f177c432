"""Implements `prepare`, and the same step within `train`, which turn the source data into shards."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.api.wording import python_api
from orchestrator.backends import ray_address
from orchestrator.backends.local_executor import LocalExecutors
from orchestrator.backends.ray.connection import already_connected, cluster_connection
from orchestrator.console.data_summary import describe_dataset
from orchestrator.console.progress import Display
from orchestrator.console.text import counted, duration
from orchestrator.driver.signals import StopRequests, stop_requests
from orchestrator.startup.data import model_paths, open_data_plan, resolve_encoders
from orchestrator.startup.stored_run import completed_config
from schemas.config.loading import ConfigSource, load_config
from schemas.config.run import Config
from schemas.errors import RunError, Stopped, UsageError
from schemas.log import logger
from schemas.records.prepared import Dataset
from workers.data.preparation.executor import ExecutorFactory
from workers.data.preparation.plan import DataPlan
from workers.data.preparation.prepare import prepare as prepare_data
from workers.store import RunStore

STOPPED_PREPARING = "Stopped while preparing the data. What is done is kept, and the same command continues."


@python_api
def prepare(
    config: ConfigSource,
    *,
    address: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    repair: bool = False,
    quiet: bool = False,
) -> None:
    """Prepares the data ahead of `train`: on this machine, or on the Ray cluster at `address`.

    With `repair`, all prepared data are read, and whatever is damaged is prepared again.
    """
    loaded = load_config(config, overrides)
    address = ray_address(address)
    if not loaded.stages_on_data:
        raise UsageError("Every stage has a `dataset` of its own, so there is nothing to prepare. Run `cascade train`.")
    with stop_requests(None) as signals, Display(quiet=quiet) as display, contextlib.ExitStack() as stack:
        with signals.interrupting(STOPPED_PREPARING):
            store = RunStore.at(loaded.store, loaded.storage_options)
            store.check_usable()
            loaded, _ = completed_config(loaded, store)
            previous = store.latest_start()
            data_plan = stack.enter_context(open_data_plan(loaded, resolve_encoders(loaded, previous), previous))
            local = local_executors(loaded, data_plan)
            on_cluster = already_connected() or address not in (None, "local")
            if dataset := None if repair else data_plan.prepared:
                logger.info(f"Nothing to do: the data are prepared, in {data_plan.store.location}")
            else:
                stack.enter_context(local.starting_early(0 if on_cluster else data_plan.count_files()))
                data_plan.check_sources()
        if dataset is None:
            run_id = None if loaded.data.prepared else store.create()
            if loaded.data.prepared:
                data_plan.store.mark()
            if address and on_cluster and not already_connected():
                stack.enter_context(cluster_connection(address))
            executors = preparation_executors(loaded, data_plan, run_id, on_cluster=True) if on_cluster else local
            dataset = run_preparation(data_plan, executors, display, signals, repair=repair)
            if repair and loaded.data.prepared and previous and previous.dataset == dataset.id:
                store.prepared.adopt(dataset, data_plan.store)
        describe_dataset(dataset, data_plan.config)


def local_executors(config: Config, data_plan: DataPlan) -> LocalExecutors:
    places = [config.data.prepared or config.store, *(need.source.path or "" for need in data_plan.needs.parts)]
    return LocalExecutors(config.device, in_process=any("memory://" in place for place in places))


def preparation_executors(
    config: Config, data_plan: DataPlan, run_id: str | None, *, on_cluster: bool
) -> ExecutorFactory:
    if not on_cluster:
        return local_executors(config, data_plan)
    from orchestrator.backends.ray.executor import RayExecutors

    paths = [("data.path", path) for path in data_plan.local_paths()]
    paths += model_paths(data_plan.config, data_plan.encoders)
    return RayExecutors(data_plan.worker_config, run_id, paths, config.device)


def run_preparation(
    data_plan: DataPlan, executors: ExecutorFactory, display: Display, signals: StopRequests, *, repair: bool = False
) -> Dataset:
    for scan in data_plan.scans:
        logger.info(f"Preparing about {counted(scan.examples, 'image')} of {scan.rules.source.path} ({scan.layout})")
    for encoder in data_plan.encoders.distinct():
        if encoder.source and not Path(encoder.source).is_absolute():
            logger.info(f"The captions need {encoder.source}, which is downloaded on first use.")

    def report(what: str, done: int, total: int) -> None:
        if reason := signals.reason():
            logger.info(f"Stopping for {reason}.")
            raise Stopped(STOPPED_PREPARING)
        display.preparing(what, done, total)

    began = time.monotonic()
    try:
        dataset, decoded = prepare_data(data_plan, executors, report, repair=repair)
    except (MemoryError, RuntimeError) as error:
        from workers.runtime.failures import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        remedy = "Use a smaller `text.encoder`, or a machine with more. What is done is kept."
        raise RunError(f"Preparing the data ran out of memory. {remedy}") from None
    display.clear()
    work = f"decoded {counted(decoded, 'image')}"
    if reused := sum(part.examples for part in dataset.parts) - decoded:
        work += f", and found {reused:,} done"
    logger.info(f"Prepared in {duration(time.monotonic() - began)}, in {data_plan.store.location}: {work}")
    return dataset
