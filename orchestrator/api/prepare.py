"""`prepare`, and the same step within `train`: has the data prepared."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.backends import ray_address
from orchestrator.backends.local_executor import LocalCrew
from orchestrator.backends.ray.connection import already_connected, cluster_connection
from orchestrator.console.data_summary import describe_dataset
from orchestrator.console.progress import Display
from orchestrator.console.text import counted, duration
from orchestrator.driver.signals import StopRequests, stop_requests
from orchestrator.startup.data import look_up, open_survey, paths_to_prepare
from schemas.config.loading import ConfigSource, load_config
from schemas.config.run import Config
from schemas.errors import RunError, Stopped, UsageError
from schemas.records.prepared import Dataset
from workers.data.preparation.executor import Crew
from workers.data.preparation.plan import Survey
from workers.data.preparation.prepare import prepare as prepare_data
from workers.store import RunStore

STOPPED_PREPARING = "Stopped while preparing the data. What is done is kept, and the same command continues."


def prepare(
    config: ConfigSource,
    *,
    address: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    repair: bool = False,
    quiet: bool = False,
) -> None:
    """Prepares the data ahead of `train`: on this machine, or on the Ray cluster at `address`.

    `repair` reads all that is prepared, and makes what is damaged again.
    """
    loaded, address = load_config(config, overrides), ray_address(address)
    if not loaded.stages_on_data:
        raise UsageError("Every stage has a `dataset` of its own, so there is nothing to prepare. Run `cascade train`.")
    with stop_requests(None) as signals, Display(quiet=quiet) as display, contextlib.ExitStack() as stack:
        with signals.interrupting(STOPPED_PREPARING):
            store = RunStore.at(loaded.store, loaded.storage_options, warn=display.warn)
            store.check_usable()
            loaded, _ = store.with_recorded_defaults(loaded)
            previous = store.latest_start()
            survey = stack.enter_context(open_survey(loaded, look_up(loaded, previous), previous, display.warn))
            local, on_cluster = local_crew(loaded, survey), already_connected() or address not in (None, "local")
            if dataset := None if repair else survey.prepared:
                display.say(f"Nothing to do: the data are prepared, in {survey.store.location}")
            else:
                stack.enter_context(local.starting_early(0 if on_cluster else survey.count_files()))
                survey.check_sources()
        if dataset is None:
            run_id = None if loaded.data.prepared else store.create()
            if loaded.data.prepared:
                survey.store.mark()
            if address and on_cluster and not already_connected():
                stack.enter_context(cluster_connection(address))
            crew = cluster_crew(loaded, survey, run_id, display) if on_cluster else local
            dataset = run_preparation(survey, crew, display, signals, repair=repair)
            if repair and loaded.data.prepared and previous and previous.dataset == dataset.id:
                store.prepared.adopt(dataset, survey.store)
        describe_dataset(dataset, survey.config, display)


def local_crew(config: Config, survey: Survey) -> LocalCrew:
    places = [config.data.prepared or config.store, *(need.source.path or "" for need in survey.needs.parts)]
    return LocalCrew(config.device, in_process=any("memory://" in place for place in places))


def cluster_crew(config: Config, survey: Survey, run_id: str | None, display: Display) -> Crew:
    from orchestrator.backends.ray.executor import RayCrew

    paths = paths_to_prepare(survey)
    if survey.encoder and Path(survey.encoder.source).is_absolute():
        paths.append(("text.encoder", survey.encoder.source))
    return RayCrew(survey.workplace, run_id, paths, config.device, display.warn)


def run_preparation(
    survey: Survey, crew: Crew, display: Display, signals: StopRequests, *, repair: bool = False
) -> Dataset:
    for scan in survey.scans:
        display.say(f"Preparing about {counted(scan.examples, 'image')} of {scan.rules.source.path} ({scan.layout})")
    if survey.encoder and survey.encoder.source and not Path(survey.encoder.source).is_absolute():
        display.say(f"The captions need {survey.encoder.source}, which is downloaded on first use.")

    def report(what: str, done: int, total: int) -> None:
        if reason := signals.reason():
            display.say(f"Stopping for {reason}.")
            raise Stopped(STOPPED_PREPARING)
        display.preparing(what, done, total)

    began = time.monotonic()
    try:
        dataset, decoded = prepare_data(survey, crew, report, repair=repair)
    except (MemoryError, RuntimeError) as error:
        from workers.runtime.failures import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        raise RunError(
            "Preparing the data ran out of memory. Use a smaller `text.encoder`, or a machine with more. "
            "What is done is kept."
        ) from None
    display.clear()
    reused = sum(part.examples for part in dataset.parts) - decoded
    display.say(
        f"Prepared in {duration(time.monotonic() - began)}, in {survey.store.location}: "
        f"decoded {counted(decoded, 'image')}" + f", and found {reused:,} done" * bool(reused)
    )
    return dataset
