"""Implements `cascade data`, which reads every example as preparation would, and draws a contact sheet."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw

from orchestrator.api.outputs import check_file, check_outside_data, is_in_use, save_picture
from orchestrator.api.prepare import local_executors
from orchestrator.console.data_summary import (
    crop_warning,
    enlargement_warning,
    truncation_warning,
    unknown_text_warning,
)
from orchestrator.console.progress import Display
from orchestrator.startup.data import open_data_plan, resolve_encoders
from orchestrator.startup.pretrained import with_pretrained_models
from orchestrator.startup.stored_run import completed_config
from schemas.config.run import Config
from schemas.errors import CascadeError, UsageError
from schemas.log import log_to
from schemas.records.prepared import Skipped, Summary
from schemas.records.run import Encoder, Encoders
from workers.data.preparation import inspection
from workers.data.preparation.executor import ProgressCallback, TaskExecutor, ordered_map
from workers.data.preparation.inspection import THUMBNAIL, Dump, Thumbnail
from workers.data.preparation.plan import DataPlan
from workers.data.preparation.statistics import SourceStatistics, StageSplit, distinct_prompts
from workers.data.sources.entries import Unit
from workers.data.sources.examples import NO_CAPTION
from workers.data.sources.files import CONTACT_SHEET_ENDING, METADATA_FILE, SAMPLES_MARKER
from workers.data.sources.skips import total_skipped
from workers.data.unknown_text import check_readable
from workers.sampling.grid import Font, label_font
from workers.store import RunStore

_THUMBNAILS = 32
_MAX_NAMED = 20
_FINISHED_DUMP = "finished dump"

# The layout of the contact sheet.
_COLUMNS = 8
_GAP = 12
_LINE_HEIGHT = 15
_CAPTION_LINES = 4

_DumpedUnits = list[tuple[pa.Table, dict[int, str]]]  # each unit's index, and the file name of each dumped row


@dataclass(frozen=True)
class StageCounts:
    """How many examples a stage uses, enlarges and leaves out."""

    name: str
    train: int
    validation: int
    enlarged: int
    too_small: int
    copies: int
    cut: int
    """This many training images lose more than a quarter of their area to the crop."""


@dataclass
class DataReport:
    sources: list[Summary] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    train: int = 0
    validation: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    """The smallest, median and largest length of the images' shorter sides."""
    captions: int = 0
    truncated_captions: int | None = 0
    """This is None if the tokenizer could not be loaded."""
    stages: list[StageCounts] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    thumbnails: list[Thumbnail] = field(default_factory=list)
    contact_sheet: Path | None = None
    dumped: int = 0
    partial: bool = False

    @property
    def missing_captions(self) -> int:
        return sum(item.reason == NO_CAPTION for item in self.skipped) + sum(s.uncaptioned for s in self.sources)


def inspect_data(
    config: Config, sheet: Path, dump: Path | None, limit: int | None, *, force: bool, quiet: bool
) -> DataReport:
    """Reads the data, saves their contact sheet as `sheet`, and returns the report."""
    check_file(sheet, "--sheet", "picture", force=force)
    check_outside_data(sheet, "--sheet", [config])
    try:
        config, _ = completed_config(config, RunStore.at(config.store, config.storage_options, retry_for=0))
    except CascadeError:  # the data can be inspected even if the store cannot be reached
        config = with_pretrained_models(config, {})
    with Display(quiet=quiet) as display:
        report = report_on_data(config, dump and dump.absolute(), limit, display.preparing)
        display.clear()
    if report.thumbnails:
        try:
            save_picture(_draw_contact_sheet(report.thumbnails), sheet)
            report.contact_sheet = sheet
        except OSError as error:
            report.warnings.append(f"Cannot write {sheet}: {error.strerror}. Choose another file with --sheet.")
    return report


def default_sheet(config_file: Path) -> Path:
    return config_file.with_name(config_file.stem + CONTACT_SHEET_ENDING)


