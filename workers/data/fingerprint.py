"""Identifies a user's dataset by a few of its examples, since an instance has no name that would tell it apart."""

import hashlib

import torch
from torch.utils._pytree import tree_leaves

from schemas.records.run import digest
from workers.data.batches import Batch
from workers.data.user_dataset import DatasetStream
from workers.runtime.global_rng import fork_global_rng

_EXAMPLES = 16


def fingerprint(stream: DatasetStream, length: int) -> str:
    """Returns a digest of the length and of a fixed choice of examples. `stream` must be a fixed one."""
    positions = range(min(length, _EXAMPLES))
    first, again = (_contents(stream, positions) for _ in range(2))
    # A dataset with a generator of its own gives other examples each time, and is known by its length alone.
    return digest([length, first if first == again else None])


def _contents(stream: DatasetStream, positions: range) -> str:
    contents = hashlib.sha256()
    for position in positions:  # one by one, as a batch of this size may not fit in memory
        with fork_global_rng():
            batch = stream.batch(range(position, position + 1))
        for leaf in tree_leaves([batch.pixels, list(batch.captions)] if isinstance(batch, Batch) else batch):
            if isinstance(leaf, torch.Tensor):
                contents.update(leaf.detach().cpu().to_dense().flatten().clone().view(torch.uint8).numpy().tobytes())
            elif isinstance(leaf, str | int | float):
                contents.update(ascii(leaf).encode())
    return contents.hexdigest()
