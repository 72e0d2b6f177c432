"""Holds a checkpoint's tensors in host memory, and reads and writes them as safetensors files."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import TensorSpec, safe_open
from torch import Tensor

from schemas.records.checkpoints import Version, file_key
from workers.distributed.process_group import Values
from workers.distributed.shards import is_sharded, local_shard
from workers.io.object_store import write_chunks
from workers.store import BlobContents, StageStore

_METADATA_KEY = "cascade"
_NUMPY_TYPES = (torch.float16, torch.float32, torch.float64)
_ALIGNMENT = 64


@dataclass(frozen=True)
class Tensors:
    """The contents of one safetensors file."""

    tensors: dict[str, Tensor]
    aliases: dict[str, str] = field(default_factory=dict)
    """Maps each further name of a tied weight to the name under which it is stored once."""
    numbers: dict[str, float] = field(default_factory=dict)
    """The state that is not a tensor."""
    sharded: frozenset[str] = frozenset()
    """The tensors of which these are only one rank's rows."""
    buffers: frozenset[str] = frozenset()
    """The tensors that may be infinite, as masks are. The file does not record this."""
    disposable: bool = False
    """Whether a model may take over the tensors' memory in place of copying them."""

    @classmethod
    def copy_of(cls, values: Values, spare: "Tensors | None" = None) -> "Tensors":
        """Copies values to the host. It reuses the memory of `spare`, since allocating and pinning are slow."""
        live = cls.of(values.items())
        tensors = {name: local_shard(tensor.detach()) for name, tensor in live.tensors.items()}
        copies = spare.tensors if spare and _layout(spare.tensors) == _layout(tensors) else _allocate_like(tensors)
        for name, tensor in tensors.items():
            copies[name].copy_(tensor, non_blocking=tensor.is_cuda)
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        sharded = frozenset(name for name, tensor in live.tensors.items() if is_sharded(tensor))
        return cls(copies, live.aliases, live.numbers, sharded)

    @classmethod
    def of(cls, items: Iterable[tuple[str, Tensor | float]]) -> "Tensors":
        """Collects values without copying them."""
        collected = cls({})
        first_names: dict[int, str] = {}
        for name, value in items:
            if not isinstance(value, Tensor):
                collected.numbers[name] = value
            elif (first := first_names.setdefault(id(value), name)) != name:
                collected.aliases[name] = first
            else:
                collected.tensors[name] = value
        return collected

    @classmethod
    def load(cls, *paths: Path) -> "Tensors":
        return cls.of(read_files(paths))

    def contents(self) -> Iterator[bytes | memoryview]:
        """Yields the bytes of the safetensors file, without copying the tensors.

        The library can only write a file or make a copy, and the checksum would have to wait for either.
        """
        extras = {"aliases": self.aliases, "numbers": self.numbers}
        shards = {"sharded": sorted(self.sharded)} if self.sharded else {}
        header: dict[str, object] = {}
        if self.aliases or self.numbers or shards:
            header["__metadata__"] = {_METADATA_KEY: json.dumps(extras | shards, sort_keys=True)}
        names = sorted(self.tensors, key=lambda name: (-self.tensors[name].itemsize, name))  # keeps each one aligned
        offset = 0
        for name in names:
            tensor = self.tensors[name]
            dtype = str(tensor.dtype).removeprefix("torch.")
            spec = TensorSpec(dtype=dtype, shape=tensor.shape, data_ptr=0, data_len=tensor.nbytes)
            header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [offset, offset + tensor.nbytes]}
            offset += tensor.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)  # the tensors then begin at a multiple of 8 bytes
        yield len(text).to_bytes(8, "little") + text
        for name in names:
            if self.tensors[name].numel():
                yield self.tensors[name].reshape(-1).view(torch.uint8).numpy().data

    def save(self, path: Path) -> None:
        write_chunks(path, self.contents)

    def by_name(self) -> dict[str, Tensor]:
        return self.tensors | {alias: self.tensors[name] for alias, name in self.aliases.items()}

    def values(self) -> dict[str, Tensor | float]:
        return {**self.by_name(), **self.numbers}

    def first_nonfinite(self) -> str | None:
        """Returns the name of the first tensor that is not finite, if any."""

        def is_valid(name: str, tensor: Tensor) -> bool:
            if not tensor.is_floating_point() or not tensor.numel():
                return True
            # On the upload thread, torch would start a second thread pool that slows training, so this uses NumPy.
            values = (tensor if tensor.dtype in _NUMPY_TYPES else tensor.float()).numpy()
            extremes = (values.min(), values.max())  # these propagate NaN, and allocate nothing
            return not any(map(math.isnan, extremes)) if name in self.buffers else all(map(math.isfinite, extremes))

        return next((name for name, tensor in self.tensors.items() if not is_valid(name, tensor)), None)


