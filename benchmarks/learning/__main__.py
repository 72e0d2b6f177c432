"""python -m benchmarks.learning [RECIPE]... [--tasks fashion emoji] [--seeds N] [--max-seconds S] [--work FOLDER]"""

import argparse
import functools
import itertools
import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.learning.contenders import Cascade, ImagenPytorch
from benchmarks.learning.tasks import READERS, Task

_UNET = {"stages__base__model": {"preset": "tiny"}, "stages__sr__model": {"preset": "tiny"}}
RECIPES = {
    "init": Cascade,
    "0.1.0": functools.partial(Cascade, release=True),
    "imagen-pytorch": ImagenPytorch,
    # These each differ from `init` in one choice.
    "adamw": functools.partial(Cascade, defaults__optimizer__kind="adamw"),
    "ddpm": functools.partial(Cascade, defaults__diffusion__objective="ddpm"),
    "unet": functools.partial(Cascade, **_UNET, defaults__diffusion__objective="flow", stages__base__batch_size=32),
    "velocity": functools.partial(Cascade, defaults__diffusion={"objective": "flow", "prediction": "v"}),
    "uniform": functools.partial(Cascade, defaults__diffusion__density="uniform"),
    "no-residual": functools.partial(Cascade, defaults__diffusion__residual_scale=0),
}
# These are the training times at which a recipe is scored. The other recipes are scored at the shortest.
_SHORTEST = 60
_BUDGETS = {"init": (_SHORTEST, 600, 2400), "0.1.0": (240, 600, 2400), "imagen-pytorch": (240,)}
# These are the training times at which a turn ends.
_TURNS = sorted({120, 420, *range(900, 2400, 300), *itertools.chain(*_BUDGETS.values())})


def stored_results(work: Path) -> list[dict[str, Any]]:
    path = work / "results.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def race(task: Task, recipes: Sequence[str], seed: int, max_seconds: int, work: Path) -> None:
    """Trains the recipes in turns, since the machine's speed drifts, and scores each at the budgets that it lacks."""
    done = {(r["recipe"], r["budget"]) for r in stored_results(work) if (r["task"], r["seed"]) == (task.name, seed)}
    missing = {
        name: [
            budget for budget in _BUDGETS.get(name, [_SHORTEST]) if budget <= max_seconds and (name, budget) not in done
        ]
        for name in recipes
    }
    folder = work / task.name
    contenders = {name: RECIPES[name](task, folder / f"{name}-{seed}", seed) for name in recipes if missing[name]}
    for seconds in _TURNS:
        for name, contender in contenders.items():
            if seconds <= max(missing[name]):
                contender.train_for(seconds)
            if seconds in missing[name]:
                result = {"task": task.name, "recipe": name, "seed": seed, "budget": seconds}
                result |= {"seconds": contender.seconds, "steps": contender.steps}
                result |= task.scores(contender.samples())._asdict()
                with (work / "results.jsonl").open("a") as file:
                    print(json.dumps(result), file=file)
                print(result, flush=True)


def print_table(task: Task, recipes: Sequence[str], work: Path) -> None:
    def spread(rows: Sequence[dict[str, Any]], key: str, digits: int) -> str:
        values = [row[key] for row in rows]
        ends = f" ({min(values):,.{digits}f} to {max(values):,.{digits}f})" if len(values) > 1 else ""
        return f"{statistics.mean(values):,.{digits}f}{ends}"

    real = task.scores(task.images[task.asked])
    print(f"\n{task.name}, whose own images have a distance of {real.distance:.1f} and {real.accuracy:.1f}%:")
    print("| Recipe | Seeds | Seconds | Steps | Distance | Accuracy, % |\n|---|---|---|---|---|---|")
    for name in recipes:
        results = [result for result in stored_results(work) if (result["task"], result["recipe"]) == (task.name, name)]
        for budget in sorted({result["budget"] for result in results}):
            rows = [result for result in results if result["budget"] == budget]
            means = [f"{statistics.mean(row[key] for row in rows):,.0f}" for key in ("seconds", "steps")]
            cells = [name, str(len(rows)), *means, spread(rows, "distance", 1), spread(rows, "accuracy", 1)]
            print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"by default the first three of {list(RECIPES)}")
    parser.add_argument("--tasks", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--max-seconds", type=int, default=240, help="600 and 2400 add the long budgets")
    parser.add_argument("--work", type=Path, help="keeps the runs and the results, so that the benchmark can resume")
    arguments = parser.parse_args()
    if unknown := set(arguments.recipes) - set(RECIPES):
        parser.error(f"there is no recipe {unknown.pop()}")
    recipes = arguments.recipes or list(RECIPES)[:3]
    with tempfile.TemporaryDirectory() as temporary:
        work = (arguments.work or Path(temporary)).absolute()
        tasks = [Task(name, work) for name in arguments.tasks]
        for seed, task in itertools.product(range(arguments.seeds), tasks):
            race(task, recipes, seed, arguments.max_seconds, work)
        for task in tasks:
            print_table(task, recipes, work)


if __name__ == "__main__":
    main()
