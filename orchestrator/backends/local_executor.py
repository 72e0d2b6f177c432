"""Runs data preparation tasks in threads or processes on this machine."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any, TypeVar

import loky

from schemas.config.run import DeviceChoice
from schemas.errors import RunError, Stopped
from workers.data.preparation.executor import TaskContext, TaskExecutor
from workers.runtime.process import init_child_process

T = TypeVar("T")
R = TypeVar("R")

# With fewer images, starting processes costs more than the GIL does.
_MIN_FOR_PROCESSES = 2000

_process_context = TaskContext()


class LocalExecutors:
    """Makes the executors that prepare images and encode captions on this machine."""

    def __init__(self, device: DeviceChoice = "cpu", *, in_process: bool = False) -> None:
        """Set `in_process` if only this process can see the files."""
        self._device = device
        self._in_process = in_process
        self._started: TaskExecutor | None = None

    @contextlib.contextmanager
    def starting_early(self, count: int) -> Iterator[None]:
        """Starts the processes during the scan, so that they import their libraries on its idle cores."""
        with contextlib.closing(executor := self.for_images(count)):
            if isinstance(executor, _Processes):
                executor.start()
                self._started = executor
            yield

    def for_images(self, count: int) -> TaskExecutor:
        if self._started:
            return self._started
        cores = loky.cpu_count()
        if self._in_process or cores == 1 or count < _MIN_FOR_PROCESSES:
            return _Threads(cores, "cpu")
        return _Processes(["cpu"] * cores)

    def for_networks(self, count: int) -> tuple[TaskExecutor, int]:
        from workers.runtime.devices import local_device_kind, local_gpus

        present = local_device_kind("cpu" if self._device == "cpu" else "auto")
        device = present if self._device in ("auto", present) else "cpu"
        if device == "cuda" and not self._in_process:  # processes, so that the driver holds no GPU afterwards
            return _Processes([f"cuda:{number}" for number in range(local_gpus())]), 1
        return _Threads(1, device), 1


class _Threads:
    def __init__(self, size: int, device: str) -> None:
        self.size = size
        self._context = TaskContext(device)
        self._slots = threading.Semaphore(size)

    def call(self, function: Callable[[T, TaskContext], R], task: T) -> R:
        with self._slots:
            self._context.check()
            return function(task, self._context)

    def close(self) -> None:
        self._context.closed = True
        self._context.kept.clear()


class _Processes:
    """Starts a process per device on first use. Unlike `multiprocessing`, loky does not rerun the user's script."""

    def __init__(self, devices: Sequence[str]) -> None:
        self.size = len(devices)
        # loky would take a loaded encoder for a leak, and replace its process.
        settings = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
        self._all = [
            loky.ProcessPoolExecutor(1, initializer=_init_process, initargs=(os.getpid(), d), env=settings)
            for d in devices
        ]
        self._free = queue.LifoQueue[Any]()
        for process in self._all:
            self._free.put(process)
        self._closed = False

    def start(self) -> None:
        for process in self._all:
            process.submit(_import_libraries)

    def call(self, function: Callable[[T, TaskContext], R], task: T) -> R:
        process = self._free.get()
        try:
            if self._closed:
                raise Stopped
            result: R = process.submit(_run_in_process, function, task).result()
            return result
        except BrokenExecutor:
            cause = "A process that prepared the data was killed, or ran out of memory."
            raise RunError(f"{cause} The same command continues.") from None
        finally:
            self._free.put(process)

    def close(self) -> None:
        self._closed = True
        processes, self._all = self._all, []
        for process in processes:
            with contextlib.suppress(OSError):
                process.shutdown(kill_workers=True)


def _run_in_process(function: Callable[[T, TaskContext], R], task: T) -> R:
    return function(task, _process_context)


def _import_libraries() -> None:
    from workers.data.preparation import pieces

    pieces.IndexWriter().table()  # Arrow imports more on first use


def _init_process(driver: int, device: str) -> None:
    _process_context.device = device
    init_child_process(driver)
