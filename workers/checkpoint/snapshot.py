"""Holds a checkpoint's tensors in host memory, and reads and writes them as safetensors files."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from schemas.records.run import Version
from workers.store import BlobWriter, StageStore

# safetensors writes its metadata in no fixed order. With a single key, equal tensors give equal files.
_METADATA_KEY = "cascade"
_NUMPY_TYPES = (torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Tensors:
    """The contents of one safetensors file."""

    tensors: dict[str, Tensor]
    aliases: dict[str, str] = field(default_factory=dict)
    """Maps each further name of a tied weight to the name under which it is stored once."""
    numbers: dict[str, float] = field(default_factory=dict)
    """The state that is not a tensor."""
    buffers: frozenset[str] = frozenset()
    """The tensors that may be infinite, as masks are. The file does not record this."""

    @classmethod
    def copy_of(cls, values: Mapping[str, Tensor | float], spare: "Tensors | None" = None) -> "Tensors":
        """Copies values to the host. It reuses the memory of `spare`, since allocating and pinning are slow."""
        copied = cls({})
        reusable = spare.tensors if spare else {}
        first_names: dict[int, str] = {}
        for name, value in values.items():
            if not isinstance(value, Tensor):
                copied.numbers[name] = value
            elif (first := first_names.setdefault(id(value), name)) != name:
                copied.aliases[name] = first
            else:
                host = reusable.get(name)
                if host is None or (host.shape, host.dtype) != (value.shape, value.dtype):
                    host = torch.empty(value.shape, dtype=value.dtype, pin_memory=value.is_cuda)
                copied.tensors[name] = host.copy_(value.detach(), non_blocking=value.is_cuda)
        for device in {value.device for value in values.values() if isinstance(value, Tensor) and value.is_cuda}:
            torch.cuda.synchronize(device)
        return copied

    @classmethod
    def load(cls, path: Path) -> "Tensors":
        with safe_open(path, framework="pt") as file:
            extras = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
            # Cloned, since a mapped file may be deleted by retention, on a mount that does not allow for it.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (no dict)
        return cls(tensors, extras.get("aliases", {}), extras.get("numbers", {}))

    def save(self, path: Path) -> None:
        extras = json.dumps({"aliases": self.aliases, "numbers": self.numbers}, sort_keys=True)
        save_file(self.tensors, path, metadata={_METADATA_KEY: extras} if self.aliases or self.numbers else None)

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


# The keys are the blob names: `weights`, `optimizer`, and `ema` if the stage keeps one.
Snapshot = dict[str, Tensors]


def writers(snapshot: Snapshot) -> dict[str, BlobWriter]:
    return {name: tensors.save for name, tensors in snapshot.items()}


def read_tensors(store: StageStore, version: Version, blob: str) -> Tensors:
    with store.blob(version, blob) as path:
        return Tensors.load(path)


def read_snapshot(store: StageStore, version: Version, blobs: Iterable[str]) -> Snapshot:
    return {blob: read_tensors(store, version, blob) for blob in blobs}
