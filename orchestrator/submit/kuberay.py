"""Implements `--via kuberay`, which manages a run's RayJob through kubectl."""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import yaml

from orchestrator.submit import lines_of, output_of
from orchestrator.submit.rayjob import CONTAINER, rayjob
from orchestrator.submit.targets import Submission, Target
from schemas.errors import RunError, UsageError

_ENDED = ("Complete", "Failed", "ValidationFailed")
_POLL_SECONDS = 2


class KubeRay:
    """Manages a run's RayJob, which starts its own Ray cluster on Kubernetes."""

    def __init__(self, target: Target) -> None:
        self._name = target.name
        self._kubectl = ["kubectl", *([f"--namespace={target.namespace}"] if target.namespace else [])]

    def render(self, submission: Submission) -> str:
        return yaml.safe_dump(rayjob(submission, self._name), sort_keys=False, width=sys.maxsize)

    def _status(self) -> dict[str, Any] | None:
        try:
            found = output_of(*self._kubectl, "get", "rayjob", self._name, "--ignore-not-found", "--output=json")
        except RunError as error:
            remedy = "Check kubectl's context, and that KubeRay's operator is installed there."
            raise RunError(f"{error}\n{remedy}") from None
        return dict(json.loads(found).get("status", {})) if found.strip() else None

    def _delete(self) -> None:
        output_of(*self._kubectl, "delete", "rayjob", self._name, "--ignore-not-found")

    def active_job(self) -> str | None:
        status = self._status()
        return None if status is None or status.get("jobDeploymentStatus") in _ENDED else self._name

    def submit(self, submission: Submission) -> str:
        manifest = self.render(submission)
        self._delete()  # a RayJob that has ended never runs again
        output_of(*self._kubectl, "create", "--validate=strict", "--filename=-", text=manifest)
        return self._name

    def logs(self, *, follow: bool) -> Iterator[str]:
        """Yields the log of the pod that submitted the job, which outlives the cluster."""
        while (status := self._status()) is not None and not status.get("jobStatus"):
            state = status.get("jobDeploymentStatus") or "not taken up by KubeRay's operator yet"
            if not follow or state in _ENDED:
                reason = status.get("message", "")
                raise RunError(f"The RayJob {self._name} has no log: it is {state}. {reason}".strip())
            time.sleep(_POLL_SECONDS)
        if status is None:
            raise UsageError(f"There is no RayJob {self._name}. `cascade submit` starts one.")
        options = ["--follow"] if follow else []
        yield from lines_of(*self._kubectl, "logs", f"job/{self._name}", *options)

    def stop(self, job: str) -> None:
        status = self._status() or {}
        if status.get("jobStatus") != "RUNNING":
            self._delete()  # nothing is training
            return
        # KubeRay counts a stopped job as complete, and does not retry it.
        head = status["rayClusterStatus"]["head"]["podName"]
        stop = ["ray", "job", "stop", "--address=http://127.0.0.1:8265", status["jobId"]]
        output_of(*self._kubectl, "exec", head, f"--container={CONTAINER}", "--", *stop)
        while self.active_job():
            time.sleep(_POLL_SECONDS)
