"""Sets up a few steps in this process that leave the store alone, for `train --debug` and `plan --measure`."""

import contextlib
import tempfile
from collections.abc import Iterator

from orchestrator.backends.local_executor import LocalExecutors
from orchestrator.startup.preflight import Preflight
from schemas.config.run import DeviceKind
from schemas.jobs import WorkerConfig
from schemas.log import logger
from schemas.records.run import StagePlan, Start
from workers.data.preparation.plan import DataPlan
from workers.data.preparation.prepare import prepare

_MAX_UNITS_PREPARED = 2


@contextlib.contextmanager
def trial(
    preflight: Preflight, plans: dict[str, StagePlan], device: DeviceKind
) -> Iterator[tuple[WorkerConfig, Start]]:
    """Yields what a worker needs. Unless the data are prepared, a few of them are, in a temporary folder."""
    worker_config = WorkerConfig.of(preflight.config, device)
    cascade = preflight.cascade
    with contextlib.ExitStack() as stack:
        if (dataset := preflight.data.prepared) is None:
            preflight.data.check_sources()
            logger.info("The data are not prepared, so this uses their first examples, without any curriculum.")
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            worker_config = worker_config.model_copy(update={"prepared": scratch})
            data_plan = stack.enter_context(DataPlan(cascade, worker_config, preflight.encoders, preflight.previous))
            executors = LocalExecutors(preflight.config.device, in_process=True)
            dataset = prepare(data_plan, executors, lambda *_: None, max_units=_MAX_UNITS_PREPARED).dataset
            plain = [s if s.dataset else s.model_copy(update={"curriculum": []}) for s in cascade.stages]
            cascade = cascade.model_copy(update={"stages": plain})
        start = preflight.new_start_record(plans, dataset.id, "debug", device)
        yield worker_config, start.model_copy(update={"config": cascade})
