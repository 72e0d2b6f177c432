"""From the command to the first step, and from a killed worker to the next."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import orchestrator
from benchmarks.speed.bench import Bench, Row, interleaved, timed
from orchestrator.backends.ray.embedded import LOOPBACK_ENVIRONMENT
from schemas.records.checkpoints import Version
from tests.support import alive, wait_until
from workers.store import RunStore

_IMPORTS = "import os, torch; from diffusers import UNet2DConditionModel; os._exit(0)"
_EMPTY_FIT = """
import os, sys, time
import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

ray.init(address="local", dashboard_host="127.0.0.1", dashboard_port=0, object_store_memory=2**27)
began = time.time()
scaling = ScalingConfig(num_workers=1, use_gpu=sys.argv[1] == "cuda")
TorchTrainer(lambda: None, scaling_config=scaling, run_config=RunConfig(storage_path=os.environ["HOME"])).fit()
print("times", began, time.time(), flush=True)
input()
"""


def empty_fit(device: str) -> tuple[float, float]:
    """The seconds from the start of Python to the end of `fit`, and those of `fit` alone."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment, launched = os.environ | LOOPBACK_ENVIRONMENT | {"HOME": home, "RAY_TMPDIR": home}, time.time()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with psutil.Popen([sys.executable, "-c", _EMPTY_FIT, device], env=environment, text=True, **pipes) as process:
            _, began, ended = next(line for line in process.stdout if line.startswith("times ")).split()
            family = process.children(recursive=True)
            process.communicate("\n")
        for leftover in alive(family):
            leftover.kill()
    return float(ended) - launched, float(ended) - float(began)


def measure(bench: Bench) -> Iterator[Row]:
    config = bench.config(defaults__steps=10**6, defaults__steps_per_job=1)
    orchestrator.prepare(config, quiet=True)
    stage = RunStore.at(config["store"]).stage("s0")

    def seconds_to_a_step(since: float, before: Version | None, process: subprocess.Popen[bytes]) -> float:
        """To the end of the first step of another process than the one that trained `before`."""
        number = before.number if before else 0
        while True:
            number += 1
            version = wait_until(lambda number=number: stage.version(number), process, pause=0.25)
            if before is None or version.workers[0].pid != before.workers[0].pid:
                return float(version.finished - since)

    def sequential() -> float:
        before, launched = stage.latest(), time.time()
        with bench.command(config, "sequential") as process:
            return seconds_to_a_step(launched, before, process)

    def imports() -> float:
        return timed(lambda: subprocess.run([sys.executable, "-c", _IMPORTS], check=True))

    def on_ray() -> tuple[float, float]:
        before, launched = stage.latest(), time.time()
        with bench.command(config, "ray") as process:
            first, last = seconds_to_a_step(launched, before, process), stage.latest()
            assert last is not None
            os.kill(last.workers[0].pid, signal.SIGKILL)
            return first, seconds_to_a_step(time.time(), last, process)

    results = interleaved(bench.repeats + 2, sequential, imports, warm_up=True)
    yield Row("Command to first step: sequential, against the imports", *results, "s", "≤ 1.3")
    ours, theirs = (
        list(zip(*side, strict=True)) for side in interleaved(bench.repeats, on_ray, lambda: empty_fit(bench.device))
    )
    yield Row("Command to first step: Ray, against `ray.init()` and an empty `fit()`", ours[0], theirs[0], "s", "≤ 1.3")
    yield Row("Killed worker to next step, against an empty `fit()`", ours[1], theirs[1], "s", "≤ 1.2")
