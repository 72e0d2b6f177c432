"""The extension points: `Stage`, `Callback`, and what they are given. The built-in model uses no other interface."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor, nn

from schemas.config.diffusion import TIMESTEPS, SamplingConfig
from schemas.config.model_base import ExampleSpec
from schemas.config.models import Inherited
from schemas.config.run import Cascade
from schemas.config.shapes import Shape
from schemas.config.stage import StageConfig
from schemas.records.checkpoints import Version
from workers.data.batches import Batch
from workers.diffusion.noise import Noise
from workers.runtime.global_rng import HOST

# A loss is a mean or a value for each example. A mapping has it under `loss`, with metrics beside it.
Losses = Tensor | Mapping[str, Tensor | float]
HOOKS = ("after_backward", "after_step", "after_publish")


class FrozenStage(Protocol):
    """A stage that another one needs. Its model is on the same device, in evaluation mode and without gradients."""

    model: Any

    @property
    def stage(self) -> "Stage": ...

    @property
    def step(self) -> int: ...


@dataclass
class Context:
    """What a stage knows about its run, as `self.context`."""

    config: StageConfig
    cascade: Cascade
    example: ExampleSpec
    steps: int
    text_mask: Callable[[Sequence[str], Tensor], Tensor]
    """Given captions and their embeddings, returns which tokens are not padding."""
    step: int = 0
    """The step being taken, counted from 1. Outside training, it is the step of the weights."""
    needs: Mapping[str, FrozenStage] = field(default_factory=dict)
    guide: Callable[[], Any] = lambda: None
    """Returns the model of an early checkpoint for autoguidance, on the same device, or None if there is none yet."""

    @property
    def text_dim(self) -> int | None:
        return self.example.text_dim


@dataclass(frozen=True)
class Update:
    """One optimizer, and the loss that it minimises."""

    name: str
    parameters: nn.Module | Iterable[nn.Parameter] | Iterable[dict[str, Any]]
    """These are given as to a torch optimizer. A group's `lr` is its peak rate, which the schedule scales."""
    loss: Callable[[Any, Any], Losses]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The keys of the stage's `optimizer` section that differ for this update."""
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    """A class to use in place of `optimizer.kind`. It is called with the parameter groups and `lr`."""
    every: int = 1


@dataclass(frozen=True)
class InitImage:
    """The picture that image-to-image or inpainting starts from. It serves for all images of a request."""

    image: Tensor
    """`[1, C, H, W]` in [-1, 1], at the size to draw."""
    strength: float
    mask: Tensor | None
    """`[1, 1, H, W]`, with 1 where the picture is drawn anew."""


@dataclass(frozen=True)
class SampleInputs:
    """A request for one image for each seed. Its tensors are on the model's device."""

    seeds: list[int]
    prompts: Sequence[str]
    text: Tensor | None
    empty_text: Tensor | None
    """The embedding of the empty prompt, or of `negative_prompt`, for guidance."""
    low_resolution: Tensor | None
    """An upsampler's input, `[B, C, h, w]` in [-1, 1]."""
    settings: SamplingConfig
    device: torch.device = HOST
    size: Shape | None = None
    """The height and width to draw. The default is the stage's `image_size`."""
    negative_prompt: str = ""
    init: InitImage | None = None
    noise: Noise | None = None
    """The tiles of a picture get this, which gives the same noise where they overlap, in place of their seeds'."""


@dataclass(frozen=True)
class StepInfo:
    """What a callback is told about the current step."""

    stage: str
    step: int
    model: Any
    rank: int
    metrics: dict[str, float | None]
    """The step's metrics so far. Those that rank 0 adds are recorded with them."""
    loss: float | None = None
    """It is set after the step, unless the step was skipped."""
    update: str | None = None
    """It is set after a backward pass, to the name of the `Update`."""


