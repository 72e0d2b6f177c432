"""Reads a user's map-style dataset as a stream in which each position always holds the same example."""

import functools
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, default_collate

from schemas.config.code import Code
from schemas.config.evaluation import TRAINING_SET
from schemas.config.shapes import Framing
from schemas.config.stage import StageConfig
from schemas.errors import UsageError, suggest
from schemas.jobs import StageSpec
from workers.data.batches import BatchItem, collate
from workers.data.curriculum import PhaseFilter
from workers.data.degradations import with_degraded_inputs
from workers.data.images import framed, to_srgb
from workers.data.items import as_label, as_pil, image_and_text, stated_classes
from workers.data.limits import UnusableExample
from workers.data.pixels import Pixels, as_pixels
from workers.data.precomputed_embeddings import fit_embeddings
from workers.data.unknown_text import check_readable, unknown_text_in
from workers.encoders import normal_prompt
from workers.encoders.classes import one_hot
from workers.encoders.padding import TextMask
from workers.runtime.devices import cpu_threads
from workers.runtime.global_rng import fork_global_rng, seed_global_rng
from workers.runtime.keyed_random import derive, permutation, uniform
from workers.user_code import create

_CAPTIONS_CHECKED = 32


def create_dataset(stage: StageConfig, code: Code, name: str = TRAINING_SET) -> Any:
    config = stage.dataset
    key = f"stages.{stage.name}.dataset"
    assert config is not None
    sets: dict[str, Mapping[str, Any]] = {TRAINING_SET: {}, **config.validation}
    if name not in sets:
        raise UsageError(f"Stage '{stage.name}' has no set '{name}'. {suggest(name, sets)}")
    if name in config.validation_objects:
        key = f"{key}.validation.{name}"
    plugin = stage.plugins()[key]
    with fork_global_rng():
        seed_global_rng(derive(stage.name, "data set"))  # so that a split made at random is the same on every worker
        dataset = create(code, key, plugin, sets[name])
    if isinstance(dataset, DataLoader):
        raise UsageError(f"{key}: is a DataLoader. Give its `.dataset`, and set the stage's `batch_size`.")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UsageError(f"{key}: {plugin.target} is not a map-style dataset. Give it `__len__` and `__getitem__`.")
    if not len(dataset):
        raise UsageError(f"{key}: its set '{name}' is empty. Check its options.")
    return dataset


def open_dataset(spec: StageSpec, name: str = TRAINING_SET) -> Any:
    stage = spec.name
    key = f"stages.{stage}.dataset"
    dataset = create_dataset(spec.config, spec.code, name)
    if name == TRAINING_SET and (counted := spec.start.own_examples.get(stage, len(dataset))) != len(dataset):
        raise UsageError(
            f"{key}: has {len(dataset):,} examples here, and had {counted:,} when the run was last started. "
            "Give every node the same data, and start the run again after changing them."
        )
    return dataset


def check_captions(dataset: Any, spec: StageSpec) -> None:
    """Raises `UsageError` if the tokenizer cannot read a sample of the dataset's captions."""
    if spec.encoder and spec.encoder.source and spec.config.has_image_batches:
        with fork_global_rng():
            batch = DatasetStream(dataset, spec, fixed=True).batch(range(min(len(dataset), _CAPTIONS_CHECKED)))
        unknown = unknown_text_in(batch.captions, spec.encoder)
        check_readable(unknown, spec.start.config.text, f"stages.{spec.name}.dataset")


def dataset_rows(dataset: Any, stage: StageConfig, phase: int | None) -> NDArray[np.intp]:
    """Returns the indices of the examples that a curriculum phase trains on."""
    if phase is None or not stage.curriculum[phase].where:
        return np.arange(len(dataset))
    columns = getattr(dataset, "columns", None)
    key = f"stages.{stage.name}.curriculum[{phase}].where"
    if not isinstance(columns, Mapping) or any(len(values) != len(dataset) for values in columns.values()):
        raise UsageError(f"{key}: needs columns. Give the dataset `columns`: for each name, a value for each example.")
    phase_filter = PhaseFilter(stage, phase)
    lines = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
    mask = phase_filter.mask(dict(zip(columns, line, strict=True)) for line in lines)
    phase_filter.refuse_if_empty()
    return np.flatnonzero(mask)


