"""The generators that ordinary model code draws from without naming any: torch's, NumPy's and Python's."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

HOST = torch.device("cpu")


def seed_global_rng(seed: int, device: torch.device = HOST) -> None:
    """For torch, the same as `torch.manual_seed`, which is slow and would touch every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    np.random.seed([seed % 2**32, seed >> 32])
    random.seed(seed)


@contextlib.contextmanager
def fork_global_rng(device: torch.device = HOST) -> Iterator[None]:
    """The caller's own streams go on afterwards as if nothing had been drawn."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    devices = [torch.cuda.current_device()] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
