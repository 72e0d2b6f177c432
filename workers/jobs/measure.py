"""Times a few real training steps of a stage and finds their peak memory, for `plan --measure`. It saves nothing."""

import contextlib
import gc
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil
import torch

from schemas.errors import RunError
from schemas.gpus import utilisation
from schemas.jobs import StageSpec, WorkerConfig
from workers.data.loader import Loader
from workers.distributed.process_group import ProcessGroup
from workers.jobs.loaders import LoaderCache
from workers.runtime.failures import is_out_of_memory
from workers.runtime.global_rng import fork_global_rng
from workers.training.loop import training_kernels
from workers.training.micro_batch import fit_micro_batch, fits_automatically
from workers.training.trainer import Trainer
from workers.weights.load import frozen_stage

# The first steps compile, choose kernels and allocate the optimizer's state.
_WARM_UP_STEPS = 3
_MIN_STEPS = 3
_MAX_STEPS = 50
_ENOUGH_SECONDS = 5
_MEMORY_POLL_SECONDS = 0.002


@dataclass(frozen=True)
class Measurement:
    """What a few steps of one worker took on this machine."""

    device: str
    precision: str
    local_batch: int
    micro_batch_size: int
    steps: int
    seconds_per_step: float
    peak_memory: int
    """The most bytes that tensors held on the GPU, or on a CPU those of the whole process."""
    mfu: float | None


def measure(worker_config: WorkerConfig, spec: StageSpec) -> Measurement:
    """Trains a new model on one worker, which takes the spec's whole batch. Raises `RunError` if it does not fit."""
    group = ProcessGroup(worker_config.device)
    gc.collect()  # frees the stage that was measured before
    with (
        contextlib.closing(LoaderCache(worker_config, group.device)) as loaders,
        fork_global_rng(group.device),
        training_kernels(spec, group.device),
    ):
        try:
            return _measure(spec, group, loaders.loader(spec))
        except Exception as error:
            if is_out_of_memory(error):
                raise RunError("it ran out of memory on one device.") from None
            raise


def _measure(spec: StageSpec, group: ProcessGroup, loader: Loader) -> Measurement:
    config, device = spec.config, group.device
    trainer = Trainer(spec, group, None)
    trainer.context.needs = {name: frozen_stage(spec.sibling(name), None, 0, device) for name in config.needed}
    if fits_automatically(config, device):
        trainer.micro_batch_size = fit_micro_batch(trainer, loader, None)

    def step() -> None:
        trainer.step(loader.step(lambda ahead: trainer.micro_batches(ahead, loader.examples)))

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    for _ in range(_WARM_UP_STEPS - 1):
        step()
    # cuDNN's search for kernels is over by now, and watching the memory does not disturb the timed steps.
    with _peak_memory(device) as peak_memory:
        step()
    peak = peak_memory()

    began = now()
    steps = 0
    while steps < _MIN_STEPS or (steps < _MAX_STEPS and time.perf_counter() - began < _ENOUGH_SECONDS):
        step()
        steps += 1
    seconds = (now() - began) / steps

    gpu_name, precision = group.info.gpu_name, trainer.state.precision
    return Measurement(
        device=gpu_name or device.type,
        precision=precision,
        local_batch=config.batch_size,
        micro_batch_size=min(trainer.micro_batch_size or config.batch_size, config.batch_size),
        steps=steps,
        seconds_per_step=seconds,
        peak_memory=peak,
        mfu=utilisation(spec.plan.forward_flops, config.batch_size / seconds, [gpu_name], precision),
    )


@contextlib.contextmanager
def _peak_memory(device: torch.device) -> Iterator[Callable[[], int]]:
    """Yields a function that returns the peak inside the block. Only CUDA keeps one, so elsewhere a thread polls."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device)
        return
    process = psutil.Process()
    ended = threading.Event()
    peak = 0

    def poll() -> None:
        nonlocal peak
        while not (peak and ended.wait(_MEMORY_POLL_SECONDS)):
            used = torch.mps.driver_allocated_memory() if device.type == "mps" else process.memory_info().rss
            peak = max(peak, used, 1)

    poller = threading.Thread(target=poll, daemon=True)
    poller.start()
    try:
        yield lambda: peak
    finally:
        ended.set()
        poller.join()
