"""The share of wall time in training steps, with jobs of 10 s."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchmarks.speed.bench import Bench, Row
from schemas.records.run import Version
from tests.minio import Minio
from tests.support import changed
from workers.runtime.devices import local_gpus

_JOB_SECONDS = 10


def _after_the_first_round(versions: Sequence[Version]) -> tuple[list[float], list[float]]:
    """Each job's seconds in steps, and those since its worker's last job ended."""
    by_worker = defaultdict(list)
    for version in versions:
        by_worker[version.workers[0].pid].append(version)
    pairs = [pair for own in by_worker.values() for pair in itertools.pairwise(own) if pair[1].round != 1]
    return [job.train_seconds for _, job in pairs], [job.finished - before.finished for before, job in pairs]


def measure(bench: Bench) -> Iterator[Row]:
    half, on_gpus = max(bench.threads // 2, 1), bench.device == "cuda"
    steps = {threads: bench.steps_in(_JOB_SECONDS, threads) for threads in {bench.threads, half}}
    everything = {"defaults__devices": local_gpus()} if on_gpus else {}
    cases = [
        ("sequential", "one stage", 1, bench.threads, {}),
        ("sequential", "two stages in turns", 2, bench.threads, {}),
        ("ray", "two stages in turns", 2, bench.threads, everything),
        *[("ray", "two stages at once", 2, half, {})] * (not on_gpus or local_gpus() > 1),
    ]
    with Minio(bench.root) as minio:
        for (backend, what, stages, threads, more), store in itertools.product(cases, ("folder", "MinIO")):
            rounds = 1 + -(-bench.repeats // stages)
            config = bench.config(stages, defaults__threads=threads, defaults__steps_per_job=steps[threads], **more)
            config = changed(config, defaults__steps=rounds * steps[threads])
            if store == "MinIO":
                config |= {"store": minio.new_store(), "storage_options": minio.options}
            training, wall = _after_the_first_round(bench.run(config, backend))
            yield Row(f"Time in steps: {backend}, {what}, {store}", training, wall, "s", "≥ 0.98")
