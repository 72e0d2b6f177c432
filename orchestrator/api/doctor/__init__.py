"""Implements `doctor`, which checks this machine and a config's store by really using them."""

import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import loky

from orchestrator.api.doctor.all_reduce import check_all_reduce
from orchestrator.api.doctor.children import Children
from orchestrator.api.doctor.compile import check_compile
from orchestrator.api.doctor.machine import Machine, describe_software, inspect_machine
from orchestrator.api.doctor.results import Check, CheckFailed, Checkup
from orchestrator.api.doctor.resume import check_resume
from orchestrator.api.doctor.store import check_store
from orchestrator.api.wording import python_api
from orchestrator.backends.ray.installation import INSTALL_RAY, has_ray
from orchestrator.startup import provenance
from schemas.config.loading import ConfigSource, load_config
from schemas.config.run import Config
from schemas.errors import UsageError
from workers.io.credentials import hidden, secrets_in
from workers.io.object_store import scratch_folder

_MAX_CONCURRENCY = 3
_NEED_TORCH = ("resume", "compile", "all-reduce")


@python_api
def doctor(
    config: ConfigSource | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    on_check: Callable[[Check], object] | None = None,
) -> Checkup:
    """Checks torch and the driver, resuming, compiling, all-reduce, and the store of `config` if one is given.

    A check that fails, crashes or hangs is a result, and does not raise. `on_check` is called with each result, in
    order, as soon as it is known. Raises `UsageError` for a bad config.
    """
    if overrides and config is None:
        raise UsageError("--set changes the keys of a config. Give one, or leave --set out.")
    loaded = None if config is None else load_config(config, overrides)
    secrets = provenance.secrets_of(loaded) if loaded else secrets_in("", {})
    checks: list[Check] = []

    def record(*results: Check) -> None:
        for result in results:
            checks.append(result.model_copy(update={"detail": _shareable(result.detail, secrets)}))
            if on_check:
                on_check(checks[-1])

    with scratch_folder() as folder, Children(folder) as children:
        record(check_store(children, loaded))  # first and alone, so that the other checks do not slow it down
        machine = _check_machine(children, loaded, record)
    environment = describe_software() | (machine.description if machine else {})
    return Checkup(checks=checks, environment=environment)


def _check_machine(children: Children, config: Config | None, record: Callable[..., None]) -> Machine | None:
    try:
        machine = children.run(inspect_machine, config.device if config else "auto")
    except CheckFailed as error:
        remedy = "Check that `nvidia-smi` answers and that `import torch` works."
        record(Check(name="torch", status="failed", detail=f"{error} {remedy}"))
        record(*(Check(name=name, status="skipped", detail="It needs torch.") for name in _NEED_TORCH))
        return None
    record(machine.check, _check_ray(machine.gpus))

    stages = config.stages if config else []
    asked = [stage.precision for stage in stages if stage.precision != "auto"]
    precisions = list(dict.fromkeys([*machine.precisions, *asked]))
    needs_compile = any(stage.compile is True for stage in stages)
    # The threads only wait for child processes. They are not joined, so that Ctrl-C goes on to kill those.
    pool = ThreadPoolExecutor(1 if machine.is_exclusive else min(loky.cpu_count(), _MAX_CONCURRENCY))
    try:
        resumed = pool.submit(check_resume, children, machine.device, precisions)
        compiled = pool.submit(check_compile, children, machine.device, required=needs_compile)
        reduced = pool.submit(check_all_reduce, children, machine.device, machine.gpus)
        record(*resumed.result())
        record(compiled.result())
        record(reduced.result())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return machine


def _check_ray(gpus: int) -> Check:
    if has_ray():
        return Check(name="ray", status="ok", detail="It is installed. This check does not start it.")
    if gpus > 1:
        detail = f"It is not installed, so training uses one of the {gpus} GPUs. {INSTALL_RAY}"
        return Check(name="ray", status="warning", detail=detail)
    return Check(name="ray", status="skipped", detail="It is not installed. Only several workers and clusters need it.")


def _shareable(text: str, secrets: list[str]) -> str:
    """Removes credentials, and the home folder, which holds the user's name."""
    home = os.path.expanduser("~").rstrip(os.sep)  # noqa: PTH111 - unlike `Path.home`, it never raises
    text = hidden(text, secrets)
    return re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w-])", "~", text) if home else text
