"""Sends a run to a cluster, and follows or stops it there."""

from collections.abc import Iterator
from typing import Protocol

from orchestrator.submit.targets import Submission, Target


class Scheduler(Protocol):
    """Manages one run's job on a cluster's own scheduler: Ray Jobs, KubeRay or Slurm."""

    def render(self, submission: Submission) -> str:
        """Returns what `submit` would send, without secrets."""

    def active_job(self) -> str | None:
        """Returns the id of the job, if it is queued or running."""

    def submit(self, submission: Submission) -> str:
        """Returns the new job's id."""

    def logs(self, *, follow: bool) -> Iterator[str]: ...

    def stop(self, job: str) -> None:
        """Returns once the job has saved and ended."""


def open_scheduler(target: Target) -> Scheduler:
    if target.via == "ray":
        from orchestrator.submit.ray_jobs import RayJobs

        return RayJobs(target)
    if target.via == "kuberay":
        from orchestrator.submit.kuberay import KubeRay

        return KubeRay(target)
    from orchestrator.submit.slurm import Slurm

    return Slurm(target)
