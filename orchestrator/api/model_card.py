"""Writes the README.md of each exported pipeline, with the code that draws its images in diffusers."""

import importlib.resources
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from orchestrator.startup.stored_run import Choices
from schemas.config.shapes import describe_shape
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.checkpoints import Version
from schemas.records.run import Encoder

_PIPELINE_TOKENS = 77


def write_model_cards(
    specs: Sequence[StageSpec], versions: Mapping[str, Version], choices: Choices, folder: Path
) -> None:
    from workers.standalone.sampling import sampling_timesteps

    source = importlib.resources.files(__package__).joinpath("model_card.md.jinja").read_text("utf-8")
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    helpers = {"timesteps": sampling_timesteps, "describe_shape": describe_shape, "is_plain": _takes_plain_prompts}
    card = environment.from_string(source, helpers)
    for spec in specs:
        config = spec.start.config
        chain = config.chain(spec.name)
        if all(stage.model.backbone for stage in chain):  # the card describes only the built-in pipelines
            chain = chain[
                max((place + 1 for place, stage in enumerate(chain) if stage.name not in versions), default=0) :
            ]
            encoders = {stage.name: spec.start.encoders.of(stage) for stage in chain}
            about = {"chain": chain, "versions": versions, "choices": choices, "encoders": encoders}
            readme = card.render(about, channels=config.data.channels, input_shape=config.input_shape(chain[0].name))
            (folder / spec.name / "README.md").write_text(readme, "utf-8")
    for warning in dict.fromkeys(warning for spec in specs for warning in _stock_pipeline_warnings(spec)):
        logger.warning(warning)


def _takes_plain_prompts(encoder: Encoder) -> bool:
    """Tells whether the IF pipelines encode a prompt as the run did."""
    return bool(encoder.source and encoder.max_tokens == _PIPELINE_TOKENS and encoder.lowercase)


def _stock_pipeline_warnings(spec: StageSpec) -> list[str]:
    stage, encoder = spec.config, spec.encoder
    warnings = []
    if stage.has_if_pipeline and encoder and encoder.source and not _takes_plain_prompts(encoder):
        problem = "lower-case a plain prompt, and this run does not"
        if encoder.lowercase:
            problem = (
                f"pad a plain prompt to {_PIPELINE_TOKENS} tokens, and this run was trained on {encoder.max_tokens}"
            )
        warnings.append(f"The stock pipelines {problem}, so give them `prompt_embeds`, as each README.md shows.")
    is_stock = stage.has_if_pipeline or stage.model.stock_pipeline
    if is_stock and stage.sampling.model_dump(include={"guidance_interval", "autoguidance"}, exclude_defaults=True):
        warnings.append(f"The stock pipeline of '{stage.name}' has no guidance interval and no autoguidance.")
    return warnings
