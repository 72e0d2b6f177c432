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

_REQUEST_SECONDS = 30
_POLL_SECONDS = 0.5
_TRAIN = ["-P", "-m", "orchestrator", "train"]
_RAY = [sys.executable, "-m", "ray.scripts.scripts"]


def train(arguments: list[str]) -> int:
    """Trains, and returns the exit status. KubeRay retries every failed job, so a hopeless one is stopped instead."""
    from orchestrator.submit.progress import work_saved

    before = work_saved(arguments)
    # Ray signals every process of the job, and this one must outlive the driver, which saves first.
    signal.signal(signal.SIGTERM, lambda *_: None)
    status = subprocess.run([sys.executable, *_TRAIN, *arguments]).returncode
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
    time.sleep(_REQUEST_SECONDS)


def drain(seconds: int) -> None:
    """Drains this pod's Ray node, on which the run saves, and returns as soon as the node has no more work.

    The pod would not end by itself, since `ray start --block` outlives its drained node.
    """
    deadline = time.monotonic() + seconds
    reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=evicted"]
    command = [*_RAY, "drain-node", *reason, f"--deadline-remaining-seconds={seconds}"]
    # When the whole cluster is deleted, the head may be gone already, and then there is no run left to save.
    with contextlib.suppress(subprocess.TimeoutExpired):
        if subprocess.run(command, timeout=_REQUEST_SECONDS).returncode == 0:
            while _has_work() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)


def _has_work() -> bool:
    """Ray ends a drained worker's raylet once it is idle. A head never is, as Ray Train leaves an actor there."""
    found = (process.info for process in psutil.process_iter(["name", "cmdline", "status"]))
    processes = [info for info in found if info["status"] != psutil.STATUS_ZOMBIE]
    names = {info["name"] for info in processes}
    if "gcs_server" in names:
        return any((info["cmdline"] or [])[1:5] == _TRAIN for info in processes)
    return "raylet" in names


if __name__ == "__main__":
    if sys.argv[1] == "drain":
        drain(int(sys.argv[2]))
    else:
        sys.exit(train(sys.argv[2:]))
