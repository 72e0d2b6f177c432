"""Gets images of the same prompts and seed from several runs: from their previews, or else by sampling."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from orchestrator.api.run import Run
from orchestrator.reporting.comparison_page import ComparedSamples
from orchestrator.reporting.gallery import Row, read_rows
from orchestrator.status.comparison import ComparedRun
from schemas.errors import CascadeError
from schemas.log import logger
from schemas.records.prepared import example_prompts

_MAX_PROMPTS, _IMAGES_A_PROMPT, _IMAGES_WITHOUT_PROMPTS = 8, 4, 8


class _Previewed(NamedTuple):
    seed: int
    rows: list[Row]


def same_samples(opened: Sequence[Run], runs: Sequence[ComparedRun]) -> ComparedSamples:
    """The first run that has a preview sets the prompts and the seed."""
    previews = list(map(_latest_preview, runs))
    if first := next(filter(None, previews), None):
        seed, prompts = first.seed, [row.prompt for row in first.rows[:_MAX_PROMPTS]]
    else:
        config = runs[0].start.config
        dataset = runs[0].store.prepared.dataset(runs[0].start.dataset)
        known = (config.preview and config.preview.prompts) or example_prompts(runs[0].start, dataset)
        seed, prompts = config.seed, (known or [""])[:_MAX_PROMPTS]
    # An image's noise follows from the seed, its prompt and its number, so any preview with these will do.
    stored = [_rows_of(preview, prompts) if preview and preview.seed == seed else None for preview in previews]
    counts = [len(images) for rows in stored for row in rows or [] for images in row.panels.values()]
    count = min([_IMAGES_A_PROMPT if any(prompts) else _IMAGES_WITHOUT_PROMPTS, *counts])

    rows, problems = {}, {}
    for source, run, own in zip(opened, runs, stored, strict=True):
        if run.stages.keys() <= set(run.start.without_samples):
            continue
        try:
            found = own or _sampled(source, run.name, prompts, seed, count)
        except CascadeError as error:
            problems[run.name] = str(error)
            logger.warning(f"{run.name} has no samples on the page. {error}")
        else:
            rows[run.name] = [Row(r.prompt, {title: each[:count] for title, each in r.panels.items()}) for r in found]
    return ComparedSamples(seed, rows, problems)


def _latest_preview(run: ComparedRun) -> _Previewed | None:
    """Returns the samples of the latest preview, unless a rollback has left its checkpoints behind."""
    record = run.store.preview()
    if record is None or not record.rows:
        return None
    if any(name not in run.stages or step > run.stages[name].step for name, step in record.steps.items()):
        return None
    rows = [row for row in read_rows(run.store, "latest", record) if not row.from_real_image]
    return _Previewed(record.seed, rows) if rows else None


def _rows_of(preview: _Previewed, prompts: Sequence[str]) -> list[Row] | None:
    by_prompt = {row.prompt: row for row in preview.rows}
    return [by_prompt[prompt] for prompt in prompts] if by_prompt.keys() >= set(prompts) else None


def _sampled(run: Run, name: str, prompts: list[str], seed: int, count: int) -> list[Row]:
    from orchestrator.api.sample import SampleOptions, draw_samples
    from workers.jobs.preview import panel_title

    logger.info(f"Sampling {name}, which has no preview of these prompts and this seed.")
    panels: list[dict[str, list[Image.Image]]] = [{} for _ in prompts]
    done = 0
    for batch in draw_samples(run.models(), prompts, SampleOptions(n=count, seed=seed)).batches:
        for stage, drawn in batch.items():
            for number, picture in enumerate(drawn.pictures(), start=done):
                panels[number // count].setdefault(panel_title(stage, drawn.step, drawn.shape), []).append(picture)
        done += len(drawn.seeds)
    return list(map(Row, prompts, panels))
