"""`prepare`, and the same step within `train`: has the data prepared."""

import contextlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.backends import ray_address
from orchestrator.backends.local_crew import LocalCrew
from orchestrator.backends.ray_connection import already_connected, cluster_connection
from orchestrator.data_summary import describe_dataset
from orchestrator.display import Display
from orchestrator.signals import StopRequests, stop_requests
from orchestrator.terminal import counted, duration
from schemas.config import Config
from schemas.config_file import ConfigSource, load_config
from schemas.errors import RunError, Stopped, UsageError
from schemas.jobs import Workplace
from schemas.prepared import Dataset
from schemas.records import Encoder, Start
from workers.data.preparation.helpers import Crew
from workers.data.preparation.prepare import prepare as prepare_data
from workers.data.preparation.survey import Survey
from workers.store import RunStore
from workers.store.credentials import credential_variables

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


def look_up(config: Config, previous: Start | None) -> Encoder | None:
    if config.text is None:
        return None
    from workers.models.encoder_lookup import look_up_encoder

    return look_up_encoder(config.text, previous.encoder if previous else None)


def open_survey(
    config: Config,
    encoder: Encoder | None,
    previous: Start | None,
    warn: Callable[[str], None],
    limit: int | None = None,
) -> Survey:
    # For helpers on other machines.
    credentials = credential_variables(also=config.cluster.secrets)
    workplace = Workplace.of(config).model_copy(update={"credentials": credentials})
    return Survey(config.cascade(), workplace, encoder, previous, warn, limit=limit)


def paths_to_prepare(survey: Survey) -> list[tuple[str, str]]:
    return [("data.path", path) for path in survey.local_paths()]


def local_crew(config: Config, survey: Survey) -> LocalCrew:
    places = [config.data.prepared or config.store, *(need.source.path or "" for need in survey.needs.parts)]
    return LocalCrew(config.device, in_process=any("memory://" in place for place in places))


def cluster_crew(config: Config, survey: Survey, run_id: str | None, display: Display) -> Crew:
    from orchestrator.backends.ray_crew import RayCrew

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
        from workers.failures import is_out_of_memory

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
