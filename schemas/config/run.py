"""Defines the config of a run, and the checks that involve several stages."""

import graphlib
import math
from fractions import Fraction
from typing import Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from schemas.config.cluster import ClusterConfig
from schemas.config.code import Plugin
from schemas.config.data import UNRECORDED_KEYS, DataConfig, Source, StageSources, stage_sources
from schemas.config.evaluation import (
    CASCADE_PREFIX,
    CLIP_SCORE,
    TRAINING_LOSS,
    EvaluationConfig,
    Interval,
    kind_of_score,
    metric_name,
    unknown_metric,
)
from schemas.config.fields import Count, KeyProblem, Natural, Seconds, Section
from schemas.config.models import family_of, kind_of
from schemas.config.objects import with_objects_as_targets
from schemas.config.shapes import Framing, Shape, aspect_buckets, describe_shape, scaled
from schemas.config.stage import ALTERNATIVES, StageConfig
from schemas.config.text import StageText, TextConfig, class_number
from schemas.errors import UsageError, suggest

DeviceKind = Literal["cuda", "mps", "cpu"]
DeviceChoice = Literal["auto", "cuda", "mps", "cpu"]


class PreviewConfig(Section):
    """The settings of the sample grids that are saved during training."""

    prompts: list[str] = []
    count: Count = 16
    every: Interval = "auto"
    """The number of rounds between previews. The last round always has one. `auto` follows from their time."""
    real_images: Natural = 4


class WandbConfig(Section):
    project: str = Field(min_length=1)
    entity: str | None = None
    group: str | None = None
    """Each stage is a W&B run in this group. The default is the last part of `store`."""


