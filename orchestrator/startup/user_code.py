"""What the driver learns from the user's code before training, and which code a stored run may use."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from schemas.config.code import Plugin
from schemas.config.evaluation import metric_name, unknown_metric
from schemas.config.run import Config
from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from schemas.records.run import Start
from workers.user_code import gather

if TYPE_CHECKING:
    from workers.stages.base import Stage


@dataclass
class Facts:
    own_examples: dict[str, int] = field(default_factory=dict)
    without_samples: list[str] = field(default_factory=list)
    fixed_keys: dict[str, Sequence[str]] = field(default_factory=dict)


def inspect_code(start: Start, training: Sequence[str], previous: Start | None) -> Facts:
    """Creates each stage and data set, but no model. A stage that another command trains is taken as it recorded it."""
    facts = Facts()
    for config in (config for config in start.config.stages if config.plugins() or not config.is_built_in):
        from workers.data.user_dataset import check_captions, dataset_rows, open_dataset
        from workers.stages.create import make_callbacks, make_stage

        name = config.name
        known = previous and name in previous.plans and (name in previous.own_examples) == bool(config.dataset)
        if previous and known and name not in training:
            facts.own_examples |= {name: previous.own_examples[name]} if config.dataset else {}
            facts.without_samples += [name] * (name in previous.without_samples)
            continue
        stage = make_stage(start, name)
        make_callbacks(start, name)
        facts.fixed_keys[name] = stage.fixed_keys
        facts.without_samples += [name] * (not stage.defines("sample"))
        for key, metric in config.deciding_metrics().items():
            if problem := unknown_metric(metric, stage.goals):
                raise UsageError(f"stages.{name}.{key}: {problem} A score of `validate` needs an entry in `goals`.")
            if not _measures(stage, metric_name(metric)):
                raise UsageError(f"stages.{name}.{key}: its model gives no {metric}. Name one of its `goals`.")
        if config.dataset:
            dataset = open_dataset(start, name)
            facts.own_examples[name] = len(dataset)
            check_captions(dataset, start, name)
            for phase in range(len(config.curriculum)):
                dataset_rows(dataset, config, phase)
            for held_out in config.dataset.validation:
                open_dataset(start, name, held_out)
    return facts


def _measures(stage: "Stage", name: str) -> bool:
    if name in stage.goals:
        return True
    if name == "validation_loss":
        return any(map(stage.defines, ("loss", "validate", "denoising_errors")))
    needed = "denoising_errors" if name == "caption_gap" else "sample"
    return stage.defines(needed) and stage.context.config.has_image_batches


def with_trusted_code(start: Start, config: Config | None, *, trust_code: bool) -> Start:
    """A stored start runs the code of the user's own config. What it names itself runs only on their word."""

    def plugins(stages: Sequence[StageConfig]) -> dict[str, Plugin]:
        named = (item for stage in stages for item in stage.plugins().items())
        return {key: plugin for key, plugin in named if ".callbacks[" not in key}

    stored = plugins(start.config.stages)
    own = {key: plugin for key, plugin in plugins(config.stages if config else []).items() if key in stored}
    return start.with_code(gather((stored if trust_code else {}) | own))
