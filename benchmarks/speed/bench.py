"""What the groups share: the data, the models, the way to compare, and a row of the table."""

import contextlib
import functools
import io
import os
import statistics
import subprocess
import tarfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import loky

import orchestrator
from schemas.records.checkpoints import Version
from tests.support import COMMAND, REPOSITORY, changed, versions_of, write_config, write_images, write_t5
from workers.runtime.devices import local_device_kind

Config = dict[str, Any]

_RELEASE = "d77b207"
_MODELS = {
    "cpu": {"image_size": 16, "batch_size": 32, "model": {"dims": [32, 64], "attention": [False, True]}},
    "cuda": {"image_size": 64, "batch_size": 128, "model": {"kind": "transformer", "preset": "medium"}},
}


def release_source(root: Path) -> Path:
    """Unpacks release 0.1.0 from the repository's history. Put the result first on a process's `PYTHONPATH`."""
    archive = subprocess.check_output(["git", "archive", _RELEASE], cwd=REPOSITORY)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(root / "release", filter="data")
    return root / "release"


@dataclass(frozen=True)
class Row:
    measure: str
    ours: Sequence[float]
    baseline: Sequence[float]
    unit: str
    target: str | None
    """Such as `≥ 0.97`."""
    note: str = ""

    def __str__(self) -> str:
        ratios = [ours / baseline for ours, baseline in zip(self.ours, self.baseline, strict=True)]
        ratio, target = statistics.median(ratios), ""
        if self.target:
            sign, bound = self.target.split()
            target = self.target + (
                "" if (ratio >= float(bound) if sign == "≥" else ratio <= float(bound)) else ", **missed**"
            )
        figures = [f"{statistics.median(values):,.4g} {self.unit}" for values in (self.ours, self.baseline)]
        cells = [self.measure + self.note, *figures, f"{ratio:.3f}", f"{min(ratios):.3f} to {max(ratios):.3f}", target]
        return f"| {' | '.join(cells)} |"


def interleaved(repeats: int, *sides: Callable[[], Any], warm_up: bool = False) -> list[list[Any]]:
    """Each side's results. They take turns at going first, so that a drift of the machine favours none."""
    if warm_up:
        for side in sides:
            side()
    results: list[list[Any]] = [[] for _ in sides]
    for repeat in range(repeats):
        for number in range(len(sides))[:: -1 if repeat % 2 else 1]:
            results[number].append(sides[number]())
    return results


def timed(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


class Bench:
    def __init__(self, root: Path, device: Any, repeats: int) -> None:
        self.root, self.device, self.repeats = root, local_device_kind(device), repeats
        self.threads = min(loky.cpu_count(), 16)

    @functools.cached_property
    def data(self) -> Path:
        return write_images(self.root / "data", count=1024, size=256 if self.device == "cuda" else 32)

    @functools.cached_property
    def encoder(self) -> Path:
        from workers.encoders.base import quiet_transformers

        with quiet_transformers():
            return write_t5(self.root / "t5")

    @functools.cached_property
    def release(self) -> Path:
        return release_source(self.root)

    def config(self, stages: int = 1, **overrides: Any) -> Config:
        """Like stages that upsample nothing, in a new store, without previews or evaluation."""
        config = {
            "store": str(self.root / uuid.uuid4().hex),
            "device": self.device,
            "data": {
                "path": str(self.data),
                "caption_lines": "alternatives",
                "validation": 0,
                "prepared": str(self.root / "prepared"),
            },
            "text": {"encoder": str(self.encoder), "max_tokens": 12},
            "defaults": _MODELS[self.device] | {"upsamples": None, "devices": 1, "threads": self.threads, "steps": 1},
            "stages": [{"name": f"s{number}"} for number in range(stages)],
            "preview": None,
            "evaluation": None,
        }
        return changed(config, **overrides)

    def config_with_defaults(self, stages: int = 1, **overrides: Any) -> Config:
        """The same, with the default previews, held-out images and validation."""
        config = self.config(stages, **overrides)
        del config["preview"], config["evaluation"], config["data"]["validation"]
        return config

    def steps_in(self, seconds: float, threads: int) -> int:
        config = self.config(defaults__steps=20, defaults__steps_per_job=10, defaults__threads=threads)
        version = orchestrator.train(config, backend="sequential", quiet=True).history()[-1]
        return round(seconds * 10 / version.train_seconds)

    @contextlib.contextmanager
    def command(self, config: Config, backend: str, *prefix: str) -> Iterator[subprocess.Popen[bytes]]:
        """`cascade train`, which is told to stop on leaving."""
        file = write_config(self.root / "cascade.yaml", config)
        with subprocess.Popen(
            [*prefix, COMMAND, "train", file, f"--backend={backend}"], stdout=subprocess.DEVNULL
        ) as process:
            try:
                yield process
            finally:
                process.terminate()

    def run(self, config: Config, backend: str, *prefix: str) -> list[Version]:
        """Its versions, in the order in which they were trained."""
        with self.command(config, backend, *prefix) as process:
            if process.wait():
                raise SystemExit("cascade train failed")
        options = config.get("storage_options")
        versions = (v for stage in config["stages"] for v in versions_of(config["store"], stage["name"], options))
        return sorted(versions, key=lambda version: version.finished)

    def watched(self, side: Callable[[], float], usage: list[tuple[float, float]]) -> Callable[[], float]:
        """On a GPU, also notes its utilisation and memory while the side runs."""

        def watch(done: threading.Event) -> None:
            gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            query = [
                "nvidia-smi",
                f"--id={gpu}",
                "--query-gpu=utilization.gpu,memory.used",
                "--format=csv,noheader,nounits",
            ]
            while not done.wait(0.5):
                with contextlib.suppress(OSError, ValueError, subprocess.CalledProcessError):
                    busy, memory = map(float, subprocess.check_output(query, text=True).split(","))
                    if busy:  # a side spends most of its time starting and saving, which is not timed
                        usage.append((busy, memory))

        def run() -> float:
            done = threading.Event()
            threading.Thread(target=watch, args=(done,), daemon=True).start()
            try:
                return side()
            finally:
                done.set()

        return run if self.device == "cuda" else side

    def throughput(
        self, ours: Mapping[str, Callable[[], float]], baseline: Callable[[], float], target: str, repeats: int
    ) -> Iterator[Row]:
        """A row for each of ours, which must warm themselves up."""
        sides = [*ours.values(), baseline]
        usages: list[list[tuple[float, float]]] = [[] for _ in sides]
        baseline()
        *results, theirs = interleaved(repeats, *map(self.watched, sides, usages))
        for measure, result, usage in zip(ours, results, usages, strict=False):
            notes = [
                f"{statistics.median(busy for busy, _ in looks):.0f}% busy, {max(used for _, used in looks):,.0f} MiB"
                for looks in (usage, usages[-1])
                if looks
            ]
            note = f" (GPU {' against '.join(notes)})" if notes else ""
            yield Row(measure, result, theirs, "images/s", target, note)

    def images_a_second(self, config: Config) -> float:
        """In the second round of a new run, with all that lies between its steps. The first is uploaded meanwhile."""
        steps, stages = config["defaults"]["steps_per_job"], len(config["stages"])
        ends = [version.finished for version in self.run(changed(config, defaults__steps=2 * steps), "sequential")]
        return stages * steps * config["defaults"]["batch_size"] / (ends[-1] - ends[stages - 1])
