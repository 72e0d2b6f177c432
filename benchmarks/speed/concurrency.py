"""Two stages at once on Ray, with a core or a GPU each, against the same in turns on one."""

import os
from collections.abc import Iterator, Sequence

from benchmarks.speed.bench import Bench, Row, interleaved
from schemas.records import Version
from workers.devices import local_gpus

_JOB_SECONDS = 5


def _steps_a_second(jobs: Sequence[Version]) -> float:
    """From the end of the first job."""
    return sum(job.step - job.from_step for job in jobs[1:]) / (jobs[-1].finished - jobs[0].finished)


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
