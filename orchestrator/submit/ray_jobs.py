"""Implements `--via ray`, which submits a job to a running cluster through Ray's Jobs API."""

import asyncio
import contextlib
import functools
import json
import logging
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.backends.ray.connection import SHIPPED_PACKAGES
from orchestrator.submit.targets import Submission, Target, dashboard_address
from schemas.config.run import merged
from schemas.errors import RunError, UsageError
from schemas.urls import HIDDEN
from workers.io.credentials import hidden, secrets_in

_ENTRY = "cascade_job.py"
_CONFIG_FILE = "cascade.json"
_SECRETS_FILE = "secrets.json"
# This script is the job's entry point. It is sent beside the packages, the config and the secrets.
_ENTRY_SCRIPT = f"""\
import json, os, pathlib, runpy, sys

if __name__ == "__main__":
    folder = pathlib.Path(__file__).parent
    os.environ.update(json.loads((folder / "{_SECRETS_FILE}").read_text()))
    sys.argv[1:1] = ["train", str(folder / "{_CONFIG_FILE}")]
    try:
        runpy.run_module("orchestrator", run_name="__main__")
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: the cluster's Python, {{sys.executable}}, lacks `{{error.name}}`. Install cascade-trainer's "
            "dependencies on every node, and start Ray with that Python first on the PATH."
        )
"""


class RayJobs:
    """Manages a run's job on a Ray cluster, and ships this package with it."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._address = dashboard_address(target.address)

    @functools.cached_property
    def _client(self) -> Any:
        os.environ["RAY_API_SERVER_ADDRESS"] = self._address  # the client prefers the environment to its argument
        if any(name in os.environ for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH")):
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        from ray.job_submission import JobSubmissionClient

        logging.disable(logging.INFO)
        return JobSubmissionClient(self._address)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[Any]:
        try:
            yield self._client
        except Exception as error:  # from Ray, requests or aiohttp, which share no base
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            if type(error).__name__ == "AuthenticationError":
                raise UsageError(
                    f"The Ray cluster at {self._address} refused access. Set RAY_AUTH_TOKEN to its token, "
                    "or RAY_AUTH_MODE=disabled if it has none."
                ) from None
            if isinstance(error, OSError):
                raise RunError(
                    f"No Ray dashboard answers at {self._address}. Forward its port to this machine "
                    "(`ray dashboard CLUSTER.yaml` or `kubectl port-forward`), or give --address."
                ) from None
            raise RunError(f"Ray's Jobs API at {self._address} failed: {cause}") from None

    def _request(self, submission: Submission, folder: str) -> dict[str, Any]:
        cluster = submission.config.cluster
        if "working_dir" in cluster.raw.ray or "py_modules" in cluster.raw.ray:
            raise UsageError("cluster.raw.ray: `working_dir` and `py_modules` carry this package. Use `pip` for more.")
        runtime_env = {"working_dir": folder, "env_vars": submission.stop_variables() | cluster.env}
        command = shlex.join(["python", _ENTRY, "--backend=ray", *submission.stage_options()])
        return {
            "entrypoint": f"exec {command}",
            "runtime_env": merged(runtime_env, cluster.raw.ray),
            "metadata": {"cascade": self._target.name},
        }

    def render(self, submission: Submission) -> str:
        config = submission.portable_config()
        config["shipped_code"] = [module.path for module in submission.code.modules.values()]
        files = {f"{package.__name__}/": "this package's code" for package in SHIPPED_PACKAGES} | {
            _ENTRY: "the entry point",
            _SECRETS_FILE: dict.fromkeys(submission.secret_variables(), HIDDEN),
            _CONFIG_FILE: _without_secrets(config) | {"data": _without_secrets(config.get("data", {}))},
        }
        request = {"address": self._address} | self._request(submission, "(the files below)") | {"files": files}
        return hidden(json.dumps(request, indent=2), secrets_in(config["store"], {})) + "\n"

    def _jobs(self) -> list[Any]:
        """Returns this run's jobs, oldest first."""
        with self._calling() as client:
            ours = [job for job in client.list_jobs() if (job.metadata or {}).get("cascade") == self._target.name]
        return sorted((job for job in ours if job.submission_id), key=lambda job: job.start_time)

    def active_job(self) -> str | None:
        return next((job.submission_id for job in self._jobs() if not job.status.is_terminal()), None)

    def submit(self, submission: Submission) -> str:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for package in SHIPPED_PACKAGES:
                shutil.copytree(package.__path__[0], folder / package.__name__, ignore=shutil.ignore_patterns("*.pyc"))
            (folder / _ENTRY).write_text(_ENTRY_SCRIPT)
            # These are sent as files, since Ray logs a job's variables and shows them in its dashboard.
            (folder / _SECRETS_FILE).write_text(json.dumps(submission.secret_variables()))
            (folder / _CONFIG_FILE).write_text(json.dumps(submission.portable_config()))
            request = self._request(submission, name)
            with self._calling() as client:
                job = f"{self._target.name}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}"
                return str(client.submit_job(submission_id=job, **request))

    def logs(self, *, follow: bool) -> Iterator[str]:
        if not (jobs := self._jobs()):
            raise UsageError(f"The Ray cluster at {self._address} has no job of this run. `cascade submit` starts one.")
        job = jobs[-1].submission_id
        with self._calling() as client:
            if follow:
                with asyncio.Runner() as runner:
                    chunks = client.tail_job_logs(job)
                    while (chunk := runner.run(_next(chunks))) is not None:
                        yield chunk
            else:
                yield client.get_job_logs(job)
            info = client.get_job_info(job)
        if follow and info.status == "FAILED":
            # If there is an exit code, the log has already shown the cause.
            cause = f"exit status {info.driver_exit_code}" if info.driver_exit_code else info.message
            raise RunError(f"The job {job} failed: {cause}")

    def stop(self, job: str) -> None:
        with self._calling() as client:
            client.stop_job(job)
            while not client.get_job_status(job).is_terminal():  # Ray kills it once its time to save is up
                time.sleep(0.5)


def _without_secrets(section: dict[str, Any]) -> dict[str, Any]:
    return section | {"storage_options": dict.fromkeys(section.get("storage_options", ()), HIDDEN)}


async def _next(chunks: Any) -> str | None:
    return await anext(chunks, None)
