"""Describes what is submitted and where to. The target is saved, so that `logs` and `stop` need only the run."""

import functools
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from schemas.config.cluster import ClusterConfig, Via
from schemas.config.code import Code
from schemas.config.fields import given_keys
from schemas.config.run import Config
from schemas.errors import UsageError
from schemas.records.run import Record, digest
from schemas.urls import without_url_secrets
from workers.user_code import code_of

_MAX_LABEL = 30  # KubeRay allows a job's name 47 characters


@dataclass(frozen=True)
class Submission:
    """A config to be trained on a cluster, with the options of the `submit` command."""

    config: Config
    file: Path
    assignments: list[str]
    """These are the `--set` options, which `config` already reflects."""
    stages: list[str]

    def stage_options(self) -> list[str]:
        return [f"--stage={name}" for name in self.stages]

    def stop_variables(self) -> dict[str, str]:
        """Returns the variables that give a job time to save. By default, Ray kills it 3 s after a stop."""
        return {"RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(self.config.cluster.time_to_save))}

    def portable_config(self) -> dict[str, Any]:
        """Returns the config with its paths resolved, and only those `cluster` keys that training reads."""
        cluster = self.config.cluster.model_dump(include={"secrets", "wait_for_nodes", "autoscaling"})
        shipped = self.code.packed() if self.code.targets else None
        return given_keys(self.config, "json") | {"cluster": cluster, "shipped_code": shipped}

    @functools.cached_property
    def code(self) -> Code:
        return code_of(self.config)

    def secret_variables(self) -> dict[str, str]:
        for name in self.config.cluster.secrets:
            if name not in os.environ:
                raise UsageError(f"cluster.secrets: the environment variable {name} is not set here. Export it first.")
        return {name: os.environ[name] for name in self.config.cluster.secrets}

    def check_stages_fit(self) -> None:
        """Raises `UsageError` if a stage would not fit on a cluster that is made from the `cluster` block."""
        nodes = self.config.cluster.nodes
        if self.config.device == "cuda" and not self.config.gpus_per_node:
            raise UsageError("cluster.gpus_per_node: is 0, but `device` is cuda. Raise it.")
        each = self.config.gpus_per_node or self.config.cpus_per_node
        unit = "gpus" if self.config.gpus_per_node else "cpus"
        for stage in self.config.stages:
            if stage.devices != "auto" and stage.devices > nodes * each and stage.name in (self.stages or [stage.name]):
                raise UsageError(
                    f"stages.{stage.name}.devices: {stage.devices} were asked for, but `cluster` gives "
                    f"{nodes} x {each}. Lower it, or raise `cluster.nodes` or `cluster.{unit}_per_node`."
                )


class Target(Record):
    """The scheduler and the job that a run was submitted to."""

    via: Via
    name: str
    """The job has this name at every submission of the run."""
    address: str | None = None
    namespace: str | None = None
    folder: Path
    """A Slurm job runs in this folder, and keeps its log there."""
    time_to_save: float


def job_name(store: str, label: str | None) -> str:
    """Returns a name of lower-case letters, digits and dashes, which every scheduler accepts."""
    store = store.rstrip("/")
    words = re.findall(r"[a-z0-9]+", (label or without_url_secrets(store).rpartition("/")[2]).lower())
    return "-".join(filter(None, ["cascade", "-".join(words)[:_MAX_LABEL].rstrip("-"), digest(store)[:8]]))


def dashboard_address(given: str | None) -> str:
    from_environment = os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS", "")
    address = given or (from_environment if from_environment.startswith("http") else "http://127.0.0.1:8265")
    if not address.startswith(("http://", "https://")):
        raise UsageError(f"'{address}' is not the address of a Ray dashboard. Write it as http://HOST:8265.")
    return address.rstrip("/")


def new_target(store: str, cluster: ClusterConfig, folder: Path, via: Via | None, address: str | None) -> Target:
    """Returns the target that the options give, or else the config, or else the run's last submission."""
    last = load_target(store)
    via = via or ("ray" if address else cluster.via or (last.via if last else None))
    if via is None:
        raise UsageError("Say where the job is: --via ray, kuberay or slurm, or `cluster.via` in the config.")
    if via == "ray":
        address = dashboard_address(address or cluster.address or (last.address if last else None))
    elif address:
        raise UsageError("--address is for --via ray. Remove it.")
    from_config = cluster.model_dump(include={"namespace", "time_to_save"})
    return Target(via=via, name=job_name(store, cluster.name), address=address, folder=folder, **from_config)


def _target_file(store: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "cascade/jobs" / f"{digest(store.rstrip('/'))}.json"


def save_target(store: str, target: Target) -> None:
    _target_file(store).parent.mkdir(parents=True, exist_ok=True)
    _target_file(store).write_text(target.model_dump_json())


def load_target(store: str) -> Target | None:
    try:
        return Target.model_validate_json(_target_file(store).read_bytes())
    except (OSError, ValidationError):
        return None
