"""The pause, the memory and the time that publishing 1 GB of state takes."""

import ctypes
import functools
import gc
import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor, nn

import orchestrator
from benchmarks.speed.bench import Bench, Row, interleaved, timed
from tests.minio import Minio
from tests.support import changed, draft_after
from workers.checkpoint.async_writer import upload_snapshot
from workers.checkpoint.snapshot import Tensors
from workers.store import RunStore

_TENSORS, _ELEMENTS = 60, 2**20  # as weights, EMA and two moments
_STATE_BYTES = 4 * 4 * _TENSORS * _ELEMENTS
_UPLOAD_SECONDS = {"folder": 6, "MinIO": 14}


class Heavy(orchestrator.Stage):
    """Its first step of three waits, as a real job would outlast the upload of the one before."""

    def __init__(self, wait: float, marks: dict[int, tuple[float, float]]) -> None:
        self.wait, self.marks = wait, marks

    def build(self) -> nn.Module:
        return nn.ParameterList(torch.zeros(_ELEMENTS) for _ in range(_TENSORS))

    def loss(self, model: Any, batch: Any) -> Tensor:
        self.began = time.monotonic()
        if self.context.step == 1:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # or what earlier runs have freed would hide the growth
        if self.context.step in (4, 7):
            time.sleep(self.wait)
        return torch.stack([parameter.sum() for parameter in model]).sum()

    def after_step(self, info: orchestrator.StepInfo) -> None:
        info.model[0][0].item()
        self.marks[info.step] = (self.began, time.monotonic())


def _writing(bench: Bench) -> Row:
    """Both sides flush to the disk, since a checkpoint that is only in the page cache survives no power cut."""
    counts = {"weights": _TENSORS, "ema": _TENSORS, "optimizer": 2 * _TENSORS}
    snapshot = {
        blob: Tensors.copy_of({str(number): torch.randn(_ELEMENTS) for number in range(count)})
        for blob, count in counts.items()
    }
    folder = bench.root / "written"

    def ours() -> None:
        stage, draft = RunStore.at(str(folder)).stage("base"), draft_after(None, "aa")
        stage.commit(draft, upload_snapshot(stage, draft, snapshot), [])

    def plain() -> None:
        with (folder / "bytes").open("wb") as file:
            for tensors in snapshot.values():
                file.writelines(tensor.numpy() for tensor in tensors.tensors.values())
            file.flush()
            os.fsync(file.fileno())

    def in_a_new_folder(write: Callable[[], None]) -> float:
        folder.mkdir()
        seconds = timed(write)
        shutil.rmtree(folder)
        return seconds

    sides = (functools.partial(in_a_new_folder, side) for side in (ours, plain))
    results = interleaved(3 * bench.repeats, *sides, warm_up=True)
    return Row("Checksum, check and write of 1 GB to a folder, against writing the bytes", *results, "s", "≤ 1.4")


def measure(bench: Bench) -> Iterator[Row]:
    def one_copy() -> float:
        state = [torch.ones(_ELEMENTS, device=bench.device) for _ in range(4 * _TENSORS)]
        # Into memory that is in use already, as new pages cost several times the copy.
        hosts = [torch.ones(_ELEMENTS, pin_memory=bench.device == "cuda") for _ in state]
        return timed(lambda: [host.copy_(tensor) for host, tensor in zip(hosts, state, strict=True)])

    def publish(store: str, minio: Minio) -> tuple[float, float]:
        marks, peaks, done = dict[int, tuple[float, float]](), defaultdict[int, int](int), threading.Event()

        def watch() -> None:
            """The peak on the way to each step's end, up to that which follows the first publish."""
            while not done.wait(0.005) and (step := len(marks) + 1) <= 4:
                peaks[step] = max(peaks[step], psutil.Process().memory_info().rss)

        model = {"target": lambda: Heavy(_UPLOAD_SECONDS[store], marks)}
        stage = {"name": "heavy", "model": model, "dataset": lambda: range(8), "steps": 7, "steps_per_job": 3}
        config = changed(bench.config() | {"stages": [stage], "text": None}, defaults={"threads": bench.threads})
        if store == "MinIO":
            config |= {"store": minio.new_store(), "storage_options": minio.options}
        threading.Thread(target=watch).start()
        orchestrator.train(config, backend="sequential", quiet=True)
        done.set()
        if store == "folder":  # each repeat leaves 3 GB
            shutil.rmtree(config["store"])
        gaps = {step: marks[step + 1][0] - marks[step][1] for step in (5, 6)}
        return gaps[6] - gaps[5], (peaks[4] - max(peaks[2], peaks[3])) / 1e9

    torch.set_num_threads(bench.threads)
    with Minio(bench.root) as minio:
        for store in _UPLOAD_SECONDS:
            ours, copies = interleaved(bench.repeats, lambda store=store: publish(store, minio), one_copy)
            pauses, extra = zip(*ours, strict=True)
            yield Row(f"Pause to publish 1 GB, against one copy: {store}", pauses, copies, "s", "≤ 1.5")
            yield Row(
                f"Extra memory for it, against the state: {store}",
                extra,
                [_STATE_BYTES / 1e9] * len(extra),
                "GB",
                "≤ 1.2",
            )
    yield _writing(bench)  # last, as the disk is slow for a while after so many gigabytes
