"""Two stages at once on Ray, with a core or a GPU each, against the same in turns on one."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.speed.bench import Bench, Config, Row, interleaved, timed
from benchmarks.speed.steps import BareLoop
from schemas.records.checkpoints import Version
from workers.runtime.devices import local_gpus

_JOB_SECONDS = 5


def _steps_a_second(jobs: Sequence[Version]) -> float:
    """From the end of the first job."""
    return sum(job.step - job.from_step for job in jobs[1:]) / (jobs[-1].finished - jobs[0].finished)


def _bare_steps_a_second(config: Config, steps: int) -> float:
    torch.set_num_threads(1)
    loop = BareLoop(config)
    loop.train(2)
    return steps / timed(lambda: loop.train(steps))


def _what_the_cores_allow(bench: Bench, steps: int) -> Row:
    """They may share a cache, the memory's bandwidth, or a physical core."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:

        def loops(count: int) -> float:
            return sum(pool.map(_bare_steps_a_second, [bench.config()] * count, [2 * steps] * count))

        results = interleaved(bench.repeats, lambda: loops(2), lambda: loops(1), warm_up=True)
    return Row("Two bare loops at once, against one", *results, "steps/s", None)


def measure(bench: Bench) -> Iterator[Row]:
    if (local_gpus() if bench.device == "cuda" else bench.threads) < 2:
        return
    steps, core = bench.steps_in(_JOB_SECONDS, 1), min(os.sched_getaffinity(0))

    def run(backend: str, rounds: int, *prefix: str) -> list[Version]:
        lengths = {"defaults__steps": rounds * steps, "defaults__steps_per_job": steps}
        return bench.run(bench.config(2, defaults__threads=1, **lengths), backend, *prefix)

    def at_once() -> float:
        jobs = run("ray", 6)
        stages = [[job for job in jobs if job.stage == name] for name in ("s0", "s1")]
        # Only while both train: alone, a stage has the machine to itself.
        began, ended = max(own[0].finished for own in stages), min(own[-1].finished for own in stages)
        return sum(_steps_a_second([job for job in own if began <= job.finished <= ended]) for own in stages)

    def in_turns() -> float:
        pinned = ("taskset", "-c", str(core)) if bench.device == "cpu" else ()
        return _steps_a_second(run("sequential", 3, *pinned)[1:])

    yield Row(
        "Two stages at once, against in turns on one core",
        *interleaved(bench.repeats, at_once, in_turns),
        "steps/s",
        "≥ 1.85",
    )
    if bench.device == "cpu":
        yield _what_the_cores_allow(bench, steps)