class Cascade(Section):
    """The part of a config that a run records. It leaves out the store's location, credentials and the cluster."""

    seed: Natural = 0
    device: DeviceChoice = "auto"
    deterministic: bool = False
    data: DataConfig = DataConfig()
    text: TextConfig | None = TextConfig()
    """`null` trains without captions."""
    stages: list[StageConfig] = Field(min_length=1)
    preview: PreviewConfig | None = PreviewConfig()
    evaluation: EvaluationConfig | None = EvaluationConfig()

    @model_validator(mode="wrap")
    @classmethod
    def _apply_defaults(cls, raw: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Merges `defaults` into every stage, and fills in which stage each one upsamples."""
        if not isinstance(raw, dict):
            return validate(raw)
        raw = with_objects_as_targets(raw)
        defaults = raw.pop("defaults", None) or {}
        if not isinstance(defaults, dict):
            raise KeyProblem("defaults", "should hold stage keys, such as `batch_size: 32`.")
        last_of_family: dict[str, str | None] = {}
        filled_in = []
        if isinstance(raw.get("stages"), list):
            raw["stages"] = [_with_defaults(stage, defaults) for stage in raw["stages"]]
            for number, stage in enumerate(raw["stages"]):
                if isinstance(stage, dict) and (family := family_of(stage.get("model"))):
                    if "upsamples" not in stage and not stage.get("scale"):
                        stage["upsamples"] = last_of_family.get(family)
                        filled_in.append(number)
                    last_of_family[family] = stage["name"] if isinstance(stage.get("name"), str) else None
        config = validate(raw)
        for number in filled_in:
            config.stages[number].model_fields_set.discard("upsamples")
        return config

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "text" not in self.model_fields_set and not any(stage.may_use_text_encoder for stage in self.stages):
            self.text = None
            self.model_fields_set.discard("text")
        earlier: dict[str, StageConfig] = {}
        for stage in self.stages:
            # Names become folders, and some file systems ignore case.
            if stage.name.casefold() in map(str.casefold, earlier):
                raise KeyProblem("stages", f"two stages are named '{stage.name}'. Give each its own name.")
            if stage.upsamples is not None:
                _check_source(stage, earlier)
            elif stage.degradations and not stage.scale and not stage.awaits_its_pipeline:
                problem = "is for upsamplers, whose inputs it changes. Move it to one."
                raise KeyProblem(f"stages.{stage.name}.degradations", problem)
            if not stage.dataset and any(source.path is None for source in self.sources_of(stage.name).training):
                raise KeyProblem("data.path", "is missing. Add it.")
            if self.text is None and stage.text:
                raise KeyProblem(f"stages.{stage.name}.text", "cannot be used with `text: null`. Remove one of them.")
            if self.text_of(stage.name) is None:
                stage.model.check_without_text(f"stages.{stage.name}.model")
            if stage.autoencoder and self.data.channels != 3:
                raise KeyProblem(f"stages.{stage.name}.autoencoder", "needs colour images. Set `data.channels: 3`.")
            if self.data.fit == "buckets":
                _check_takes_buckets(stage)
            earlier[stage.name] = stage
        _check_order(self.stages)
        _check_needs({stage.name: stage for stage in self.stages})
        if not self.takes_prompts and self.preview and self.preview.prompts:
            raise KeyProblem("preview.prompts", "cannot be used with `text: null`. Remove one of them.")
        self._check_embeddings()
        for stage in self.stages:
            self._check_metrics(stage)
        self._evaluate_every_round_for_deciding_metrics()
        return self

    def _evaluate_every_round_for_deciding_metrics(self) -> None:
        """A config that asks for early stopping or a best score gets fewer evaluations only if it says so."""
        decides = any(stage.deciding_metrics() for stage in self.stages)
        if decides and self.evaluation and "every" not in self.evaluation.model_fields_set:
            given = set(self.model_fields_set)
            self.evaluation = self.evaluation.with_defaults(every=1)
            self.model_fields_set.intersection_update(given)

    def _check_metrics(self, stage: StageConfig) -> None:
        prefix = f"stages.{stage.name}"
        if stage.early_stopping and stage.early_stopping.metric == TRAINING_LOSS:
            raise KeyProblem(f"{prefix}.early_stopping.metric", "there is no metric 'loss'. Use validation_loss.")
        for key, metric in stage.deciding_metrics().items():
            others = [TRAINING_LOSS] if key == "keep.best" else []
            # A custom stage's own metrics are checked once its code is loaded.
            if not stage.model.runs_user_code and (problem := unknown_metric(metric, others)):
                raise KeyProblem(f"{prefix}.{key}", problem)
            if problem := self._why_not_measured(stage, metric_name(metric)):
                raise KeyProblem(f"{prefix}.{key}", f"{metric} {problem}, or name another metric.")

    def _why_not_measured(self, stage: StageConfig, name: str) -> str | None:
        if self.evaluation is None:
            return "is not measured with `evaluation: null`. Remove that"
        if kind_of_score(name) == "quality" and not stage.has_image_batches:
            return "needs the run's images, and this stage has a `dataset`. Compute it in `validate`"
        if kind_of_score(name) == "quality" and name.removeprefix(CASCADE_PREFIX) not in self.evaluation.metrics:
            return f"is not measured. Add {name.removeprefix(CASCADE_PREFIX)} to `evaluation.metrics`"
        if name.startswith(CASCADE_PREFIX) and not self.ends_cascade(stage.name):
            return "belongs to the last upsampler. Move it there"
        if name == "psnr" and not ((stage.is_upsampler or stage.awaits_its_pipeline) and self.evaluation.psnr_images):
            return "is for upsamplers, with `evaluation.psnr_images` above 0. Move it to one"
        if name.removeprefix(CASCADE_PREFIX) in ("caption_gap", CLIP_SCORE) and self.text_of(stage.name) is None:
            return "is not measured with `text: null`. Remove that"
        return None

    def _check_embeddings(self) -> None:
        by_stage = [self.sources_of(stage.name) for stage in self.stages_on_data]
        sources = [source for sets in by_stage for source in (*sets.training, *sets.validation.values())]
        if self.text is None and any(source.embeddings for source in sources):
            problem = "cannot be used with `text: null`. Write `text: {encoder: null, dim: N}`."
            raise KeyProblem("data.embeddings", problem)
        own = next((stage for stage in self.stages if stage.text), None)
        if own and (any(source.embeddings for source in sources) or (self.text and self.text.encoder is None)):
            problem = "has an encoder of its own, which cannot use the data's embeddings. Give the data captions."
            raise KeyProblem(f"stages.{own.name}.text", problem)
        if self.evaluation and CLIP_SCORE in self.evaluation.metrics and not (self.text and self.text.encoder):
            raise KeyProblem("evaluation.metrics", f"{CLIP_SCORE} needs captions, and this run has none. Remove it.")
        if self.text and self.text.classes:
            self._check_classes(self.text.classes)
            return
        if self.text and self.text.encoder is None and not all(source.embeddings for source in sources):
            raise KeyProblem("text.encoder", "is null, so every source needs `data.embeddings`. Set one of them.")
        if self.text and self.text.encoder is None and self.preview and self.preview.prompts:
            raise KeyProblem("preview.prompts", "cannot be encoded with `text.encoder: null`. Remove them.")

    def _check_classes(self, classes: list[str]) -> None:
        if any(stage.may_use_text_encoder for stage in self.stages_on_data):
            raise KeyProblem(
                "text.classes", "is for a `dataset`. For a folder for each class, set `data.captions: folders`."
            )
        for prompt in filter(None, self.preview.prompts if self.preview else []):
            try:
                class_number(classes, prompt)
            except UsageError as error:
                raise KeyProblem("preview.prompts", str(error)) from None

    @property
    def stages_on_data(self) -> list[StageConfig]:
        """The stages that train on the run's `data`, and not on a `dataset`."""
        return [stage for stage in self.stages if not stage.dataset]

    @property
    def masks_text(self) -> bool:
        """Whether any stage's network is told which tokens are padding. Another stage may hand it its batches."""
        return any(stage.model.backbone and stage.model.backbone.masks_text for stage in self.stages)

    @property
    def takes_prompts(self) -> bool:
        """Whether sampling accepts prompts. A custom stage may read them without the encoder."""
        return self.text is not None or any(stage.model.runs_user_code for stage in self.stages)

    def text_of(self, name: str) -> TextConfig | StageText | None:
        stage = self.stage(name)
        return stage.text if stage.has_own_text else self.text

    def input_shape(self, name: str) -> Shape | None:
        """Returns the shape of what a stage enlarges, or None if it is no upsampler."""
        stage = self.stage(name)
        if stage.scale:
            return scaled(stage.shape, Fraction(1, stage.scale))
        return self.stage(stage.upsamples).shape if stage.upsamples else None

    def scale_of(self, name: str) -> Fraction:
        """Returns how many times as wide as its input a stage's images are. It is 1 for a base stage."""
        shape = self.input_shape(name)
        return Fraction(self.stage(name).shape[0], shape[0]) if shape else Fraction(1)

    def size_multiple(self, stages: list[StageConfig], at: Shape) -> int:
        """Returns the step between the sizes that all these stages can draw, in pixels of the shape `at`."""
        steps = [Fraction(stage.size_multiple * at[0], stage.shape[0]) for stage in stages]
        steps += [Fraction(at[0], shape[0]) for stage in stages if (shape := self.input_shape(stage.name))]
        return math.lcm(*(step.numerator for step in steps))

    def framing(self, name: str) -> Framing:
        """Returns the shapes of a stage's images. The buckets of a cascade are those of its smallest, scaled up."""
        stage, first = self.stage(name), self.chain(name)[0]
        if self.data.fit != "buckets":
            return Framing((stage.shape,), pads=self.data.fit == "pad")
        smallest = self.input_shape(first.name) or first.shape
        cascade = [other for other in self.stages if self.chain(other.name)[0] is first]
        buckets = aspect_buckets(smallest[0], self.size_multiple(cascade, smallest))
        return buckets.scaled(Fraction(stage.shape[0], smallest[0]))

    def input_framing(self, name: str) -> Framing | None:
        return self.framing(name).scaled(1 / self.scale_of(name)) if self.stage(name).is_upsampler else None

    def plugins(self) -> dict[str, Plugin]:
        """Returns all stages' sections that name the user's code, by config key."""
        return {key: plugin for stage in self.stages for key, plugin in stage.plugins().items()}

    def all_sources(self) -> list[Source]:
        """Returns every section of the run or of a stage that can name images, as it was given."""
        sections = filter(None, [self.data, *(stage.data for stage in self.stages)])
        return [source for section in sections for source in (section, *section.inner_sources())]

    def sources_of(self, stage: str) -> StageSources:
        return stage_sources(self.data, self.stage(stage).data)

    def stage(self, name: str) -> StageConfig:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise UsageError(f"There is no stage '{name}'. {suggest(name, (s.name for s in self.stages))}")

    def ends_cascade(self, name: str) -> bool:
        """Returns whether the stage is an upsampler that no other stage upsamples."""
        return bool(self.stage(name).upsamples) and all(other.upsamples != name for other in self.stages)

    def chain(self, name: str) -> list[StageConfig]:
        """Returns the stages that an image passes through, from a base stage up to `name`."""
        stage = self.stage(name)
        return [*self.chain(stage.upsamples), stage] if stage.upsamples else [stage]


class Config(Cascade):
    """A whole config. It also accepts `defaults`: stage keys that apply to every stage."""

    store: str = Field(min_length=1)
    storage_options: dict[str, Any] = Field(default={}, repr=False)
    retry_for: Seconds = 180
    allow_new_data: bool = False
    self_contained: bool = True
    """Whether the store gets a copy of the user's code, and of small local encoders."""
    cluster: ClusterConfig = ClusterConfig()
    wandb: WandbConfig | None = None
    shipped_code: str | None = Field(default=None, repr=False)
    """The packed source files of the config's targets, which `submit` sets."""

    @property
    def gpus_per_node(self) -> int:
        asked = self.cluster.gpus_per_node
        return int(self.device != "cpu") if asked is None else asked

    @property
    def cpus_per_node(self) -> int:
        return self.cluster.cpus_per_node or max(4 * self.gpus_per_node, 2)

    def cascade(self) -> Cascade:
        """Returns the part that a run records. It goes through JSON, so a Python object leaves only its name."""
        recorded = self.model_dump(mode="json", include=set(Cascade.model_fields), exclude={"data": UNRECORDED_KEYS})
        return Cascade.model_validate(recorded)


def _check_source(stage: StageConfig, earlier: dict[str, StageConfig]) -> None:
    source = earlier.get(stage.upsamples or "")
    if source is None:
        remedy = suggest(stage.upsamples or "", earlier) if earlier else "Remove it from the first stage."
        raise KeyProblem(f"stages.{stage.name}.upsamples", f"'{stage.upsamples}' is not an earlier stage. {remedy}")
    if stage.awaits_its_pipeline or source.awaits_its_pipeline:
        return
    if not source.image_size:
        raise KeyProblem(f"stages.{source.name}.image_size", f"is missing, and '{stage.name}' upsamples it. Add it.")
    if stage.diffusion.redraw_share and (stage.model.library or source.model.library):
        raise KeyProblem(f"stages.{stage.name}.diffusion.redraw_share", "is for the built-in model. Set it to 0.")
    is_special = source.autoencoder or source.model.stock_pipeline or source.has_own_text or stage.has_own_text
    if stage.diffusion.redraw_share and is_special:
        problem = f"needs '{source.name}' to be a built-in model in pixels, and both to share `text`. Set it to 0."
        raise KeyProblem(f"stages.{stage.name}.diffusion.redraw_share", problem)
    theirs = f"the {describe_shape(source.shape)} of '{source.name}', which it upsamples"
    if stage.side <= source.side:
        raise KeyProblem(
            f"stages.{stage.name}.image_size",
            f"{stage.image_size} is not larger than {theirs}. List the stages from small to large, or set "
            "`upsamples: null` to make it a base stage.",
        )
    if stage.shape[0] * source.shape[1] != stage.shape[1] * source.shape[0]:
        problem = f"has other proportions than {theirs}. Multiply the height and the width by the same factor."
        raise KeyProblem(f"stages.{stage.name}.image_size", problem)


def _check_takes_buckets(stage: StageConfig) -> None:
    if not isinstance(stage.image_size, int):
        problem = "must be one number with `data.fit: buckets`: the side of a square with the buckets' area."
        raise KeyProblem(f"stages.{stage.name}.image_size", problem)
    if stage.model.library or (stage.dataset and stage.has_image_batches):
        why = f"{stage.model.library} draws only squares" if stage.model.library else "a `dataset` is not sorted"
        raise KeyProblem("data.fit", f"stage '{stage.name}' cannot train on buckets, as {why}. Use `pad` or `crop`.")


def _check_order(stages: list[StageConfig]) -> None:
    waits = {stage.name: stage.waits_for for stage in stages}
    for stage in stages:
        for key, others in (("after", stage.after), ("init_from.stage", stage.waits_for), ("needs", stage.needs)):
            if (other := next((name for name in others if name not in waits), None)) is not None:
                raise KeyProblem(f"stages.{stage.name}.{key}", f"there is no stage '{other}'. {suggest(other, waits)}")
    try:
        graphlib.TopologicalSorter(waits).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        problem = f"{' waits for '.join(circle)}, so none could begin. Remove one of them."
        raise KeyProblem(f"stages.{circle[0]}.after", problem) from None


def _check_needs(stages: dict[str, StageConfig]) -> None:
    def before(name: str) -> set[str]:
        return {earlier for other in stages[name].waits_for for earlier in (other, *before(other))}

    for stage in stages.values():
        key = f"stages.{stage.name}.needs"
        if stage.name in stage.needs:
            raise KeyProblem(key, "names the stage itself. Remove that.")
        if not stage.model.runs_user_code and not stage.callbacks and stage.needs.keys() - {stage.upsamples}:
            raise KeyProblem(key, "has no effect on this model. For an order of training, use `after`.")
        for other in stage.needed:
            if (source := stages[other].init_stage) and source not in before(stage.name):
                raise KeyProblem(key, f"'{other}' has no weights until '{source}' has finished. Add it to `after`.")


def _with_defaults(stage: Any, defaults: dict[str, Any]) -> Any:
    if isinstance(stage, StageConfig):
        stage = stage.model_dump(exclude_unset=True)
    if not isinstance(stage, dict):
        return stage
    overruled = {key for pair in ALTERNATIVES if any(key in stage for key in pair) for key in pair}
    usual = kind_of(defaults.get("model"))
    if kind_of(stage.get("model"), usual) != usual:
        overruled.add("model")
    if stage.get("dataset") or stage.get("data"):
        overruled.add("data" if stage.get("dataset") else "dataset")
    return merged({key: value for key, value in defaults.items() if key not in overruled}, stage)


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    result = dict(under)
    for key, value in over.items():
        both_sections = isinstance(value, dict) and isinstance(under.get(key), dict)
        result[key] = merged(under[key], value) if both_sections else value
    return result
