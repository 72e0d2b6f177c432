"""Measures preparation and training on 20,000 and on 200,000 images, and compares preparation with plain Pillow.

python -m benchmarks.data [--counts 20000 200000] [--repeats 3 1] [--sizes 64]
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import loky
import numpy as np
import psutil
from PIL import Image, ImageOps

from schemas.config.loading import load_config
from schemas.jobs import StageSpec, WorkerConfig
from tests.minio import Minio
from tests.support import COMMAND, write_config, write_t5
from workers.store import RunStore

_DISTINCT = 1000
_CLASSES = 100


def photo(rng: np.random.Generator) -> bytes:
    """Returns a 500 x 375 JPEG with detail at every scale, so that its file is as large as a photograph's."""
    pixels = np.zeros((375, 500, 3))
    for cells, strength in ((4, 60), (16, 30), (64, 15), (256, 8)):
        coarse = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), dtype=np.uint8))
        pixels += (np.asarray(coarse.resize((500, 375), Image.Resampling.BICUBIC)) / 128 - 1) * strength
    buffer = io.BytesIO()
    Image.fromarray((pixels + 128).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def write_data(folder: Path, count: int, originals: list[Path]) -> None:
    """Writes a dataset sorted by class. Its files are hard links, so that even a large one fits the page cache."""
    for number, choice in enumerate(np.random.default_rng(count).integers(0, len(originals), count)):
        path = folder / f"class-{number * _CLASSES // count:03d}/{number:07d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(originals[choice], path)
        os.link(originals[choice].with_suffix(".txt"), path.with_suffix(".txt"))


def _decode(task: tuple[Path, list[int]]) -> None:
    with Image.open(task[0]) as image:
        for size in task[1]:
            ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BICUBIC).tobytes()


def pillow_alone(folder: Path, sizes: list[int]) -> float:
    """Times decoding and resizing alone, without starting processes, listing files, reading captions or writing."""
    tasks = [(path, sizes) for path in folder.rglob("*.jpg")]
    with multiprocessing.Pool(loky.cpu_count()) as pool:
        began = time.monotonic()
        pool.map(_decode, tasks, chunksize=256)
        return time.monotonic() - began


