"""Implements `--via slurm`, which submits a batch script that runs `slurm_job.py`."""

import codecs
import contextlib
import getpass
import math
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator

from orchestrator.submit import output_of
from orchestrator.submit.targets import Submission, Target
from schemas.config.loading import parse_overrides
from schemas.errors import RunError, UsageError
from schemas.urls import secrets_in_urls
from workers.io.credentials import first_secret_key

JOB_ENDS = "The job ends with status"

_POLL_SECONDS = 2
_MAX_PAUSE_SECONDS = 60
_MAX_WARNING_SECONDS = 65535


def _directive(option: str, value: object) -> str:
    text = str(value)
    if re.search(r"[\x00-\x1f]", text):
        raise UsageError(f"Slurm cannot take {text!r} for --{option}. Remove its control characters.")
    # sbatch is no shell: it knows double quotes, and backslashes inside them.
    quoted = text if re.fullmatch(r"[\w@%+=:,./-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{option}={quoted}"


class Slurm:
    """Manages a run's batch job through sbatch, squeue and scancel."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._log = target.folder / f"{target.name}.log"

    def render(self, submission: Submission) -> str:
        cluster = submission.config.cluster
        gpus = submission.config.gpus_per_node
        submission.check_stages_fit()
        submission.secret_variables()  # only checks that they are set, since sbatch passes the environment on
        overrides = parse_overrides(submission.assignments)
        options = {key: value for key, value in overrides.items() if "storage_options" in f"{key}{value}"}
        if first_secret_key(options) or any(map(secrets_in_urls, submission.assignments)):
            remedy = "Put it in the config or the environment."
            raise UsageError(f"--set: a secret would stand in the batch script. {remedy}")
        warning = min(cluster.time_to_save, (cluster.time or math.inf) / 4, _MAX_WARNING_SECONDS)
        log = str(self._log)
        options = {
            "job-name": self._target.name,
            "partition": cluster.partition,
            "account": cluster.account,
            "nodes": cluster.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": submission.config.cpus_per_node,
            "gres": ":".join(filter(None, ["gpu", cluster.gpu_type, str(gpus)])) if gpus else None,
            "mem": cluster.memory_per_node,
            "time": cluster.time and math.ceil(cluster.time / 60),
            "signal": f"B:USR1@{math.ceil(warning)}",
            "chdir": self._target.folder,
            # A backslash turns Slurm's % patterns off, and escapes what follows it.
            "output": log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%"),
            "open-mode": "append",
        }
        settings = [f"--set={assignment}" for assignment in submission.assignments]
        job = [sys.executable, "-P", "-m", "orchestrator.submit.slurm_job", str(submission.file), *settings]
        lines = [
            "#!/bin/bash -l" if cluster.setup else "#!/bin/bash",  # `module` needs a login shell
            *(_directive(option, value) for option, value in options.items() if value is not None),
            "#SBATCH --requeue",
            *(f"#SBATCH {option}" for option in cluster.raw.slurm),
            "",
            "set -e",
            *(f"export {name}={shlex.quote(value)}" for name, value in cluster.env.items()),
            *cluster.setup,
            "",
            "# Starts a Ray head here and, with srun, a Ray node on each machine; then runs `cascade train`.",
            "# On the time limit or pre-emption it lets the run save, and calls `scontrol requeue`.",
            f"exec {shlex.join([*job, *submission.stage_options()])}",
        ]
        return "\n".join(lines) + "\n"

    def _states(self) -> dict[str, str]:
        own = [f"--user={getpass.getuser()}", f"--name={self._target.name}"]
        lines = output_of("squeue", "--noheader", *own, "--format=%i %T").splitlines()
        return dict(line.split() for line in lines)

    def active_job(self) -> str | None:
        return next(iter(self._states()), None)

    def submit(self, submission: Submission) -> str:
        return output_of("sbatch", "--parsable", text=self.render(submission)).strip().partition(";")[0]

    def logs(self, *, follow: bool) -> Iterator[str]:
        """Yields the run's log, which is one file for all of its allocations."""
        queue = _Queue(self._states)
        while not self._log.exists():
            if not (jobs := queue.states()):
                remedy = "`cascade submit` starts one."
                raise UsageError(f"There is no log at {self._log}, and no job of this run. {remedy}")
            if not follow:
                yield f"The job {next(iter(jobs))} is queued, and has no log yet.\n"
                return
            time.sleep(_POLL_SECONDS)
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with self._log.open("rb") as log:
            while follow and queue.states():
                if JOB_ENDS in (text := decoder.decode(log.read())):
                    queue.expect_a_change()
                yield text
                time.sleep(_POLL_SECONDS)
            yield decoder.decode(log.read(), final=True)

    def stop(self, job: str) -> None:
        deadline = time.monotonic() + self._target.time_to_save
        queue = _Queue(self._states)
        asked = cancelled = False
        while state := queue.states().get(job):
            if state == "RUNNING" and time.monotonic() < deadline:
                if not asked:
                    output_of("scancel", "--batch", "--signal=USR2", job)
                    asked = True
            elif not cancelled:  # the job is out of time, pending, or has just been requeued
                output_of("scancel", "--quiet", job)
                cancelled = True
                queue.expect_a_change()
            time.sleep(_POLL_SECONDS)


class _Queue:
    """Asks squeue ever more rarely, down to once a minute, since frequent calls slow the controller for everyone."""

    def __init__(self, ask: Callable[[], dict[str, str]]) -> None:
        self._ask = ask
        self._states: dict[str, str] | None = None
        self.expect_a_change()

    def expect_a_change(self) -> None:
        self._pause = _POLL_SECONDS
        self._next = time.monotonic() + self._pause

    def states(self) -> dict[str, str]:
        """Returns the state of each of the run's jobs, as last heard."""
        if self._states is None:
            self._states = self._ask()
        elif time.monotonic() >= self._next:
            with contextlib.suppress(RunError):  # a busy controller times out
                self._states = self._ask()
            self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS)
            self._next = time.monotonic() + self._pause
        return self._states