def _layout(tensors: Mapping[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _allocate_like(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns host tensors of the same shapes, which are pinned if the originals are on a GPU.

    torch rounds each pinned allocation up to a power of two, so the tensors share a few blocks of such sizes.
    """
    pinned = any(tensor.is_cuda for tensor in tensors.values())
    sizes = {name: -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for name, tensor in tensors.items()}
    left = sum(sizes.values())
    block = torch.empty(0, dtype=torch.uint8)
    allocated = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        if sizes[name] > len(block):
            exponent = max(left.bit_length() - 1, (sizes[name] - 1).bit_length())
            block = torch.empty(2**exponent, dtype=torch.uint8, pin_memory=pinned)
        like = tensors[name]
        allocated[name] = block[: like.nbytes].view(like.dtype).view(like.shape)
        block = block[sizes[name] :]
        left -= sizes[name]
    return {name: allocated[name] for name in tensors}


def read_files(paths: Sequence[Path]) -> Iterator[tuple[str, Tensor | float]]:
    """Yields the values of one blob, reading one at a time. Given all ranks' files, it joins their shards."""
    with contextlib.ExitStack() as opened:
        # They are not mapped, since retention may delete them, on a mount that does not allow for it.
        files = [opened.enter_context(safe_open(path, framework="pt", backend="pread")) for path in paths]
        extras = [json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}")) for file in files]
        sharded = set(extras[0].get("sharded", []))
        aliases = extras[0].get("aliases", {})
        # Any other tensor is whole in each file that has it, and rank 0's is the one that counts.
        holders = {name: file for file in reversed(files) for name in file.keys()}  # noqa: SIM118 (no dict)
        for name, holder in holders.items():
            is_split = name in sharded and len(files) > 1
            tensor = torch.cat([file.get_tensor(name) for file in files]) if is_split else holder.get_tensor(name)
            yield name, tensor
            yield from ((alias, tensor) for alias, original in aliases.items() if original == name)
        yield from {name: value for each in reversed(extras) for name, value in each.get("numbers", {}).items()}.items()


# The keys are the blob names: `weights`, `optimizer`, and `ema` if the stage keeps one.
Snapshot = dict[str, Tensors]


def blob_contents(snapshot: Snapshot, rank: int = 0) -> dict[str, BlobContents]:
    return {file_key(blob, rank): tensors.contents for blob, tensors in snapshot.items()}


def read_tensors(store: StageStore, version: Version, blob: str) -> Tensors:
    with store.blob_files(version, blob) as paths:
        tensors = Tensors.load(*paths)
    return tensors if blob == "optimizer" else with_frozen(store, version, tensors)


def with_frozen(store: StageStore, version: Version, weights: Tensors) -> Tensors:
    """Adds to a checkpoint's weights or EMA the frozen parameters that an earlier checkpoint holds for it."""
    if (holder := store.frozen_holder(version)) is None:
        return weights
    return Tensors.of((read_tensors(store, holder, "weights").values() | weights.values()).items())


def read_snapshot(store: StageStore, version: Version, blobs: Iterable[str]) -> Snapshot:
    return {blob: read_tensors(store, version, blob) for blob in blobs}
