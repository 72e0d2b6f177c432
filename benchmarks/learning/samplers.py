"""python -m benchmarks.learning.samplers WORK: other sampling settings, on the `init` runs that the benchmark left."""

import argparse
from pathlib import Path

from benchmarks.learning.contenders import Cascade
from benchmarks.learning.tasks import READERS, Task

_OPTIONS = (
    "",
    "--guidance 1",
    "--guidance-interval 0 999",
    "--sampler dpm++",
    "--sampler dpm++sde",
    "--sampler ddim",
    "--autoguidance 1.3",
    "--guidance 1 --autoguidance 1.3",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the benchmark's --work")
    parser.add_argument("--tasks", nargs="+", choices=READERS, default=list(READERS))
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    for name in arguments.tasks:
        task = Task(name, work)
        run = Cascade(task, work / name / "init-0", 0)
        print(f"\n{name}, after {run.seconds:.0f} s:\n| Options | Distance | Accuracy, % |")
        for options in _OPTIONS:
            scores = task.scores(run.samples(options.split()))
            print(f"| {options} | {scores.distance:.1f} | {scores.accuracy:.1f} |", flush=True)


if __name__ == "__main__":
    main()