class DatasetStream:
    """Shuffles and collates a dataset. It seeds the global RNG for each example, so it must not run in a thread."""

    def __init__(
        self, dataset: Any, spec: StageSpec, *, fixed: bool = False, phase: int | None = None, dropout: float = 0
    ) -> None:
        self._dataset = dataset
        self._class_names = stated_classes(dataset) or []
        self._start = spec.start
        self._encoder = spec.encoder
        self._stage = spec.config
        self._key: tuple[int | str, ...] = ("fixed",) if fixed else (spec.start.config.seed, spec.name)
        self._dropout = dropout
        self._degradations = None if fixed else spec.config.degradations
        self._text_mask = TextMask(spec.encoder) if spec.start.config.masks_text else None
        self._rows = dataset_rows(dataset, self._stage, phase)
        self._first = 0
        if phase is not None:
            self._first = self._stage.curriculum[phase].first_position(self._stage.batch_size, len(dataset))
        order_key = self._key if phase is None else (*self._key, f"phase {phase}")
        self._order = functools.lru_cache(2)(lambda epoch: permutation(len(self._rows), *order_key, epoch))

    def locate(self, position: int) -> tuple[int, int]:
        epoch, offset = divmod(position - self._first, len(self._rows))
        return 0, int(self._rows[self._order(epoch)[offset]])

    def label(self, position: int) -> str:
        return str(self.batch(range(position, position + 1)).captions[0])

    @functools.cached_property
    def _framings(self) -> tuple[Framing, Framing | None]:
        return self._start.config.framing(self._stage.name), self._start.config.input_framing(self._stage.name)

    def of_one_shape(self, positions: range) -> list[range]:
        return [positions]

    def _item(self, position: int) -> Any:
        seed_global_rng(derive(*self._key, position, "item"))
        return self._dataset[self.locate(position)[1]]

    def batch(self, positions: range, readers: object = None) -> Any:
        with cpu_threads(1):  # a loader process also has one thread, and the results must match
            items = list(map(self._item, positions))
            if not self._stage.has_image_batches:
                return getattr(self._dataset, "collate", self._default_collate)(items)
            items = list(map(self._batch_item, items, positions))
        batch = collate(items, positions, self._key, self._encoder, self._text_mask)
        return with_degraded_inputs(batch, self._degradations)

    def _default_collate(self, items: list[Any]) -> Any:
        try:
            return default_collate(items)
        except (TypeError, RuntimeError) as error:
            raise UsageError(
                f"stages.{self._stage.name}.dataset: torch cannot batch its items ({str(error).rstrip('.')}). Give it "
                "a `collate` method. If they are images, and the model wants a `Batch`, set `model.image_batches`."
            ) from error

    def _batch_item(self, item: Any, position: int) -> BatchItem:
        image, text = image_and_text(item)
        config = self._start.config
        where = f"stages.{self._stage.name}.dataset, example {self.locate(position)[1]}"
        pil_image = to_srgb(as_pil(image, where), config.data.channels, config.data, where)

        def pixels(framing: Framing) -> Pixels:
            return as_pixels(framed(pil_image, framing, config.data.background))

        framing, input_framing = self._framings
        low = pixels(input_framing) if input_framing else None
        dropped = uniform(*self._key, position, "drop") < self._dropout
        return BatchItem(pixels(framing), low, *self._text(text, where, dropped=dropped), {})

    def _text(self, text: Any, where: str, *, dropped: bool) -> tuple[str, bytes | str | None]:
        if (encoder := self._encoder) is None:
            return "", None
        if dropped:
            return "", "" if encoder.source else None
        label = as_label(text)
        if encoder.classes:
            if label is None or not 0 <= label < len(encoder.classes):
                problem = f"has {reprlib.repr(text)} for its class, and the run's are 0 to {len(encoder.classes) - 1}"
                raise UsageError(f"{where}: {problem}. Correct the label, or set `text.classes`.")
            return encoder.classes[label], one_hot(encoder, label).tobytes()
        if label is not None:  # a text encoder gets the class's name
            text = self._class_names[label] if 0 <= label < len(self._class_names) else str(label)
        if isinstance(text, str) and encoder.source:
            return normal_prompt(text, encoder), normal_prompt(text, encoder)
        if isinstance(text, torch.Tensor | np.ndarray) and text.ndim == 2:
            try:
                return "", fit_embeddings(torch.as_tensor(text).float().numpy(), encoder, where)[0].tobytes()
            except UnusableExample as error:
                raise UsageError(f"{where}: {error}. Correct them.") from None
        wanted = "a caption, or embeddings" if encoder.source else "embeddings"
        raise UsageError(f"{where}: has no text. Return (image, text) with {wanted}, or train with `text: null`.")
