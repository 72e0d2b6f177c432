"""`micro_batch_size: auto`: finds the largest micro-batch that fits the device's memory."""

import gc
import math
from collections.abc import Callable

import torch

from schemas.config.stage import local_batch_size
from schemas.errors import RunError
from workers.data.loader import Loader, MicroBatches
from workers.runtime.failures import is_out_of_memory
from workers.training.trainer import Trainer


def fit_micro_batch(trainer: Trainer, loader: Loader, at_most: int | None) -> int:
    """Tries forward and backward passes, while holding the memory that the optimizers have yet to allocate."""
    state, device = trainer.state, trainer.group.device
    local_batch = local_batch_size(trainer.config.batch_size, trainer.group.world_size)
    # Adafactor keeps no moments, but its factored state needs room too.
    moments = 0 if state.updates[0].optimizer.state else max(trainer.config.optimizer.moments, 1)
    reserve = moments * sum(parameter.nbytes for parameter in state.owned.values())
    if device.type == "cuda":  # a margin for fragmentation
        reserve += torch.cuda.get_device_properties(device).total_memory // 20
    buffers = state.buffers.clone()
    trainer.begin_step()

    def attempt(size: int) -> None:
        _reserved = torch.empty(reserve, dtype=torch.uint8, device=device)
        for update in state.updates:
            try:
                for _ in range(1 if size == local_batch else 2):  # a second pass must fit beside the gradients
                    trainer.forward_backward(update, range(size), *loader.load(MicroBatches((range(size),))))
            finally:
                update.optimizer.zero_grad(set_to_none=True)
                state.buffers.restore(buffers)

    return largest_that_fits(local_batch, at_most or local_batch, attempt)


def largest_that_fits(local_batch: int, at_most: int, attempt: Callable[[int], None]) -> int:
    """Splits the local batch into ever more equal micro-batches, until `attempt` does not run out of memory."""
    size = min(local_batch, at_most)
    while True:
        try:
            attempt(size)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        else:
            return size
        if size == 1:
            raise RunError(
                "it ran out of memory with a single example. Set `gradient_checkpointing: true`, "
                "`optimizer.kind: adafactor` or an upsampler's `crop_size`, or use a smaller `model`."
            )
        gc.collect()  # the failed pass's tensors hang on its traceback
        torch.cuda.empty_cache()
        size = math.ceil(local_batch / (2 * math.ceil(local_batch / size)))