def report_on_data(config: Config, dump: Path | None, limit: int | None, progress: ProgressCallback) -> DataReport:
    if not config.stages_on_data:
        raise UsageError("Every stage has a `dataset`, which this command does not read. Use `cascade train --debug`.")
    report = DataReport()
    try:
        encoders = resolve_encoders(config, None)
        are_truncated = _truncation_test(encoders.main)
    except UsageError as error:
        if any(source.embeddings for s in config.stages_on_data for source in config.sources_of(s.name).training):
            raise
        encoders = Encoders(Encoder(source="", revision="", dim=1, max_tokens=1))
        are_truncated = report.truncated_captions = None
        report.warnings.append(f"Cut captions were not counted. {error}")
    with (
        log_to(lambda record: report.warnings.append(record.getMessage())),
        open_data_plan(config, encoders, None, limit) as data_plan,
    ):
        report.partial = data_plan.is_partial
        inspector = _Inspector(data_plan, report, dump, limit, are_truncated, progress)
        with contextlib.closing(local_executors(config, data_plan).for_images(inspector.total)) as executor:
            all_stats = [inspector.read(part, executor) for part in range(len(data_plan.scans))]
        splits = [StageSplit(stage.name, data_plan.needs, all_stats) for stage in data_plan.config.stages_on_data]
        _summarize(report, data_plan, all_stats, splits)
    if dump:
        inspector.write_metadata(dump, all_stats, splits[-1])
        (dump / SAMPLES_MARKER).write_text(_FINISHED_DUMP)
    return report


def _truncation_test(encoder: Encoder | None) -> Callable[[list[str]], list[bool]] | None:
    if encoder is None or not encoder.source:
        return None
    from workers.encoders.base import Tokenizer

    return Tokenizer(encoder).are_truncated


