"""Seeds and restores the global random number generators of torch, NumPy and Python, which model code draws from."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

HOST = torch.device("cpu")


def seed_global_rng(seed: int, device: torch.device = HOST) -> None:
    """Seeds all three. It avoids `torch.manual_seed`, which has the same effect but is slow and touches every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    np.random.seed([seed % 2**32, seed >> 32])
    random.seed(seed)


@contextlib.contextmanager
def fork_global_rng(device: torch.device = HOST) -> Iterator[None]:
    """Restores all three generators on exit, as if nothing had been drawn."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    devices = [torch.cuda.current_device()] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
