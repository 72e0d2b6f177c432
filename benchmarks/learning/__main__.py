"""python -m benchmarks.learning [RECIPE]... [--tasks fashion shapes] [--seeds N] [--seconds S]"""

import argparse
import functools
import tempfile
from pathlib import Path

from benchmarks.learning.contenders import Contender, ImagenPytorch, Ours
from benchmarks.learning.tasks import WRITERS, Task

_GOAL, _FIRST_LOOK, _GROWTH = 0.8, 100, 1.4
RECIPES = {
    "defaults": Ours,
    "muon": functools.partial(Ours, optimizer={"kind": "muon", "lr": 4e-3, "warmup_steps": 20}),
    "adamw-as-muon": functools.partial(Ours, optimizer={"lr": 4e-3, "warmup_steps": 20}),
    "lr-1e-4": functools.partial(Ours, optimizer={"lr": 1e-4}),
    "imagen-defaults": functools.partial(ImagenPytorch, dim=32, objective="noise"),
    "imagen-32-noise-1e-3": functools.partial(ImagenPytorch, dim=32, objective="noise", lr=1e-3),
    "imagen-32-v-1e-3": functools.partial(ImagenPytorch, dim=32, objective="v", lr=1e-3),
    "imagen-16-v-1e-3": functools.partial(ImagenPytorch, dim=16, objective="v", lr=1e-3),
    "imagen-16-v-3e-3": functools.partial(ImagenPytorch, dim=16, objective="v", lr=3e-3, max_grad_norm=1.0),
}


def race(contender: Contender, task: Task, most_seconds: float) -> str:
    """Looks at ever longer intervals, and interpolates between the two looks around the goal."""
    step, before, looks = _FIRST_LOOK, (0.0, 1 / len(task.captions)), []
    while True:
        seconds = contender.train_to(step)
        share = max(task.matching(images, task.asked) for images in contender.samples())
        looks.append(f"{share:.0%} at step {step} ({seconds:.0f} s)")
        if share >= _GOAL:
            result = f"{before[0] + (seconds - before[0]) * (_GOAL - before[1]) / (share - before[1]):.0f} s"
            break
        if seconds >= most_seconds:
            result = f"over {seconds:.0f} s"
            break
        step, before = round(step * _GROWTH), (seconds, share)
    return f"{result} | {', '.join(looks)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"by default all: {', '.join(RECIPES)}")
    parser.add_argument("--tasks", nargs="+", choices=WRITERS, default=list(WRITERS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=60, help="a recipe is given up at its first look after these")
    arguments = parser.parse_args()
    if unknown := set(arguments.recipes) - set(RECIPES):
        parser.error(f"there is no recipe {unknown.pop()}")
    print("| Data | Recipe | Time to 80% | Looks |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for task in (Task(name, Path(folder)) for name in arguments.tasks):
            print(f"| {task.name} | its own images | | {task.matching(task.images, task.labels):.0%} |", flush=True)
            for name in arguments.recipes or RECIPES:
                for seed in range(arguments.seeds):
                    result = race(RECIPES[name](task, Path(folder), seed), task, arguments.seconds)
                    print(f"| {task.name} | {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
