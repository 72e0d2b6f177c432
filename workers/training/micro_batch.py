"""`micro_batch_size: auto`: finds the largest micro-batch that fits the device's memory."""

import gc
import math
from collections.abc import Callable

import torch

from schemas.config.stage import StageConfig, local_batch_size
from schemas.errors import RunError
from workers.data.loader import Loader, MicroBatches
from workers.distributed.shards import local_shard
from workers.runtime.failures import is_out_of_memory, out_of_memory_caveat
from workers.training.trainer import Trainer

# A sharded model cannot try a size that may not fit, so it leaves this much of the memory unplanned.
_SHARDED_HEADROOM = 0.1


def fits_automatically(config: StageConfig, device: torch.device) -> bool:
    """It is the default only on CUDA, since Linux kills a process instead of refusing it memory."""
    return config.micro_batch_size == "auto" or (config.micro_batch_size is None and device.type == "cuda")


def fit_micro_batch(trainer: Trainer, loader: Loader, at_most: int | None) -> int:
    """Tries forward and backward passes, while holding the memory that the first step has yet to allocate."""
    state, group, device = trainer.state, trainer.group, trainer.group.device
    local_batch = local_batch_size(trainer.config.batch_size, group.world_size)
    reserve = _bytes_to_reserve(trainer)
    buffers = state.buffers.clone()
    trainer.begin_step()

    def attempt(size: int) -> None:
        _reserved = torch.empty(reserve, dtype=torch.uint8, device=device)
        batch, *other_shapes = loader.load(MicroBatches((range(size),)))
        if other_shapes:
            batch = batch.repeated(size)
        for update in state.updates:
            try:
                for _ in range(1 if size == local_batch else 2):  # a second pass must fit beside the gradients
                    trainer.forward_backward(update, range(size), batch)
            finally:
                update.optimizer.zero_grad(set_to_none=True)
                state.buffers.restore(buffers)

    def share_of_memory(size: int) -> float:
        used = torch.cuda.memory_allocated(device) + reserve
        if size:
            attempt(size)  # cuDNN's search for kernels takes whatever memory there is, but only the first time
            torch.cuda.reset_peak_memory_stats(device)
            attempt(size)
            used = torch.cuda.max_memory_allocated(device)
        available = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return float(max(group.all_gather_object(used / available)))

    if not state.is_sharded:
        return largest_that_fits(local_batch, at_most or local_batch, attempt)
    if device.type != "cuda":
        return at_most or local_batch
    return largest_predicted_to_fit(local_batch, at_most or local_batch, share_of_memory)


def _bytes_to_reserve(trainer: Trainer) -> int:
    state, device = trainer.state, trainer.group.device
    has_stepped = any(update.state_of(parameter) for update in state.updates for parameter in update.parameters)
    # Adafactor keeps no moments, but its factored state needs room too.
    moments = 0 if has_stepped else max(trainer.config.optimizer.moments, 1)
    reserve = moments * sum(local_shard(parameter).nbytes for parameter in state.owned.values())
    if trainer.group.world_size > 1 and not state.is_sharded:  # DDP's buckets
        reserve += sum(parameter.nbytes for parameter in state.trainable.values())
    if device.type == "cuda":  # a margin for fragmentation
        reserve += torch.cuda.get_device_properties(device).total_memory // 20
    return reserve


def _sizes(local_batch: int, at_most: int) -> list[int]:
    """Returns the sizes that split the local batch into ever more equal micro-batches, down to 1."""
    sizes = [min(local_batch, at_most)]
    while sizes[-1] > 1:
        sizes.append(math.ceil(local_batch / (2 * math.ceil(local_batch / sizes[-1]))))
    return sizes


def largest_predicted_to_fit(local_batch: int, at_most: int, share_of_memory: Callable[[int], float]) -> int:
    """Tries ever larger sizes, each only if the last two predict that it fits. Size 0 stands for no pass.

    A rank that ran out of memory would leave the others waiting in the middle of a sharded pass.
    """
    tried = [(size, share_of_memory(size)) for size in (0, 1)]
    for size in reversed(_sizes(local_batch, at_most)[:-1]):
        (before, share_before), (last, share) = tried[-2:]
        if share + (share - share_before) / (last - before) * (size - last) > 1 - _SHARDED_HEADROOM:
            break
        tried.append((size, share_of_memory(size)))
    return tried[-1][0]


def largest_that_fits(local_batch: int, at_most: int, attempt: Callable[[int], None]) -> int:
    """Tries ever smaller sizes, until `attempt` does not run out of memory."""
    for size in _sizes(local_batch, at_most):
        try:
            attempt(size)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            caveat = out_of_memory_caveat(error)
        else:
            return size
        gc.collect()  # the failed pass's tensors hang on its traceback
        torch.cuda.empty_cache()
    raise RunError(
        "it ran out of memory with a single example. Set `gradient_checkpointing: true`, an upsampler's `crop_size`, "
        f"or `shard_model: true` with several `devices`, or use a smaller `model`.{caveat}"
    )