@dataclass
class _Inspector:
    """Reads the sources one at a time, and adds what it finds to `report`."""

    data_plan: DataPlan
    report: DataReport
    dump: Path | None
    limit: int | None
    are_truncated: Callable[[list[str]], list[bool]] | None
    progress: ProgressCallback

    def __post_init__(self) -> None:
        counts = [scan.splits.total() + total_skipped(scan.skipped) for scan in self.data_plan.scans]
        self.total = sum(min(count, self.limit or count) for count in counts)
        self._done = 0
        self._truncated: set[int] = set()
        self._dumps: dict[int, _DumpedUnits] = {}
        if self.dump:
            _empty_for_dump(self.dump)

    def read(self, part: int, executor: TaskExecutor) -> SourceStatistics:
        data_plan, report = self.data_plan, self.report
        stats = SourceStatistics(data_plan.scans[part], data_plan.encoder)
        recipe = data_plan.recipe(part)
        last = data_plan.config.stages_on_data[-1].name
        uses = [*data_plan.needs.training[last], *data_plan.needs.validation[last].values()]
        use = next((use for use in uses if use.part == part), None)
        where = self._where(part)

        def task(number: int, unit: Unit) -> inspection.InspectionTask:
            dump = Dump(self.dump, f"{part}-{number:04d}", use.min_size) if self.dump and use else None
            thumbnails = max(-(-2 * _THUMBNAILS * unit.rows // max(self.total, 1)), 1)
            return inspection.InspectionTask(recipe, unit, data_plan.config.framing(last), thumbnails, dump, self.limit)

        def tick() -> None:
            self.progress("images", self._done, max(self.total, self._done))

        def work(task: inspection.InspectionTask) -> inspection.InspectionResult:
            return executor.call(inspection.inspect_unit, task._replace(unit=stats.scan.loaded(task.unit)))

        tasks = itertools.starmap(task, enumerate(self._within_limit(stats.scan.units())))
        for found in ordered_map(work, tasks, executor.size, tick):
            stats.add(found.index, ((item.source, item.reason) for item in found.skipped), found.test_contents)
            report.skipped += [Skipped(source=where + item.source, reason=item.reason) for item in found.skipped]
            report.thumbnails = sorted([*report.thumbnails, *found.thumbnails], key=lambda t: t.draw)[:_THUMBNAILS]
            self._done += found.index.num_rows + len(found.skipped) + len(found.test_contents)
            if found.index.num_rows and self.dump:
                self._dumps.setdefault(part, []).append((found.index, found.dumped))
            if self.are_truncated and not recipe.rules.source.embeddings:
                prompts = distinct_prompts(found.index, data_plan.encoder)
                self._truncated.update(map(hash, itertools.compress(prompts, self.are_truncated(prompts))))
                report.truncated_captions = len(self._truncated)
        return stats

    def write_metadata(self, folder: Path, all_stats: list[SourceStatistics], split: StageSplit) -> None:
        """Lists the dumped images with the last stage's splits, and deletes the duplicates that it leaves out."""
        splits = [np.full(len(stats.facts), "", object) for stats in all_stats]
        for name, choices in [("train", split.training), *(("validation", held) for held in split.held_out.values())]:
            for choice in choices:
                splits[choice.use.part][choice.mask] = name
        with (folder / METADATA_FILE).open("w", encoding="utf-8") as file:
            for part, dumps in self._dumps.items():
                for line in _dump_lines(dumps, splits[part].tolist(), self._where(part)):
                    if line["split"]:
                        file.write(json.dumps(line) + "\n")
                        self.report.dumped += 1
                    else:
                        (folder / line["file_name"]).unlink()

    def _where(self, part: int) -> str:
        scans = self.data_plan.scans
        return f"{scans[part].rules.source.path}: " if len(scans) > 1 else ""

    def _within_limit(self, units: Iterable[Unit]) -> Iterator[Unit]:
        count = 0
        for unit in units:
            if self.limit and unit.rows and count >= self.limit:
                self.report.partial = True
                return
            count += unit.rows
            if self.limit and max(unit.rows, len(unit.skipped)) > self.limit:
                self.report.partial = True
            yield unit


def _empty_for_dump(folder: Path) -> None:
    """Deletes an earlier dump, unless it has been edited. Any other folder must be empty already."""
    marker = folder / SAMPLES_MARKER
    state = marker.read_text() if marker.is_file() else None
    if state not in ("dump", _FINISHED_DUMP) and is_in_use(folder):
        raise UsageError(f"--dump: {folder} is not empty, and is left as it is. Give a new folder.")
    ours = [*folder.glob("[0-9]*-[0-9]*-[0-9]*-*.png"), *folder.glob(METADATA_FILE)]
    for path in ours:
        if state == _FINISHED_DUMP and path.stat().st_mtime_ns > marker.stat().st_mtime_ns:
            raise UsageError(f"--dump: {path} has been edited, and is left as it is. Give a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    marker.write_text("dump")
    for old in ours:
        old.unlink(missing_ok=True)


def _dump_lines(dumps: _DumpedUnits, splits: list[str], where: str) -> Iterator[dict[str, Any]]:
    lines = ((line, names.get(row)) for index, names in dumps for row, line in enumerate(index.to_pylist()))
    for (line, name), split in zip(lines, splits, strict=True):
        if name:
            ours = {"file_name": name, "captions": line["captions"], "source": where + line["source"], "split": split}
            yield ours | {key: value for key, value in json.loads(line["columns"] or "{}").items() if key not in ours}


def _summarize(
    report: DataReport, data_plan: DataPlan, all_stats: list[SourceStatistics], splits: list[StageSplit]
) -> None:
    report.sources = [stats.summary() for stats in all_stats]
    trained = [np.zeros(len(stats.facts), bool) for stats in all_stats]
    held = [mask.copy() for mask in trained]
    refusals = []

    for stats, summary in zip(all_stats, report.sources, strict=True):
        try:
            stats.scan.check_usable(summary.examples, summary.skipped)
            check_readable(summary.unknown_text, data_plan.config.text, summary.path)
            report.warnings += filter(None, [unknown_text_warning(summary, data_plan.config)])
        except UsageError as error:
            if not summary.examples and not report.partial:
                named = "".join(f"\n  {item.source}: {item.reason}" for item in report.skipped[:_MAX_NAMED])
                raise UsageError(f"{error}{named}") from None
            refusals.append(str(error))
    for stage, split in zip(data_plan.config.stages_on_data, splits, strict=True):
        held_out = [choice for choices in split.held_out.values() for choice in choices]
        for masks, choices in ((trained, split.training), (held, held_out)):
            for choice in choices:
                masks[choice.use.part] |= choice.mask
        try:
            split.check()
        except UsageError as error:
            refusals.append(str(error))
        counts = StageCounts(
            stage.name,
            train=sum(choice.total for choice in split.training),
            validation=sum(choice.total for choice in held_out),
            enlarged=sum(choice.enlarged for choice in split.training),
            too_small=sum(choice.too_small for choice in split.training),
            copies=sum(choice.copies for choice in split.training),
            cut=sum(choice.cut for choice in split.training),
        )
        report.stages.append(counts)
        report.warnings += filter(None, [enlargement_warning(stage, counts.enlarged, counts.train)])

    most_cut = max(report.stages, key=lambda counts: counts.cut)
    report.warnings += filter(None, [crop_warning(data_plan.config, most_cut.cut, most_cut.train)])
    report.train = sum(int(mask.sum()) for mask in trained)
    report.validation = sum(int((out & ~used).sum()) for out, used in zip(held, trained, strict=True))
    if len(sides := np.concatenate([stats.sides for stats in all_stats])):
        report.sizes = {"smallest": int(sides.min()), "median": int(np.median(sides)), "largest": int(sides.max())}
    report.captions = len(np.unique(np.concatenate([hashes for stats in all_stats for hashes in stats.caption_hashes])))
    if report.truncated_captions is not None:
        report.truncated_captions += sum(stats.truncated_embeddings for stats in all_stats)
    report.warnings += filter(None, [truncation_warning(report.truncated_captions or 0, data_plan.config)])
    report.warnings += [f"Training would be refused. {refusal}" for refusal in dict.fromkeys(refusals)]


def _draw_contact_sheet(thumbnails: Sequence[Thumbnail]) -> Image.Image:
    """Draws each image above its captions, so that a person can see whether they belong together."""
    font = label_font()
    labels = [_wrap_text(" | ".join(thumbnail.captions), font) for thumbnail in thumbnails]
    width = THUMBNAIL + _GAP
    height = THUMBNAIL + (max(map(len, labels)) + 1) * _LINE_HEIGHT + _GAP + 4
    columns, rows = min(len(thumbnails), _COLUMNS), math.ceil(len(thumbnails) / _COLUMNS)
    sheet = Image.new("RGB", (_GAP + columns * width, _GAP + rows * height), "#f0f0f0")
    draw = ImageDraw.Draw(sheet)
    for number, (thumbnail, lines) in enumerate(zip(thumbnails, labels, strict=True)):
        x, y = _GAP + number % _COLUMNS * width, _GAP + number // _COLUMNS * height
        sheet.paste(thumbnail.image, (x, y))
        name = " ".join(thumbnail.source.split())[-100:]
        while font.getlength(name) > THUMBNAIL:
            name = "..." + name[4:]
        for line, text in enumerate([name, *lines]):
            draw.text((x, y + THUMBNAIL + 3 + line * _LINE_HEIGHT), text, "black" if line else "#707070", font)
    return sheet


def _wrap_text(text: str, font: Font) -> list[str]:
    """Wraps text to a thumbnail's width, and breaks within a word if a script has no spaces."""
    rest = " ".join(text.split())[:500]
    lines: list[str] = []
    while rest and len(lines) < _CAPTION_LINES:
        end = 1
        while end < len(rest) and font.getlength(rest[: end + 1]) <= THUMBNAIL:
            end += 1
        if end < len(rest) and (space := rest.rfind(" ", 0, end + 1)) > 0:
            end = space
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*lines[:-1], lines[-1][:-3] + "..."] if rest else lines
