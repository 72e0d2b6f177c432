"""Computes the disk space of prepared data from their manifest, or estimates it from a sample of the sources."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from schemas.records.prepared import Skipped
from schemas.records.run import EmbeddingMode
from workers.data.preparation.executor import TaskContext
from workers.data.preparation.pieces import DecodedExample, Recipe, decode_unit
from workers.data.preparation.plan import DataPlan
from workers.data.preparation.requirements import framings_read
from workers.data.preparation.text import embedding_bytes
from workers.data.prepared_data import pieces_of
from workers.data.sampler import examples_in_use
from workers.data.shards import ShardReader
from workers.data.sources.scan import Scan
from workers.data.sources.skips import SkipCounter
from workers.encoders import normal_prompt

_UNITS_SAMPLED = 8
_EXAMPLES_SAMPLED = 64


@dataclass(frozen=True)
class DataDisk:
    """Disk space in bytes. Latents count as images, and embeddings are counted even if they are not cached."""

    images: int
    embeddings: int
    embedding_mode: EmbeddingMode | None
    cache: int  # the smallest cache with which a node that runs all stages fetches nothing twice
    measured: bool


def data_disk(data_plan: DataPlan) -> DataDisk:
    if dataset := data_plan.prepared:
        sizes, own = [], 0
        for part in dataset.parts:
            pieces = pieces_of(part, ShardReader(data_plan.store))
            sizes.append({s: sum(shard.size for p in pieces for shard in p.images[s]) for s in pieces[0].images})
            own += sum(shard.size for piece in pieces for shard in piece.own_embeddings)
        counts = [part.examples for part in dataset.parts]
        encoded = dataset.embedding_bytes
    else:
        estimates = [_estimate_part(data_plan, part) for part in range(len(data_plan.scans))]
        sizes = [estimate[0] for estimate in estimates]
        own, encoded = sum(estimate[1] for estimate in estimates), sum(estimate[2] for estimate in estimates)
        counts = [scan.examples for scan in data_plan.scans]
    mode = data_plan.mode_for(encoded)
    text_each = (own + encoded if mode == "cached" else own) / max(sum(counts), 1)
    cache = 0.0
    for stage, uses in data_plan.needs.training.items():
        read = [framing.name for framing in framings_read(data_plan.config, stage)]
        for use in uses:
            each = sum(sizes[use.part][size] for size in read) / max(counts[use.part], 1) + text_each
            cache += each * examples_in_use(max(counts[use.part], 1), use.framing.pixels * data_plan.needs.channels)
    images = sum(sum(by_size.values()) for by_size in sizes)
    for need, count in zip(data_plan.needs.parts, counts, strict=True):
        images += count * sum(use.cell_bytes for use in need.latents.values())
    return DataDisk(images, own + encoded, mode, round(min(2 * cache, images + text_each * sum(counts))), bool(dataset))


def sample_examples(scan: Scan, recipe: Recipe, skips: SkipCounter) -> Iterator[DecodedExample]:
    """Yields a few dozen examples from all over a source. Each shard costs a download, so only one is read."""
    count = 1 if scan.shards else sum(bool(unit.rows) for unit in scan.units())
    stride = -(-count // _UNITS_SAMPLED) or 1
    each = _EXAMPLES_SAMPLED // (-(-count // stride) or 1)
    for unit in itertools.islice(scan.units(), 0, count, stride):
        spread = unit._replace(entries=unit.entries[:: -(-len(unit.entries) // each) or 1])
        with contextlib.closing(decode_unit(recipe, scan.loaded(spread), TaskContext())) as items:
            remaining = each
            for item in items:
                if isinstance(item, Skipped):
                    skips.add(item.source, item.reason)
                elif isinstance(item, DecodedExample):
                    yield item
                    if not (remaining := remaining - 1):
                        break


def _estimate_part(data_plan: DataPlan, part: int) -> tuple[dict[str, int], int, int]:
    """Estimates the bytes of a source's images at each size, of its own embeddings, and of those to be encoded."""
    scan, recipe = data_plan.scans[part], data_plan.recipe(part)
    sizes = {framing.name: 0 for framing in recipe.sizes}
    prompts = Counter[str]()
    count = own = 0
    for item in sample_examples(scan, recipe, SkipCounter()):
        if item.image:
            count += 1
            own += len(item.embeddings)
            prompts.update(normal_prompt(caption, recipe.encoder) for caption in item.example.captions)
            for name, cell in recipe.cells(item.image).items():
                sizes[name] += len(cell)
    scale = scan.examples / max(count, 1)
    width = embedding_bytes(recipe.encoder) if recipe.encoder else 0
    sizes = {size: round(scale * total) for size, total in sizes.items()}
    if recipe.rules.source.embeddings:
        return sizes, round(scale * width * own), 0
    # A caption seen twice in so small a sample is a common one. Those seen once stand for many (Good-Turing).
    seen_once = sum(times == 1 for times in prompts.values())
    width = sum(map(embedding_bytes, data_plan.encoders.distinct()))
    return sizes, 0, round(width * (scale * seen_once + (len(prompts) - seen_once)))
