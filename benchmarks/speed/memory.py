"""The memory of the driver and its workers after 500 jobs, against 50."""

import contextlib
import statistics
import time
from collections.abc import Iterator

import psutil

from benchmarks.speed.bench import Bench, Row
from tests.support import wait_until
from workers.store import RunStore


def _resident(pids: set[int]) -> float:
    """The median of some looks, as a step takes and frees memory."""
    looks = []
    for _ in range(9):
        with contextlib.suppress(psutil.NoSuchProcess):
            looks.append(sum(psutil.Process(pid).memory_info().rss for pid in pids) / 1e6)
        time.sleep(0.05)
    return statistics.median(looks)


def measure(bench: Bench) -> Iterator[Row]:
    small = {"defaults__model": {"dims": [8, 16]}, "defaults__batch_size": 8, "defaults__threads": 1}
    for backend in ("sequential", "ray"):
        config = bench.config(2, defaults__steps=10**6, defaults__steps_per_job=1, **small)
        stages, found = [RunStore.at(config["store"]).stage(name) for name in ("s0", "s1")], []
        with bench.command(config, backend) as process:
            for jobs in (50, 500):
                wait_until(lambda: all(stage.version(jobs // 2) for stage in stages), process, 1200, 0.2)  # noqa: B023
                workers = {version.workers[0].pid for stage in stages if (version := stage.latest())}
                found.append([_resident({process.pid, *workers})])
        yield Row(f"Memory after 500 jobs, against 50: {backend}", found[1], found[0], "MB", "≤ 1.1")