def measured(
    *arguments: object, env: dict[str, str] | None = None, watch: Path | None = None
) -> tuple[float, int, int]:
    """Runs a command, and returns its seconds, the peak memory of all its processes, and the peak size of `watch`."""
    began = time.monotonic()
    memory = disk = 0
    process = psutil.Popen([COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, env=os.environ | (env or {}))
    while True:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            memory = max(memory, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            disk = max(disk, sum(entry.stat().st_size for entry in os.scandir(watch)) if watch else 0)
        with contextlib.suppress(psutil.TimeoutExpired):
            if process.wait(0.5):
                raise SystemExit(f"cascade {arguments[0]} failed")
            return time.monotonic() - began, memory, disk


def config_for(root: Path, data: Path, sizes: list[int]) -> dict[str, object]:
    stages = [{"name": f"s{size}", "image_size": size, "steps": 1} for size in sizes]
    return {"store": str(root / "run"), "device": "cpu", "data": {"path": str(data)}, "text": None, "stages": stages}


def preparation(root: Path, data: Path, sizes: list[int], repeats: int) -> tuple[float, float, int, float]:
    config = write_config(root / "prepare.yaml", config_for(root, data, sizes))
    runs = []
    for _ in range(repeats):
        shutil.rmtree(root / "run", ignore_errors=True)
        runs.append((pillow_alone(data, sizes), *measured("prepare", config)[:2]))
    bare, ours, memory = map(statistics.median, zip(*runs, strict=True))
    again = measured("prepare", config)[0]
    shutil.rmtree(root / "run")
    return bare, ours, int(memory), again


def training(root: Path, data: Path, minio: Minio, steps: int) -> str:
    """Trains an upsampler on small crops, which is the fastest way for two cores to consume 64 px images."""
    store = minio.new_store()
    cache = root / "cache"
    model = {"dims": [8, 16], "attention": [False, False]}
    stages = [{"name": "base", "image_size": 16}, {"name": "sr", "image_size": 64, "crop_size": 16}]
    config = config_for(root, data, []) | {
        "store": store,
        "text": {"encoder": str(root / "t5"), "max_tokens": 6},
        "defaults": {"model": model, "steps": steps, "steps_per_job": 100, "threads": 1},
        "stages": stages,
        "preview": None,
    }
    file = write_config(root / "train.yaml", config)
    measured("prepare", file, env=minio.environment)
    size = minio.fs.du(store.removeprefix("s3://").partition("/")[0])
    shutil.rmtree(cache, ignore_errors=True)
    write_config(file, config | {"data": {"path": str(data), "cache": str(cache), "cache_size": size // 10}})
    _, memory, disk = measured("train", file, "--stage=sr", env=minio.environment, watch=cache / "cascade-cache")
    versions = list(RunStore.at(store, minio.options).stage("sr").lineage())
    seconds, waited = sum(v.train_seconds for v in versions), sum(v.data_seconds or 0 for v in versions)
    return (
        f"{size / 1e6:,.0f} MB | {disk / 1e6:,.0f} MB | {32 * steps / seconds:,.0f} | {waited / seconds:.2%} | "
        f"{memory / 1e6:,.0f} MB | {loader_alone(file, minio):,.0f}"
    )


def loader_alone(config: Path, minio: Minio, seconds: float = 20) -> float:
    """Returns the examples per second that the loader delivers when nothing is trained."""
    import torch

    from workers.data.loader import MicroBatches
    from workers.jobs.loaders import LoaderCache

    loaded = load_config(config, {"storage_options": minio.options, "retry_for": 1})
    start = RunStore.at(loaded.store, minio.options).current_start()
    with contextlib.closing(LoaderCache(WorkerConfig.of(loaded), torch.device("cpu"))) as loader_cache:
        loader = loader_cache.loader(StageSpec(start, "sr"))
        first = cursor = start.plans["sr"].steps * 32
        began = time.monotonic()
        while time.monotonic() - began < seconds:
            loader.step(lambda ahead, at=cursor: MicroBatches((range(at + 32 * ahead, at + 32 * (ahead + 1)),)))
            cursor += 32
    return (cursor - first) / (time.monotonic() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--sizes", type=int, nargs="+", default=[64])
    parser.add_argument("--repeats", type=int, nargs="+", default=[3, 1], help="for each count")
    parser.add_argument("--steps", type=int, default=1500, help="0 leaves out the training")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        rng = np.random.default_rng(0)
        originals = [root / f"{number}.jpg" for number in range(_DISTINCT)]
        print(f"A JPEG has {statistics.mean(path.write_bytes(photo(rng)) for path in originals) / 1e3:.0f} kB.\n")
        for path in originals:
            path.with_suffix(".txt").write_text(f"a red square {path.stem}")
        print("| Images | Pillow alone | `prepare` | Speed against Pillow | Peak memory | Again, unchanged |")
        for count, repeats in zip(arguments.counts, arguments.repeats, strict=True):
            write_data(root / str(count), count, originals)
            if repeats:
                bare, ours, memory, again = preparation(root, root / str(count), arguments.sizes, repeats)
                figures = f"{bare:.1f} s | {ours:.1f} s | {bare / ours:.2f} | {memory / 1e6:.0f} MB | {again:.1f} s"
                print(f"| {count:,} | {figures} |", flush=True)
        if arguments.steps:
            write_t5(root / "t5")
            print("\n| Images | Prepared | Cache at its fullest | Images/s | Waiting | Peak memory | Loader alone |")
            with Minio(root) as minio:
                for count in arguments.counts:
                    print(f"| {count:,} | {training(root, root / str(count), minio, arguments.steps)} |", flush=True)


if __name__ == "__main__":
    main()