class Callback:
    """Hooks into training. Its attributes are not saved, so keep what must survive a restart in a model's buffer."""

    def after_backward(self, info: StepInfo) -> None:
        """Runs on every rank. The gradients are all-reduced and unscaled, and not yet clipped."""

    def after_step(self, info: StepInfo) -> None:
        """Runs on every rank, before the EMA is updated."""

    def after_publish(self, info: StepInfo, version: Version) -> None:
        """Runs on rank 0 once a checkpoint is committed. Training waits, so `info.model` has its weights."""


class Stage(Callback):
    """Says how to build, train, validate and sample one model. Only `build` and `loss` (or `updates`) are required.

    A stage keeps no state: every method is handed the model, with either the raw weights or their EMA.
    It is constructed from the config's `options`, and gets its `context` afterwards.
    """

    context: Context
    goals: ClassVar[Mapping[str, Literal["min", "max"]]] = {}
    """The scores of `validate` by which checkpoints can be ranked, beside `validation_loss`."""
    ema_modules: ClassVar[Sequence[str] | None] = None
    """The names of the submodules that get an EMA. By default, all do."""
    drops_captions: ClassVar[bool] = False
    """Whether its batches follow `diffusion.caption_dropout`."""
    builds_empty: ClassVar[bool] = False
    """Whether `build` works without its parameters' values, so that their initialisation can be skipped for a load."""
    halves_frozen: ClassVar[bool] = True
    """Whether frozen linear and convolutional layers may be held in 16 bits on a GPU."""
    fixed_keys: ClassVar[Sequence[str]] = ()
    """The stage's config keys, such as `model.options.width`, that may not change once it has been trained."""

    def build(self) -> nn.Module | Mapping[str, nn.Module]:
        """Returns a new model. Several modules become a `ModuleDict`."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> Losses:
        """Runs the forward pass of one micro-batch, and returns its loss."""
        raise NotImplementedError

    def updates(self, model: Any) -> Sequence[Update]:
        """Returns the optimizers with their losses. Each step runs them in turn on the same batch."""
        return [Update("main", model, self.loss)]

    def validate(self, model: Any, batch: Any) -> Mapping[str, Tensor | float]:
        """Returns scores by name, each a mean or a value for each example. By default, these are what `loss` gives."""
        if not self.defines("loss"):
            return {}
        losses = self.loss(model, batch)
        named = {"loss": losses} if isinstance(losses, Tensor) else losses
        return {"validation_loss" if name == "loss" else name: value for name, value in named.items()}

    def sample(self, model: Any, inputs: SampleInputs) -> Tensor:
        """Returns images, `[B, C, H, W]` in [-1, 1]."""
        raise NotImplementedError

    def denoising_errors(self, model: Any, batch: Any, timesteps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns each example's loss at its timestep (0 to 999), and the loss of an output of zeros.

        It replaces the default `validate`, and brings the loss by timestep, the caption gap and a diagnosis.
        """
        raise NotImplementedError

    def validation_timesteps(self, quantiles: Sequence[float]) -> list[int]:
        """Returns the timesteps at these quantiles of training's noise, so that the two losses can be compared."""
        return [int(quantile * TIMESTEPS) for quantile in quantiles]

    def example_loss(self, model: Any) -> Losses:
        """Computes the loss of one blank example. `plan` and the scheduler trace it to estimate the stage's cost."""
        return self.loss(model, Batch.blank(self.context.example).to(next(model.parameters()).device))

    def export_pipeline(self, model: Any, text_encoder: tuple[Any, Any] | None, folder: Path) -> None:
        """Writes the model as a diffusers pipeline. `text_encoder` is the run's tokenizer and encoder."""
        raise NotImplementedError

    def compiled_modules(self, model: Any) -> Iterable[nn.Module]:
        """Returns the modules whose `forward` is compiled if the stage sets `compile`."""
        return model.values() if isinstance(model, nn.ModuleDict) else [model]

    def inherited(self) -> Inherited | None:
        """Returns the built-in model whose defaults and checks apply to this stage, if any."""
        return None

    def defines(self, method: str) -> bool:
        """Tells whether the stage overrides this optional method."""
        return getattr(type(self), method) is not getattr(Stage, method)
