"""Brings a checkpoint to the ranks of a process group, a few tensors at a time, so that none has to hold all of it."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from schemas.records.checkpoints import Position, Version, file_key
from workers.checkpoint.snapshot import Snapshot, Tensors, read_files
from workers.distributed.process_group import Items, ProcessGroup, on_host
from workers.distributed.shards import is_sharded, local_shard, rows_of_rank
from workers.store import DamagedCheckpoint, StageStore
from workers.store.checkpoints import Head, Loaded

T = TypeVar("T")


@dataclass(frozen=True)
class SavedState:
    """A checkpoint that the ranks load together. All of them must `read` the same blobs, and read each to its end."""

    group: ProcessGroup
    position: Position
    blobs: Collection[str]
    read: Callable[[str], Items]
    is_own_shard: bool = False
    """Whether `read` gives only this rank's rows of a sharded tensor. Otherwise every tensor is whole."""
    frozen: "SavedState | None" = None
    """The checkpoint whose `weights` hold the frozen parameters that this one leaves out."""

    @classmethod
    def in_memory(
        cls, position: Position, snapshot: Snapshot, group: ProcessGroup, *, sharded: bool = False
    ) -> "SavedState":
        """Reads rank 0's snapshot or, if the model is `sharded`, each rank's own."""

        def read(blob: str) -> Items:
            items = snapshot[blob].values().items() if snapshot else ()
            return items if sharded else group.broadcast_each(items)

        return cls(group, position, group.broadcast_object(list(snapshot)), read, sharded)

    @classmethod
    def in_store(cls, store: StageStore, version: Version, group: ProcessGroup, *, sharded: bool) -> "SavedState":
        """Each rank reads its own files if as many ranks saved them. Otherwise rank 0 reads all, and broadcasts."""
        has_own_files = sharded and len(version.files_of("weights")) == group.world_size

        def read(blob: str) -> Iterator[tuple[str, Tensor | float]]:
            keys = version.files_of(blob) if group.is_main else []
            if has_own_files:
                keys = [file_key(blob, group.rank)]
            with contextlib.ExitStack() as opened:
                with _damage_on_all_ranks(group):
                    paths = [opened.enter_context(store.blob(version, key)) for key in keys]
                items = read_files(paths) if paths else ()
                yield from items if has_own_files else group.broadcast_each(items)

        return cls(group, version, version.blobs, read, has_own_files).with_frozen(store, version, sharded=sharded)

    def with_frozen(self, store: StageStore, version: Version, *, sharded: bool) -> "SavedState":
        if version.frozen_in is None:
            return self
        with _damage_on_all_ranks(self.group):
            holder = store.frozen_holder(version) if self.group.is_main else None
        holder = self.group.broadcast_object(holder)
        assert holder is not None
        return replace(self, frozen=self.in_store(store, holder, self.group, sharded=sharded))

    @torch.no_grad()
    def copy_into(self, target: Tensor, value: Tensor) -> bool:
        """Copies a value that was read, or the rows that this rank holds. Returns False if the shapes differ."""
        local = local_shard(target)
        if value.shape != (local.shape if self.is_own_shard else target.shape):
            return False
        if is_sharded(target) and not self.is_own_shard:
            value = rows_of_rank(value, self.group.rank, self.group.world_size)
        local.copy_(value)
        return True


@contextlib.contextmanager
def _damage_on_all_ranks(group: ProcessGroup) -> Iterator[None]:
    damage = None
    try:
        yield
    except DamagedCheckpoint as error:
        damage = str(error)
    if found := next(filter(None, group.all_gather_object(damage)), None):
        raise DamagedCheckpoint(found)


def load_latest(store: StageStore, group: ProcessGroup, load: Callable[[Version], T]) -> tuple[Head, Loaded[T] | None]:
    """Loads the newest checkpoint that is whole. Rank 0 chooses each one to try, and all ranks call `load` on it."""
    if group.is_main:
        head, loaded = store.load(lambda version: load(group.broadcast_object(version)))
        return group.broadcast_object(head), loaded
    loaded = None
    while True:
        message: Any = group.broadcast_object(None)
        if isinstance(message, Head):
            return message, loaded
        with contextlib.suppress(DamagedCheckpoint):
            loaded = Loaded(message, load(message))


def broadcast_tensors(group: ProcessGroup, tensors: Tensors | None) -> Tensors:
    """Gives every rank the tensors of rank 0, in host memory."""
    items = group.broadcast_each(tensors.values().items() if tensors else ())
    received = Tensors.of(on_host(item for item in items if not group.is_main))
    return tensors or received


def join_shards(group: ProcessGroup, shard: Tensors, *, keep: bool) -> Tensors | None:
    """Joins the ranks' shards of a blob, in the host memory of those that `keep` it. Every rank must call it."""
    own = {name: shard.tensors[name] for name in sorted(shard.sharded)}
    lengths = group.all_gather_object({name: len(rows) for name, rows in own.items()})
    shapes = {name: (sum(each[name] for each in lengths), *rows.shape[1:]) for name, rows in own.items()}
    whole = {name: torch.empty(shape, dtype=own[name].dtype) for name, shape in shapes.items() if keep}
    whole |= {name: tensor.clone() for name, tensor in shard.tensors.items() if name not in own}
    for rank in range(group.world_size):
        for name, rows in group.broadcast_each(own.items(), rank):
            if keep:
                rows_of_rank(whole[name], rank, group.world_size).copy_(torch.as_tensor(rows))
    return Tensors(whole, shard.aliases, shard.numbers, disposable=True) if keep else None
