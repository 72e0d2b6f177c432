"""Defines the settings of one stage."""

import math
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, field_validator, model_serializer, model_validator

from schemas.config.code import DatasetConfig, Plugin, target_shorthand
from schemas.config.curriculum import Curriculum
from schemas.config.data import StageData
from schemas.config.diffusion import Degradations, DiffusionConfig, SamplingConfig
from schemas.config.evaluation import TRAINING_LOSS, EarlyStopping, Metric
from schemas.config.fields import (
    Count,
    KeyProblem,
    Natural,
    NonNegative,
    Positive,
    RecordedPath,
    Seconds,
    Section,
    ShareBelowOne,
    one_or_many,
)
from schemas.config.models import Model
from schemas.config.pretrained import LORA_LR, SMALL_MODEL_LORA_LR, AutoencoderConfig, Lora
from schemas.config.shapes import ImageSize, Shape
from schemas.config.text import StageText
from schemas.config.transformer import TransformerConfig

# A stage gives one key of each pair.
ALTERNATIVES = (("steps", "epochs"), ("steps_per_job", "epochs_per_job"))


def local_batch_size(batch_size: int, world_size: int) -> int:
    """Returns the largest number of a batch's examples that one worker takes."""
    return math.ceil(batch_size / world_size)


def is_muon_matrix(shape: Sequence[int]) -> bool:
    """Tells whether Muon orthogonalises a parameter of this shape, or leaves it to AdamW.

    A matrix with fewer than 16 rows or columns, such as the first or last layer's, has too few directions to even out.
    """
    return len(shape) > 1 and min(shape[0], math.prod(shape[1:])) >= 16


class OptimizerConfig(Section):
    kind: Literal["adamw", "muon", "adafactor"] = "adamw"
    lr: Positive = 1e-4
    """The peak learning rate. It is absolute for Adafactor too. The built-in model's default follows its width."""
    betas: tuple[ShareBelowOne, ShareBelowOne] = (0.9, 0.99)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    clip: Positive | None = 1.0
    warmup_steps: Natural = 100
    schedule: Literal["constant", "cosine", "inverse_sqrt", "step"] = "constant"
    min_lr: NonNegative = 0.0
    decay_from: Natural | None = None
    """The step after which the cosine begins to fall. By default, that is the end of the warm-up."""
    milestones: list[Count] = []
    gamma: Positive = 0.1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.schedule == "step" and not self.milestones:
            raise KeyProblem("milestones", "is needed by `schedule: step`. List the steps where the rate drops.")
        if self.milestones and self.schedule != "step":
            raise KeyProblem("milestones", "has no effect on this schedule. Set `schedule: step`, or remove it.")
        if self.decay_from is not None and self.schedule != "cosine":
            raise KeyProblem("decay_from", "has no effect on this schedule. Set `schedule: cosine`, or remove it.")
        if "lr" in self.model_fields_set:  # otherwise the stage checks it against the model's default
            self.check_min_lr("min_lr")
        return self

    @property
    def moments(self) -> int:
        """How many tensors of each parameter's size the optimizer keeps. Adafactor's factored state is not counted."""
        return {"adamw": 2, "muon": 1, "adafactor": 0}[self.kind]

    def check_min_lr(self, key: str) -> None:
        if self.min_lr > self.lr:
            raise KeyProblem(key, f"is above lr ({self.lr:g}). Lower it.")


class EmaConfig(Section):
    """The settings of the exponential moving average of the weights."""

    decay: ShareBelowOne = 0.9999
    """The decay per training step, whatever `every` is."""
    every: Count = 1
    """The number of steps between updates."""
    warmup: bool = True


class KeepConfig(Section):
    """The settings that decide which checkpoints are kept."""

    last: Count | Literal["all"] = 3
    """How many of the latest checkpoints keep their weights. The last two always do."""
    every: Count | None = None
    """The checkpoint that ends every n-th round is also kept."""
    best: Metric | None = None
    guide: bool = False
    """Whether a few early checkpoints are also kept, for autoguidance."""


