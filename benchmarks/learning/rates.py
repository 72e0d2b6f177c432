"""python -m benchmarks.learning.rates: the base stage's held-out loss at three widths, around their default rates."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.learning.contenders import Cascade
from benchmarks.learning.tasks import Task
from schemas.config.transformer import TransformerConfig

_WIDTHS = (64, 128, 256)
_TRIALS = ((0.5, "constant"), (1, "constant"), (2, "constant"), (4, "constant"), (1, "cosine"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--widths", nargs="+", type=int, default=_WIDTHS)
    parser.add_argument("--work", type=Path, help="keeps the runs, so that the benchmark can resume")
    arguments = parser.parse_args()
    print(f"| Width | Default rate | {' | '.join(f'{factor} x, {schedule}' for factor, schedule in _TRIALS)} |")
    with tempfile.TemporaryDirectory() as temporary:
        work = (arguments.work or Path(temporary)).absolute()
        task = Task("emoji", work)
        for width in arguments.widths:
            usual = TransformerConfig(width=width).default_lr("muon")
            cells = [str(width), f"{usual:g}"]
            for factor, schedule in _TRIALS:
                folder = work / task.name / f"width-{width}-{factor * usual:g}-{schedule}-{arguments.steps}"
                changes = {"defaults__optimizer__lr": factor * usual, "defaults__optimizer__schedule": schedule}
                run = Cascade(task, folder, 0, stages=1, stages__base__model__width=width, **changes)
                run.train_to(arguments.steps)
                cells.append(f"{run.validation_loss():.4f}")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
