"""Prepares a config's data. Every task stores its result, so a second attempt does only what is left."""

import contextlib
import itertools
from collections import Counter
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from schemas.errors import UsageError
from schemas.records.prepared import CellShard, Dataset, Part, Piece, Pieces, Selection
from schemas.records.run import digest
from workers.data.images import NEEDS_AN_EXTRA
from workers.data.preparation.context import PreparationContext, PreviousPreparation, source_key
from workers.data.preparation.executor import ExecutorFactory, ProgressCallback, TaskExecutor, ordered_map
from workers.data.preparation.latents import add_latents
from workers.data.preparation.pieces import PieceTask, prepare_unit
from workers.data.preparation.plan import DataPlan
from workers.data.preparation.requirements import SourceRequirement
from workers.data.preparation.statistics import Mask, SelectedExamples, SourceStatistics, StageSplit
from workers.data.preparation.text import CaptionPlan, PartState
from workers.data.shards import CellWriter, ShardReader, write_table
from workers.data.sources.entries import Unit
from workers.data.sources.skips import total_skipped
from workers.data.unknown_text import check_readable

T = TypeVar("T")

_CARRIED_CONCURRENCY = 16
_EXAMPLE_CAPTIONS = 4
_PIECES_SAMPLED = 8


class PreparationResult(NamedTuple):
    """The prepared dataset, and the number of images that had to be decoded because they could not be reused."""

    dataset: Dataset
    decoded: int


def prepare(
    data_plan: DataPlan,
    executors: ExecutorFactory,
    report: ProgressCallback,
    *,
    repair: bool = False,
    max_units: int | None = None,
) -> PreparationResult:
    """Prepares all sources. `max_units` reads only the start of each, and is meant for a temporary store."""
    context = PreparationContext(data_plan.worker_config, data_plan.store, executors, report, repair)
    return _Preparation(data_plan, context, max_units).run()


