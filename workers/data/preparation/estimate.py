"""The disk that prepared data take, from their manifest or else from a sample of the sources."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from schemas.records.prepared import Skipped
from schemas.records.run import EmbeddingMode
from workers.data.preparation.executor import TaskContext
from workers.data.preparation.pieces import Decoded, InTestSplit, Recipe, cell_of, decode_unit
from workers.data.preparation.plan import DataPlan
from workers.data.preparation.text import embedding_bytes
from workers.data.prepared_data import pieces_of
from workers.data.sampler import examples_in_use
from workers.data.shards import ShardReader
from workers.data.sources.scan import Scan
from workers.data.sources.skips import Skips
from workers.encoders.prompts import normal_prompt

_UNITS_SAMPLED = 8
_EXAMPLES_SAMPLED = 64


@dataclass(frozen=True)
class DataDisk:
    images: int
    embeddings: int
    """What they take, or would take if they were cached."""
    embedding_mode: EmbeddingMode | None
    cache: int
    """The least that spares a node repeated fetches, with all stages on it."""
    measured: bool


def data_disk(data_plan: DataPlan) -> DataDisk:
    if dataset := data_plan.prepared:
        parts = [pieces_of(part, ShardReader(data_plan.store)) for part in dataset.parts]
        sizes = [
            {s: sum(shard.size for p in pieces for shard in p.images[s]) for s in pieces[0].images} for pieces in parts
        ]
        own = sum(shard.size for pieces in parts for piece in pieces for shard in piece.own_embeddings)
        counts, encoded = [part.examples for part in dataset.parts], dataset.embedding_bytes
    else:
        guesses = [_guess(data_plan, part) for part in range(len(data_plan.scans))]
        sizes, counts = [guess[0] for guess in guesses], [scan.examples for scan in data_plan.scans]
        own, encoded = sum(guess[1] for guess in guesses), sum(guess[2] for guess in guesses)
    mode = data_plan.mode_for(encoded)
    text_each = (own + encoded * (mode == "cached")) / max(sum(counts), 1)
    cache = 0.0
    for stage, uses in data_plan.needs.training.items():
        read = [other.image_size for other in data_plan.config.chain(stage)[-2:]]
        for use in uses:
            each = sum(sizes[use.part][size] for size in read) / max(counts[use.part], 1) + text_each
            cache += each * examples_in_use(max(counts[use.part], 1), use.size**2 * data_plan.needs.channels)
    images = sum(sum(by_size.values()) for by_size in sizes)
    return DataDisk(images, own + encoded, mode, round(min(2 * cache, images + text_each * sum(counts))), bool(dataset))


def sample_of(scan: Scan, recipe: Recipe, skips: Skips) -> Iterator[Decoded]:
    """Some dozens of examples from all over a source. Shards cost a download each, so one has to do."""
    count = 1 if scan.shards else sum(bool(unit.rows) for unit in scan.units())
    stride = -(-count // _UNITS_SAMPLED) or 1
    each = _EXAMPLES_SAMPLED // (-(-count // stride) or 1)
    for unit in itertools.islice(scan.units(), 0, count, stride):
        spread = unit._replace(entries=unit.entries[:: -(-len(unit.entries) // each) or 1])
        with contextlib.closing(decode_unit(recipe, scan.loaded(spread), TaskContext())) as decoded:
            yield from itertools.islice(_usable(decoded, skips), each)


def _usable(items: Iterable[Decoded | Skipped | InTestSplit], skips: Skips) -> Iterator[Decoded]:
    for item in items:
        if isinstance(item, Skipped):
            skips.add(item.source, item.reason)
        elif isinstance(item, Decoded):
            yield item


def _guess(data_plan: DataPlan, part: int) -> tuple[dict[int, int], int, int]:
    """The bytes of the images at each size, of its own embeddings, and of those to encode."""
    scan, recipe = data_plan.scans[part], data_plan.recipe(part)
    sample = [
        (
            {size: len(cell_of(image, size, least)) for size, least in recipe.sizes.items()},
            len(own),
            [normal_prompt(caption, recipe.encoder) for caption in example.captions],
        )
        for example, image, _, own, _ in sample_of(scan, recipe, Skips())
        if image
    ]
    scale, width = scan.examples / max(len(sample), 1), embedding_bytes(recipe.encoder) if recipe.encoder else 0
    sizes = {size: round(scale * sum(cells[size] for cells, _, _ in sample)) for size in recipe.sizes}
    if recipe.rules.source.embeddings:
        return sizes, round(scale * width * sum(own for _, own, _ in sample)), 0
    # A caption seen twice in so small a sample is a common one. Those seen once stand for many (Good-Turing).
    _, seen = np.unique([caption for _, _, captions in sample for caption in captions], return_counts=True)
    return sizes, 0, round(width * (scale * (seen == 1).sum() + (seen > 1).sum()))