class InitFrom(Section):
    """The source of a stage's initial weights."""

    path: RecordedPath | None = None
    """Another run's store, an export's folder, or one exported file. The default is this run."""
    stage: str | None = None
    """The stage to take from that source. The default is the one of the same name."""


class StageConfig(Section):
    """The settings of one model of the cascade, and of its training."""

    name: str
    image_size: ImageSize = 0
    """The side of a square, or a height and a width. It is 0 for a stage without images."""
    upsamples: str | None = None
    scale: Annotated[Count, Field(ge=2)] | None = None
    """The factor of an upsampler that has no stage before it."""
    crop_size: Count | None = None
    degradations: Degradations | None = None
    data: StageData | None = None
    dataset: Annotated[DatasetConfig | None, target_shorthand] = None
    curriculum: Curriculum = []
    model: Model = TransformerConfig()
    loss: Annotated[Plugin | None, target_shorthand] = Field(default=None, exclude_if=lambda loss: loss is None)
    """The loss function of a `model` that is a plain module."""
    lora: Lora = None
    autoencoder: AutoencoderConfig | None = None
    text: StageText | None = None
    """If it is left out, the stage has the run's encoder. With `null`, it has none."""
    callbacks: list[Annotated[Plugin, target_shorthand]] = []
    needs: dict[str, Literal["ema", "raw"]] = {}
    """The other stages that this one uses frozen, and which of their weights it gets."""
    steps: Count | None = None
    epochs: Positive | None = None
    steps_per_job: Count | None = None
    epochs_per_job: Positive | None = None
    batch_size: Count = 32
    """The number of examples in a step, over all workers."""
    save_every: Seconds | None = 900
    init_from: InitFrom | None = None
    micro_batch_size: Count | Literal["auto"] | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    gradient_checkpointing: bool = False
    compile: bool | Literal["auto"] = False
    """With `auto`, a stage that cannot be compiled where it runs trains uncompiled."""
    devices: Count | Literal["auto"] = "auto"
    gpu_type: Annotated[str, Field(min_length=1)] | None = None
    resources: dict[str, Positive] = {}
    shard_optimizer: bool = False
    shard_model: bool = False
    threads: Count | Literal["auto"] = "auto"
    after: Annotated[list[str], one_or_many] = []
    retries: Natural = 5
    watchdog: Seconds | None = 1800
    max_skipped_steps: Count = 25
    optimizer: OptimizerConfig = OptimizerConfig()
    ema: EmaConfig | None = EmaConfig()
    diffusion: DiffusionConfig = DiffusionConfig()
    sampling: SamplingConfig = SamplingConfig()
    keep: KeepConfig = KeepConfig()
    early_stopping: EarlyStopping | None = None

    @model_serializer(mode="wrap")
    def _without_shared_text(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key != "text" or self.has_own_text}

    @field_validator("init_from", mode="before")
    @classmethod
    def _path_shorthand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value

    @field_validator("needs", mode="before")
    @classmethod
    def _names_shorthand(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        return dict.fromkeys(names, "ema") if is_list else value

    @field_validator("resources")
    @classmethod
    def _gpus_are_devices(cls, resources: dict[str, float]) -> dict[str, float]:
        if "GPU" in resources:
            raise ValueError("cannot ask for GPUs, since every worker has one. Set `devices` instead.")
        return resources

    @field_validator("name")
    @classmethod
    def _name_suits_a_path(cls, name: str) -> str:
        if not re.fullmatch(r"\w([\w.-]{0,62}\w)?", name):
            raise ValueError(
                f"{name!r} cannot name a folder. Use up to 64 letters, digits and '_', with '-' or '.' inside."
            )
        return name

    @model_validator(mode="after")
    def _check(self) -> Self:
        for first, second in ALTERNATIVES:
            if getattr(self, first) and getattr(self, second):
                raise KeyProblem(second, f"cannot be combined with `{first}`. Remove one of them.")
        if not (self.steps or self.epochs):
            raise KeyProblem("steps", "is missing. Give the stage's length as `steps` or `epochs`.")
        given = set(self.model_fields_set)
        if not (self.steps_per_job or self.epochs_per_job):
            self.steps_per_job = 1000
        if self.devices != "auto" and self.devices > self.batch_size:
            raise KeyProblem(
                "devices",
                f"{self.devices} workers cannot share a batch of {self.batch_size}. "
                "Raise `batch_size`, which counts all workers together, or use fewer devices.",
            )
        if self.steps and (self.optimizer.decay_from or 0) >= self.steps:
            raise KeyProblem(
                "optimizer.decay_from", f"is not before the last step, {self.steps:,}. Lower it, or raise `steps`."
            )
        if self.early_stopping and self.keep.best is None:
            self.keep = self.keep.model_copy(update={"best": self.early_stopping.metric})
        if self.loss and not self.model.runs_user_code:
            raise KeyProblem("loss", "is for a `model` that is a plain module, and this one has its own. Remove it.")
        if self.dataset and self.data:
            raise KeyProblem("data", "cannot be combined with `dataset`, which replaces it. Remove one of them.")
        if not self.image_size and (self.has_image_batches or self.is_upsampler) and not self.awaits_its_pipeline:
            other = "" if self.dataset or self.model.takes_images else ", or give the stage a `dataset` of its own"
            raise KeyProblem("image_size", f"is missing, or 0. Add it{other}.")
        if self.init_from and self.init_from.path is None and self.init_from.stage in (None, self.name):
            raise KeyProblem("init_from", "names nothing. Give a `path`, or another `stage` of this run.")
        self._check_sizes()
        if self.lora and not (self.model.pretrained_model or self.model.runs_user_code or self.init_from):
            raise KeyProblem("lora", "would freeze an untrained network. Set `model.pretrained` or `init_from`.")
        if self.autoencoder and self.model.library:
            raise KeyProblem("autoencoder", f"is not possible, as {self.model.library} draws pixels. Remove it.")
        self._fill_in_defaults()
        self.model_fields_set.intersection_update(given)  # what was filled in here is a default
        return self

    def _check_sizes(self) -> None:
        if self.crop_size and self.image_size and self.crop_size > min(self.shape):
            raise KeyProblem("crop_size", f"{self.crop_size} is above image_size ({self.image_size}). Lower it.")
        if self.scale and self.upsamples:
            raise KeyProblem("scale", f"follows from '{self.upsamples}', which the stage upsamples. Remove it.")
        if self.scale and any(side % self.scale for side in self.shape):
            raise KeyProblem("image_size", f"{self.image_size} is no multiple of `scale` ({self.scale}). Change one.")
        self.check_size_is_multiple(1, "its autoencoder needs")

    def check_size_is_multiple(self, network_multiple: int, reason: str, remedy: str = "") -> None:
        """Raises `KeyProblem` unless the network's input has sides that are multiples of `network_multiple`."""
        unit = network_multiple * self.latent_factor
        for key, size in [*(("image_size", side) for side in self.shape), ("crop_size", self.crop_size or 0)]:
            if size % unit:
                near = " or ".join(str(n) for n in (size // unit * unit, (size // unit + 1) * unit) if n)
                raise KeyProblem(key, f"{size} is not a multiple of {unit}, which {reason}. Use {near}{remedy}.")

    def _fill_in_defaults(self) -> None:
        """Each section's defaults follow from those before it."""
        self.model = self.model.resolved(self)
        self.diffusion = self.diffusion.resolved(self)
        self.sampling = self.sampling.resolved(self)
        if self.model.backbone and not self.lora:
            self.optimizer = self.optimizer.unless_given(kind=self.model.backbone.default_optimizer)
        if lr := self.default_lr:
            self.optimizer = self.optimizer.unless_given(lr=lr)
        if not self.awaits_its_pipeline:
            self.optimizer.check_min_lr("optimizer.min_lr")
        if self.sampling.autoguidance != 1:
            self.keep = self.keep.with_defaults(guide=True)

    @property
    def default_lr(self) -> float | None:
        """The learning rate that suits the stage's model, if one is known."""
        backbone, stock = self.model.backbone, self.model.stock_pipeline
        if self.lora:
            is_small = stock.family == "unconditional" if stock else backbone is not None
            return SMALL_MODEL_LORA_LR if is_small else LORA_LR
        lr = backbone.default_lr(self.optimizer.kind) if backbone else None
        is_own_export = self.model.pretrained_model and not stock
        return lr / 10 if lr and is_own_export else lr

    @property
    def shape(self) -> Shape:
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size

    @property
    def side(self) -> int:
        """The side of a square with the area of the stage's images."""
        return round(math.sqrt(math.prod(self.shape)))

    @property
    def is_upsampler(self) -> bool:
        return bool(self.upsamples or self.scale)

    @property
    def latent_factor(self) -> int:
        return self.autoencoder.latents.factor if self.autoencoder and self.autoencoder.latents else 1

    @property
    def size_multiple(self) -> int:
        """The stage can draw any image whose sides are multiples of this. For a custom model, that is a guess."""
        multiple = (self.model.backbone or self.model).size_multiple
        return multiple * self.latent_factor if multiple else math.lcm(math.gcd(8, *self.shape), self.latent_factor)

    @property
    def awaits_its_pipeline(self) -> bool:
        """Whether keys such as `image_size` are still to come from a pretrained pipeline, which has not been read."""
        return bool((model := self.model.pretrained_model) and model.pipeline is None)

    @property
    def has_own_text(self) -> bool:
        return "text" in self.model_fields_set

    @property
    def has_if_pipeline(self) -> bool:
        """Whether it is a built-in stage that diffusers' IF pipelines can run, by whose conventions it then works."""
        backbone = self.model.backbone
        return backbone is not None and not self.autoencoder and backbone.suits_if_pipeline(self.diffusion)

    @property
    def knows_the_empty_prompt(self) -> bool:
        """Whether it has been trained without captions too, which classifier-free guidance needs."""
        return bool(self.diffusion.caption_dropout or self.model.stock_pipeline)

    @property
    def aligns_corners(self) -> bool:
        """Whether an upsampler's input is enlarged as in an IF pipeline."""
        stock = self.model.stock_pipeline
        return self.has_if_pipeline or bool(stock and stock.family == "if-upscaler")

    @property
    def has_image_batches(self) -> bool:
        """Whether the stage gets a `Batch`. Otherwise it gets whatever its dataset collates."""
        return self.model.takes_images or not self.dataset

    @property
    def may_use_text_encoder(self) -> bool:
        return self.has_image_batches and self.model.reads_text and not (self.has_own_text and self.text is None)

    @property
    def loss_may_rise(self) -> bool:
        return self.model.loss_may_rise or bool(self.curriculum)

    @property
    def needed(self) -> dict[str, Literal["ema", "raw"]]:
        """The stages in `needs`, and the stage that redraws an upsampler's inputs."""
        if self.upsamples and self.diffusion.redraw_share:
            return {self.upsamples: "ema", **self.needs}
        return self.needs

    @property
    def init_stage(self) -> str | None:
        """The stage of this run whose final weights this one starts from."""
        return self.init_from.stage if self.init_from and self.init_from.path is None else None

    @property
    def waits_for(self) -> list[str]:
        """The stages in `after`, and the stage of this run that gives the initial weights."""
        return list(dict.fromkeys(filter(None, [*self.after, self.init_stage])))

    def plugins(self) -> dict[str, Plugin]:
        """Returns the sections that name the user's code, by config key."""
        named: dict[str, object] = {"model": self.model.plugin, "loss": self.loss, "dataset": self.dataset}
        held_out = self.dataset.validation_objects if self.dataset else {}
        named |= {f"dataset.validation.{name}": Plugin(target=target) for name, target in held_out.items()}
        named |= {f"callbacks[{number}]": callback for number, callback in enumerate(self.callbacks)}
        return {f"stages.{self.name}.{key}": value for key, value in named.items() if isinstance(value, Plugin)}

    def deciding_metrics(self) -> dict[str, str]:
        """Returns the metrics that early stopping and `keep.best` act on, by config key."""
        stopping = self.early_stopping
        named = {"early_stopping.metric": stopping and stopping.metric, "keep.best": self.keep.best}
        return {key: metric for key, metric in named.items() if metric and metric != TRAINING_LOSS}
