"""Saves and reloads a checkpoint file of over 5 GB, in a folder and on MinIO, and reports the extra memory used.

python -m benchmarks.large_file
"""

import argparse
import contextlib
import gc
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from tests.minio import Minio
from tests.support import draft_after
from workers.checkpoint.snapshot import Tensors, blob_contents, read_snapshot
from workers.store import RunStore

_TENSOR_BYTES = 10**8


@contextlib.contextmanager
def measured(label: str) -> Iterator[None]:
    """Prints the time and extra memory that a block takes. Mapped files, which the kernel can drop, do not count."""

    def used() -> int:
        memory = psutil.Process().memory_info()
        return int(memory.rss - memory.shared)

    gc.collect()  # s3fs's errors hold on to their callers' tensors, whose release would hide the growth
    readings = [used()]
    done = threading.Event()
    began = time.monotonic()

    def watch() -> None:
        while not done.wait(0.01):
            readings.append(used())

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    print(f"{label}: {time.monotonic() - began:.0f} s, {(max(readings) - readings[0]) / 1e9:.2f} GB more", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5.5)
    parser.add_argument("--store", choices=["folder", "MinIO"], action="append")
    arguments = parser.parse_args()
    count = round(arguments.gigabytes * 1e9 / _TENSOR_BYTES)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

    def tensor(number: int) -> torch.Tensor:
        return torch.arange(_TENSOR_BYTES // 4, dtype=torch.int32) + number

    for kind in arguments.store or ("folder", "MinIO"):
        with tempfile.TemporaryDirectory() as name, Minio(Path(name)) as minio:
            store = RunStore.at(f"{name}/run") if kind == "folder" else RunStore.at(minio.new_store(), minio.options)
            stage = store.stage("base")
            snapshot = {"weights": Tensors({str(n): tensor(n) for n in range(count)})}
            with measured(f"{kind}, publishing {count * _TENSOR_BYTES / 1e9:.1f} GB"):
                version = stage.publish(draft_after(None, "aa"), blob_contents(snapshot))
            del snapshot
            with measured(f"{kind}, loading it"):
                loaded = read_snapshot(stage, version, ["weights"])["weights"].tensors
            if not all(torch.equal(loaded[str(number)], tensor(number)) for number in range(count)):
                raise SystemExit("What was loaded is not what was published.")
            del loaded


if __name__ == "__main__":
    main()
