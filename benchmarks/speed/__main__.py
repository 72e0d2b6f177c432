"""python -m benchmarks.speed [GROUP]... [--device cuda] [--repeats N] [--peers PYTHON]"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.bench import Bench

GROUPS = (
    *("steps", "operations", "loader", "jobs", "publish", "overlap", "sharding"),
    *("imagen", "denoising", "concurrency", "startup", "history", "memory"),
)
_WITH_PEERS = ("imagen", "denoising")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"by default all: {', '.join(GROUPS)}")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has the other trainers")
    parser.add_argument("--here", action="store_true", help="measure one group in this process")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()}")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ.pop("RAY_ADDRESS", None)
    if arguments.here:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(folder), arguments.device, arguments.repeats)
            for row in importlib.import_module(f"benchmarks.speed.{arguments.groups[0]}").measure(bench):
                print(row, flush=True)
        return

    print("| Measure | Ours | Baseline | Result | Range | Target |\n|---|---|---|---|---|---|", flush=True)
    options = [f"--device={arguments.device}", f"--repeats={arguments.repeats}", "--here"]
    failed = []
    for group in arguments.groups or GROUPS:  # each in a new process, which no earlier one has warmed or bloated
        python = arguments.peers if group in _WITH_PEERS else sys.executable
        if subprocess.run([python, "-m", "benchmarks.speed", group, *options]).returncode:
            failed.append(group)
    sys.exit(f"Could not measure: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
