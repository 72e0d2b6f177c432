"""Runs inside a RayJob's pods: `train CONFIG ...` is the job's entry point, and `drain SECONDS` their preStop hook."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil

from schemas.errors import RunError, UsageError

_DRAIN_REQUEST_SECONDS = 30
_POLL_SECONDS = 0.5
_RAY = [sys.executable, "-m", "ray.scripts.scripts"]


def train(arguments: list[str]) -> int:
    """Trains, and returns the exit status. KubeRay retries every failed job, so a hopeless one is stopped instead."""
    from orchestrator.submit.progress import work_saved

    before = work_saved(arguments)
    # Ray signals every process of the job, and this one must outlive the driver, which saves first.
    signal.signal(signal.SIGTERM, lambda *_: None)
    status = subprocess.run([sys.executable, "-P", "-m", "orchestrator", "train", *arguments]).returncode
    # A store that cannot be read may be back by the next try.
    is_stuck = status == RunError.exit_status and before is not None and work_saved(arguments) == before
    if status == UsageError.exit_status or is_stuck:
        print("Another try would fail in the same way, so the job is stopped. Submit it again once that is mended.")
        sys.stdout.flush()
        _stop_own_job()
    return status


def _stop_own_job() -> None:
    """Returns only if that fails. KubeRay counts a stopped job as complete."""
    from ray.job_submission import JobSubmissionClient

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    job = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])["metadata"]["job_submission_id"]
    JobSubmissionClient().stop_job(job)
    time.sleep(_DRAIN_REQUEST_SECONDS)


def drain(seconds: int) -> None:
    """Drains this pod's Ray node, on which the run saves, and returns as soon as the node has ended.

    Ray ends a drained node once it is idle, but `ray start --block`, and so the pod, would run on.
    """
    deadline = time.monotonic() + seconds
    reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=evicted"]
    command = [*_RAY, "drain-node", *reason, f"--deadline-remaining-seconds={seconds}"]
    # When the whole cluster is deleted, the head may be gone already, and then there is no run left to save.
    with contextlib.suppress(subprocess.TimeoutExpired):
        if _has_raylet() and subprocess.run(command, timeout=_DRAIN_REQUEST_SECONDS).returncode == 0:
            while _has_raylet() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)


def _has_raylet() -> bool:
    processes = (process.info for process in psutil.process_iter(["name", "status"]))
    return any(info["name"] == "raylet" and info["status"] != psutil.STATUS_ZOMBIE for info in processes)


if __name__ == "__main__":
    if sys.argv[1] == "drain":
        drain(int(sys.argv[2]))
    else:
        sys.exit(train(sys.argv[2:]))