class _Preparation:
    def __init__(self, data_plan: DataPlan, context: PreparationContext, max_units: int | None) -> None:
        self._max_units = max_units
        self._data_plan = data_plan
        self._context = context
        self._store = context.store
        self._reader = ShardReader(context.store)
        self._total = sum(scan.splits.total() + total_skipped(scan.skipped) for scan in data_plan.scans)
        self._done = self._decoded = 0
        self._lacks_extras = False

    def run(self) -> PreparationResult:
        data_plan = self._data_plan
        needs = data_plan.needs
        with contextlib.closing(self._context.executors.for_images(self._total)) as executor:
            parts = [self._images(number, executor) for number in range(len(needs.parts))]
        splits = {stage: StageSplit(stage, needs, [part.stats for part in parts]) for stage in needs.training}
        for split in splits.values():
            split.check()

        add_latents(parts, needs.parts, self._context)
        plans = [CaptionPlan(parts, encoder) for encoder in data_plan.encoders.distinct()]
        embedding_bytes = sum(plan.bytes for plan in plans)
        mode = data_plan.mode_for(embedding_bytes)
        common = [table for plan in plans if mode for table in plan.encode(mode, self._context)]
        truncated = Counter[str]()
        for table in [*common, *(table for part in parts for piece in part.pieces for table in piece.text_tables)]:
            truncated[table.encoder] += table.truncated
        first = next(iter(splits.values())).training[0]
        example_captions, example_embeddings = self._examples(parts[first.use.part], first.mask)
        dataset = Dataset(
            id=data_plan.dataset_id(mode, lacks_extras=self._lacks_extras),
            parts=list(map(self._part, parts, needs.parts)),
            training={stage: list(map(self._selection, split.training)) for stage, split in splits.items()},
            held_out={
                stage: {name: list(map(self._selection, choices)) for name, choices in split.held_out.items()}
                for stage, split in splits.items()
            },
            embedding_mode=mode,
            embedding_bytes=embedding_bytes,
            common_text=common,
            captions=plans[0].distinct if plans else 0,
            truncated_captions=max(truncated.values(), default=0) + sum(p.stats.truncated_embeddings for p in parts),
            example_captions=example_captions,
            example_embeddings=example_embeddings,
        )
        dataset = self._store.commit(dataset, replace=self._context.repair)
        for key in (data_plan.key, *(source_key(part.path) for part in dataset.parts)):
            self._store.record_latest(key, dataset)
        return PreparationResult(dataset, self._decoded)

    def _images(self, number: int, executor: TaskExecutor) -> PartState:
        data_plan, context = self._data_plan, self._context
        scan, recipe = data_plan.scans[number], data_plan.recipe(number)
        previous = PreviousPreparation(self._store, scan.rules.source.path)
        part = PartState(SourceStatistics(scan, data_plan.encoder), previous)

        def work(unit: Unit) -> tuple[int, list[tuple[Piece, pa.Table, list[tuple[str, str]]]]]:
            key = recipe.key(unit)
            decoded = 0
            if (made := context.result(key, Pieces)) is None:
                task = PieceTask(recipe, scan.loaded(unit), part.previous.between(unit.first, unit.last))
                made = executor.call(prepare_unit, task)
                decoded = made.decoded
                if any(reason in NEEDS_AN_EXTRA for piece in made.pieces for _, reason in self._skipped(piece)):
                    self._lacks_extras = True  # not recorded, so that it is read again once the extra is installed
                else:
                    made = self._store.add_result(key, made, replace=context.repair)
            return decoded, [(piece, self._reader.table(piece.index), self._skipped(piece)) for piece in made.pieces]

        def tick() -> None:
            context.report("images", self._done, max(self._total, self._done))

        # A unit that carries the contents of its files takes memory in this process.
        concurrency = min(executor.size, _CARRIED_CONCURRENCY) if scan.listing.reader.has_copies else executor.size
        for decoded, pieces in ordered_map(work, itertools.islice(scan.units(), self._max_units), concurrency, tick):
            self._decoded += decoded
            for piece, index, skipped in pieces:
                part.pieces.append(piece)
                part.stats.add(index, skipped, piece.test_contents)
                self._done += index.num_rows + len(skipped) + len(piece.test_contents)
                if index.num_rows:
                    part.captions_digest = digest([part.captions_digest, index["captions"].to_pylist()])
        summary = part.stats.summary()
        if scan.rules.only_test and not summary.examples:
            raise UsageError(f"{summary.path} has no usable test split. Give the test set's own path with --data.")
        scan.check_usable(summary.examples, [] if self._max_units and summary.examples else summary.skipped)
        check_readable(summary.unknown_text, data_plan.config.text, summary.path)
        return part

    def _skipped(self, piece: Piece) -> list[tuple[str, str]]:
        return list(zip(*self._reader.table(piece.skipped).to_pydict().values(), strict=True)) if piece.skipped else []

    def _part(self, part: PartState, need: SourceRequirement) -> Part:
        pieces = part.pieces
        table = pa.table({"rows": [p.index.rows for p in pieces], "record": [p.model_dump_json() for p in pieces]})
        embeddings = [shard.sha256 for piece in pieces for shard in piece.own_embeddings]
        contents = {"captions": digest([part.captions_digest, embeddings])}
        for name in pieces[0].images:
            contents[name] = digest([shard.sha256 for piece in pieces for shard in piece.images[name]])
        buckets = {}
        for framing in (framing for framing in need.sizes if len(framing.shapes) > 1):
            numbers = part.stats.map_sizes(framing.bucket_of).astype(np.uint8)
            buckets[framing.name] = write_table(self._store, pa.table({"numbers": [numbers.tobytes()]}))
        summary = dict(part.stats.summary())
        return Part(**summary, pieces=write_table(self._store, table), contents=contents, buckets=buckets)

    def _selection(self, choice: SelectedExamples) -> Selection:
        return Selection(
            part=choice.use.part,
            mask=write_table(self._store, pa.table({"bits": [np.packbits(choice.mask).tobytes()]})),
            count=choice.total,
            enlarged=choice.enlarged,
            too_small=choice.too_small,
            copies=choice.copies,
            cut=choice.cut,
        )

    def _examples(self, part: PartState, mask: Mask) -> tuple[list[str], list[CellShard]]:
        """Returns a few training captions for previews and, if the run has no encoder, their embeddings."""
        encoder = self._data_plan.encoder
        if encoder is None:
            return [], []
        ends = np.cumsum([piece.index.rows for piece in part.pieces])
        places: dict[str, tuple[Piece, int]] = {}
        with_examples = list(dict.fromkeys(ends.searchsorted(np.flatnonzero(mask)[::16], "right")))
        for number in _spread(with_examples, _PIECES_SAMPLED):
            piece = part.pieces[number]
            lines = self._reader.table(piece.index).filter(mask[ends[number] - piece.index.rows : ends[number]])
            for line in lines.to_pylist():
                labels = line["captions"]
                if not encoder.source:
                    labels = (labels or [line["source"]])[:1] if line["embeddings"] else []
                places |= dict.fromkeys(labels, (piece, line["first_embedding"]))
        captions = _spread(sorted(places), _EXAMPLE_CAPTIONS)
        if encoder.source:
            return captions, []
        writer = CellWriter(self._store, 1)
        for piece, row in (places[caption] for caption in captions):
            writer.add(bytes(self._reader.cell(piece.own_embeddings, row, 1)))
        return captions, writer.finish()


def _spread(items: list[T], count: int) -> list[T]:
    return list(dict.fromkeys(items[i * len(items) // count] for i in range(count))) if items else []
