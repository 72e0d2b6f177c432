"""Finds the examples that each phase of a curriculum trains on, without importing torch."""

import contextlib
import itertools
import math
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schemas.config.curriculum import Bounds, as_number
from schemas.config.stage import StageConfig
from schemas.errors import UsageError, suggest
from schemas.records.run import Record, digest
from workers.data.prepared_data import PreparedData

_MAX_SHOWN = 5


class _PhaseMasks(Record):
    """The stored result of a phase's filter: a compressed bit mask over the training examples of each source."""

    masks: list[str]


class PhaseFilter:
    """Applies a phase's bounds, and records enough of the values it sees to explain an empty result."""

    def __init__(self, stage: StageConfig, phase: int) -> None:
        self._key = f"stages.{stage.name}.curriculum[{phase}].where"
        self._where: Mapping[str, Bounds] = stage.curriculum[phase].where
        self._columns: set[str] = set()
        self._ranges = dict.fromkeys(self._where, (math.inf, -math.inf))
        self._values: dict[str, set[str]] = {name: set() for name in self._where}
        self._passed = 0

    def mask(self, examples: Iterable[Mapping[str, Any]]) -> NDArray[np.bool_]:
        return np.fromiter(map(self._admits, examples), bool)

    def _admits(self, columns: Mapping[str, Any]) -> bool:
        if not self._passed:
            self._note(columns)
        passes = all(bounds.admit(columns.get(name)) for name, bounds in self._where.items())
        self._passed += passes
        return passes

    def _note(self, columns: Mapping[str, Any]) -> None:
        self._columns |= columns.keys()
        for name in self._where.keys() & columns.keys():
            if not math.isnan(number := as_number(columns[name])):
                self._ranges[name] = (min(self._ranges[name][0], number), max(self._ranges[name][1], number))
            elif len(self._values[name]) < _MAX_SHOWN:
                self._values[name].add(repr(columns[name])[:40])

    def refuse_if_empty(self) -> None:
        if self._passed:
            return
        for name in self._where:
            if name not in self._columns:
                remedy = suggest(name, sorted(self._columns))
                raise UsageError(f"{self._key}.{name}: no example has this column. {remedy}")
        seen = [
            f"{name} runs from {low:g} to {high:g}" if low <= high else f"{name} has {', '.join(sorted(values))}"
            for (name, (low, high)), values in zip(self._ranges.items(), self._values.values(), strict=True)
        ]
        raise UsageError(f"{self._key}: no training example is within these bounds; {'; '.join(seen)}. Widen them.")


def prepared_rows(data: PreparedData, stage: StageConfig, phase: int) -> list[NDArray[np.intp]]:
    """Returns a phase's rows in each source. The result is stored, so that only the driver reads all columns."""
    selections = data.dataset.training[stage.name]
    where = stage.curriculum[phase].where
    rows = [data.part(chosen.part).rows(chosen) for chosen in selections]
    if not where:
        return rows
    sources = [(data.dataset.parts[chosen.part].pieces.sha256, chosen.mask.sha256) for chosen in selections]
    key = digest(["phase", sources, {name: bounds.model_dump() for name, bounds in where.items()}])
    if kept := data.store.result(key, _PhaseMasks):
        with contextlib.suppress(zlib.error, ValueError):
            bits = (np.frombuffer(zlib.decompress(b64decode(mask)), np.uint8) for mask in kept.masks)
            return [own[np.unpackbits(b, count=len(own)).astype(bool)] for own, b in zip(rows, bits, strict=True)]

    phase_filter = PhaseFilter(stage, phase)
    masks = []
    for chosen, own in zip(selections, rows, strict=True):
        part = data.part(chosen.part)
        masks.append(phase_filter.mask(itertools.compress(part.all_columns(), np.bincount(own, minlength=part.count))))
    phase_filter.refuse_if_empty()
    if data.may_write:
        packed = [b64encode(zlib.compress(np.packbits(mask).tobytes())).decode() for mask in masks]
        data.store.add_result(key, _PhaseMasks(masks=packed), replace=True)
    return [own[mask] for own, mask in zip(rows, masks, strict=True)]
