"""The extension points: a stage, what it is given, and callbacks. The built-in model has no other way in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from schemas.config.run import Cascade
from schemas.config.stage import SamplingConfig, StageConfig
from schemas.records.run import Version
from workers.runtime.global_rng import HOST

Losses = Tensor | Mapping[str, Tensor | float]
"""The loss: a mean, or a value for each example. Or that under `loss`, with metrics beside it."""


@dataclass(frozen=True)
class FrozenStage:
    """A stage that another one needs: on its device, in evaluation mode, and without gradients for its weights."""

    stage: "Stage"
    model: Any
    step: int


@dataclass
class Context:
    config: StageConfig
    cascade: Cascade
    text_dim: int | None
    """The width of the text embeddings."""
    steps: int
    text_mask: Callable[[Sequence[str], Tensor], Tensor]
    """Given captions and their embeddings: which tokens are not padding."""
    step: int = 0
    """The step being taken, counted from 1. Outside training, that of the weights."""
    needs: Mapping[str, FrozenStage] = field(default_factory=dict)


@dataclass(frozen=True)
class Update:
    """One optimizer, and the loss that it follows."""

    name: str
    parameters: nn.Module | Iterable[nn.Parameter] | Iterable[dict[str, Any]]
    """As for a torch optimizer. A group's `lr` is its peak, and follows the schedule."""
    loss: Callable[[Any, Any], Losses]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keys of the stage's `optimizer` that differ for this one."""
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    """In place of `optimizer.kind`. It is called with the groups and `lr`."""
    every: int = 1


@dataclass(frozen=True)
class SampleInputs:
    """One image is wanted for each seed. Tensors are on the model's device."""

    seeds: list[int]
    prompts: Sequence[str]
    text: Tensor | None
    empty_text: Tensor | None
    """The embedding of the empty prompt, for guidance."""
    low_resolution: Tensor | None
    """An upsampler's input, in [-1, 1]."""
    settings: SamplingConfig
    device: torch.device = HOST


@dataclass(frozen=True)
class StepInfo:
    stage: str
    step: int
    model: Any
    rank: int
    metrics: dict[str, float | None]
    """The step's so far. What the first worker adds is recorded with them."""
    loss: float | None = None
    """After the step, unless it was skipped."""
    update: str | None = None
    """After a backward pass, the name of its `Update`."""


class Callback:
    """Its own attributes are not saved. What must outlast a restart belongs in a buffer of the model."""

    def after_backward(self, info: StepInfo) -> None:
        """On every worker. The gradients are those of the whole batch, unscaled and not yet clipped."""

    def after_step(self, info: StepInfo) -> None:
        """On every worker, before the EMA follows the weights."""

    def after_publish(self, info: StepInfo, version: Version) -> None:
        """On the first worker, once the version is committed. Its job waits for that, so the model is the version's."""


class Stage(Callback):
    """A recipe that keeps no state: the model is handed to it, with the weights as trained or with their EMA.

    It is created from the config's `options`, and has its `context` from then on.
    """

    context: Context

    goals: ClassVar[Mapping[str, Literal["min", "max"]]] = {}
    """The scores of `validate` by which versions can be ranked, beside `validation_loss`."""
    ema_modules: ClassVar[Sequence[str] | None] = None
    """By default, all."""
    drops_captions: ClassVar[bool] = False
    """Whether its batches follow `diffusion.caption_dropout`."""
    builds_empty: ClassVar[bool] = False
    """Whether `build` works without its parameters' values, which spares drawing those that are then loaded."""
    fixed_keys: ClassVar[Sequence[str]] = ()
    """The stage's config keys, such as `model.options.width`, that may not change once it has been trained."""

    def build(self) -> nn.Module | Mapping[str, nn.Module]:
        """Several modules become a `ModuleDict`."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> Losses:
        raise NotImplementedError

    def updates(self, model: Any) -> Sequence[Update]:
        """Each step takes them in turn, on the same batch."""
        return [Update("main", model, self.loss)]

    def validate(self, model: Any, batch: Any) -> Mapping[str, Tensor | float]:
        """Scores by name: each a mean, or a value for each example. By default the loss, with its metrics."""
        if not self.defines("loss"):
            return {}
        losses = self.loss(model, batch)
        named = {"loss": losses} if isinstance(losses, Tensor) else losses
        return {"validation_loss" if name == "loss" else name: value for name, value in named.items()}

    def sample(self, model: Any, inputs: SampleInputs) -> Tensor:
        """Images in [-1, 1], with channels second. Optional."""
        raise NotImplementedError

    def denoising_errors(self, model: Any, batch: Any, timesteps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Optional, in place of the default `validate`: each example's loss, and that of an output of zeros.

        A stage that has it gets its loss by timestep, the worth of its captions, and a diagnosis.
        """
        raise NotImplementedError

    def compiled_modules(self, model: Any) -> Iterable[nn.Module]:
        """Those whose `forward` is compiled, with `compile: true`."""
        return model.values() if isinstance(model, nn.ModuleDict) else [model]

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Stage, method)
