"""`micro_batch_size: auto`: the largest forward pass that the device's memory takes."""

import gc
import math
from collections.abc import Callable

import torch

from schemas.errors import RunError
from workers.runtime.failures import is_out_of_memory


def largest_that_fits(share: int, at_most: int, attempt: Callable[[int], None]) -> int:
    """Splits a worker's share of the batch into ever more equal passes, until `attempt` finds the memory."""
    size = min(share, at_most)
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
        size = math.ceil(share / (2 * math.ceil(share / size)))
