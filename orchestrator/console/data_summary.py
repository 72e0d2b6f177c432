"""Logs a summary of the dataset, and words the warnings about it."""

from collections.abc import Iterable

from rich.filesize import decimal

from orchestrator.console.text import counted
from schemas.config.run import Cascade
from schemas.config.shapes import describe_shape
from schemas.config.stage import StageConfig
from schemas.log import logger
from schemas.records.prepared import Dataset, Selection, Summary
from schemas.records.run import Encoder
from workers.data.preparation.statistics import FEW_CUT
from workers.data.sources.skips import describe_skipped, total_skipped
from workers.data.unknown_text import MULTILINGUAL_ENCODER, describe_unknown, unknown_text_in


def describe_source(summary: Summary) -> None:
    counts = [counted(summary.examples, "image")]
    if summary.test:
        counts.append(f"{summary.test:,} more in a test split")
    if summary.uncaptioned:
        counts.append(f"{summary.uncaptioned:,} without a caption")
    logger.info(f"Data: {', '.join(counts)}, in {summary.path} (layout: {summary.layout})")
    for note in summary.notes:
        logger.info(f"  {note}")
    if summary.skipped:
        images = counted(total_skipped(summary.skipped), "image")
        logger.warning(f"Skipped {images}: {describe_skipped(summary.skipped)}.")


def enlargement_warning(stage: StageConfig, enlarged: int, count: int) -> str | None:
    if not enlarged:
        return None
    size = describe_shape(stage.shape)
    if stage.is_upsampler and 2 * enlarged > count:
        return (
            f"Stage '{stage.name}' would mostly learn from enlarged images: {enlarged:,} of its {count:,} are smaller "
            f"than its {size}, which teaches it blur. Give it `data: {{min_size: {stage.side}}}`, "
            "larger images, or a lower `image_size`."
        )
    return (
        f"Enlarged {counted(enlarged, 'image')} to the {size} of '{stage.name}', "
        "which cannot learn fine detail from them."
    )


def crop_warning(config: Cascade, cut: int, count: int) -> str | None:
    if cut <= FEW_CUT * count:
        return None
    remedy = (
        "`data.fit: pad` cuts nothing" if config.data.fit == "buckets" else "`data.fit: buckets` or `pad` keeps them"
    )
    return f"The crop cuts more than a quarter off {cut:,} of the {counted(count, 'training image')}. {remedy}."


def truncation_warning(count: int, config: Cascade) -> str | None:
    if not count or not config.text:
        return None
    if any(stage.text for stage in config.stages):
        return f"Cut {counted(count, 'caption')} to the length that a stage's text encoder takes."
    tokens = config.text.max_tokens
    return f"Cut {counted(count, 'caption')} to {tokens} tokens. Raise `text.max_tokens` to keep them whole."


def unknown_text_warning(summary: Summary, config: Cascade) -> str | None:
    if not (summary.unknown_text and config.text):
        return None
    loss = describe_unknown(summary.unknown_text, config.text.encoder, f"the captions of {summary.path}")
    captions = counted(summary.unknown_text.captions, "caption")
    return f"{loss} That affects {captions}. {MULTILINGUAL_ENCODER} reads more languages."


def prompt_warnings(prompts: Iterable[str], encoder: Encoder | None) -> list[str]:
    unknown = unknown_text_in(prompts, encoder)
    if unknown is None or encoder is None:
        return []
    loss = describe_unknown(unknown, encoder.source, "the prompts")
    return [f"{loss} That affects {counted(unknown.captions, 'prompt')}."]


def describe_dataset(dataset: Dataset, config: Cascade) -> None:
    for part in dataset.parts:
        describe_source(part)
    users: dict[str, list[str]] = {}
    for stage in config.stages_on_data:
        users.setdefault(_counts(dataset, stage.name), []).append(f"'{stage.name}'")
    for counts, names in users.items():
        logger.info(f"For {' and '.join(names)}: {counts}")
    if dataset.embedding_mode and config.text:
        size, budget = decimal(dataset.embedding_bytes), decimal(config.text.budget)
        how = f"cached ({size})" if dataset.embedding_mode == "cached" else "computed by each worker"
        fits = dataset.embedding_bytes <= config.text.budget
        why = f", as {size} exceed the `text.budget` of {budget}" if dataset.embedding_mode == "computed" else ""
        if config.text.embeddings != "auto":
            why = ""
        elif fits != (dataset.embedding_mode == "cached"):
            why = ", as at the run's start (`text.embeddings` changes that)"
        logger.info(f"Text: {counted(dataset.captions, 'distinct caption')}, with embeddings {how}{why}")
    warnings = [truncation_warning(dataset.truncated_captions, config)]
    warnings += [unknown_text_warning(part, config) for part in dataset.parts]
    for stage in config.stages_on_data:
        chosen = dataset.training[stage.name]
        warnings.append(enlargement_warning(stage, sum(s.enlarged for s in chosen), sum(s.count for s in chosen)))
    cuts = [(sum(s.cut for s in chosen), sum(s.count for s in chosen)) for chosen in dataset.training.values()]
    warnings.append(crop_warning(config, *max(cuts, default=(0, 0))))
    for warning in filter(None, warnings):
        logger.warning(warning)


def _counts(dataset: Dataset, stage: str) -> str:
    def total(selections: list[Selection]) -> int:
        return sum(chosen.count for chosen in selections)

    training, sets = dataset.training[stage], dataset.held_out[stage]
    counts = [counted(total(training), "training image"), f"{sum(map(total, sets.values())):,} held out"]
    if too_small := sum(chosen.too_small for chosen in training):
        counts.append(f"{too_small:,} below `min_size`")
    if copies := sum(chosen.copies for chosen in training):
        counts.append(f"{copies:,} left out as copies of held-out images")
    return ", ".join(counts)
