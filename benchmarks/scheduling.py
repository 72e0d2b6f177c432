"""Simulates runs under the real driver and scheduler, and compares their length with the lower bound.

python -m benchmarks.scheduling
"""

import argparse
import statistics

from tests.simulation import imagen_like


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=24, help="the lower bound of each run")
    parser.add_argument("--runs", type=int, default=20, help="for each size")
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 16, 32, 64, 128, 256, 512, 1024])
    arguments = parser.parse_args()

    print("| GPUs | Median over the bound | Worst | Median restarts |")
    for gpus in arguments.gpus:
        runs = [imagen_like(gpus, arguments.hours, seed, arguments.batch_size) for seed in range(arguments.runs)]
        excess, restarts = [ratio - 1 for ratio, _ in runs], statistics.median(count for _, count in runs)
        print(f"| {gpus:,} | {statistics.median(excess):.1%} | {max(excess):.1%} | {restarts:g} |", flush=True)


if __name__ == "__main__":
    main()
