"""Holds every call to Ray's private or undocumented API. Check this file first when upgrading Ray.

Ray is imported inside functions, since it reads its network settings when it is first imported. `node_process.py` runs
this file as a script in place of the `ray` command, so it must import nothing of this package.
"""

import contextlib
import os
import types
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Literal

import psutil
import yaml

# This is what an autoscaler can add, as far as its head node can tell.
Growth = Literal["gpus", "cpus", "unknown"]


@contextlib.contextmanager
def worker_errors_hidden() -> Iterator[None]:
    """Hides Ray's own report of a dead worker, which `log_to_driver=False` does not turn off."""
    from ray._private import worker

    original, worker.print_to_stdstream = worker.print_to_stdstream, lambda *_, **__: None
    try:
        yield
    finally:
        worker.print_to_stdstream = original


def configure_for_loopback() -> None:
    """Overrides two settings that Ray reads only on import, which the caller may have done long before."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False


def listen_on(ip: str) -> dict[str, str]:
    """Returns the `ray.init` option that sets a head's address, which only `ray start` offers in public."""
    return {"_node_ip_address": ip}


def is_head(resources: Mapping[str, float]) -> bool:
    """Returns whether these are the head node's resources. `ray.nodes()` has no field that says so."""
    return "node:__internal_head__" in resources


def draining_nodes() -> Collection[str]:
    """Returns the ids of the nodes that are being drained, which `ray.nodes()` lists as simply alive."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def resources_free_of_other_jobs() -> dict[str, dict[str, float]]:
    """Returns what is free on each node or held by this job. Ray's public call gives only the cluster's total."""
    import ray

    free = {node: dict(left) for node, left in ray._private.state.available_resources_per_node().items()}
    job = ray.get_runtime_context().get_job_id()
    for group_id, group in ray.util.placement_group_table().items():
        if group_id.endswith(job) and group["state"] != "REMOVED":  # only its id tells a placement group's job
            for index, bundle in group["bundles"].items():
                left = free.get(group["bundles_to_node_id"][index], {})
                left.update({name: left.get(name, 0) + amount for name, amount in bundle.items()})
    return free


def autoscaler_growth(gcs_address: str) -> Growth | None:
    """Returns None without an autoscaler. Ray has no call for this, so it runs on the head and reads its processes."""
    port = gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        options = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)
        is_monitor = any(word.endswith("monitor.py") and "autoscaler" in word for word in words)
        if is_monitor and options.get("--gcs-address", "").endswith(f":{port}"):
            return _growth_in(options["--autoscaling-config"]) if "--autoscaling-config" in options else None
    # KubeRay turns Ray's monitor off when it runs the autoscaler in a container of its own.
    return "unknown" if "RAY_CLUSTER_NAME" in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ else None


def _growth_in(config: str) -> Growth:
    with contextlib.suppress(OSError, yaml.YAMLError, KeyError, TypeError, AttributeError):
        kinds = yaml.safe_load(Path(config).expanduser().read_text())["available_node_types"].values()
        return "gpus" if any(kind["resources"].get("GPU") for kind in kinds) else "cpus"
    return "unknown"


def why_fit_failed(error: Exception) -> tuple[str, bool]:
    """Returns the cause, and whether the workers were never placed. Ray Train does not export these error classes."""
    failures = list(getattr(error, "worker_failures", {}).values()) or [getattr(error, "controller_failure", error)]
    kinds = {type(failure).__name__ for failure in failures}
    if "WorkerGroupStartupTimeoutError" in kinds:
        return "Ray did not find its workers free devices in time", True
    if "WorkerHealthCheckFailedError" in kinds or "PreemptionError" in kinds:
        return "a worker process died (it was killed, ran out of memory, or lost its machine)", False
    return str(failures[0]).strip(), False


def abort_trainers() -> None:
    """Ends every `fit` of this driver by killing its controller, since Ray Train has no call that stops one."""
    import ray

    core = ray._private.worker.global_worker.core_worker
    for actor in ray._private.state.actors(job_id=core.get_current_job_id()).values():
        if actor["ActorClassName"] == "TrainController" and actor["State"] != "DEAD":
            with contextlib.suppress(ValueError):  # it has ended meanwhile
                core.kill_actor(ray.ActorID.from_hex(actor["ActorID"]), True)


def run_ray_command() -> None:
    """Runs `ray`, without the check that makes `ray start` refuse to join a head when Ray is kept on loopback."""
    from ray.scripts import scripts

    scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    scripts.main()


if __name__ == "__main__":
    run_ray_command()
