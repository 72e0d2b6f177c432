"""The interface between `DiffusionStage` and a network."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from schemas.config.diffusion import TIMESTEPS
from schemas.config.model_base import ExampleSpec
from schemas.errors import UsageError
from workers.runtime.transfer import copy_to


@dataclass(frozen=True)
class Condition:
    """What a network is given beside the noisy images."""

    text: Tensor | None
    """The captions' embeddings, `[B, tokens, dim]`."""
    image: Tensor | None = None
    """An upsampler's input, enlarged and noised, `[B, C, H, W]`."""
    image_levels: Tensor | None = None
    """The noise levels of `image`, `[B]`."""
    text_mask: Tensor | None = None
    """Which tokens of `text` are not padding, `[B, tokens]`, if the backbone's config `masks_text`."""


class Backbone(ABC):
    """Builds a network and calls it. It knows nothing of what the network's output means.

    Noise levels run from 0 (clean) to 1 (pure noise). They are float64 tensors on the CPU, which `copy_to`
    moves to a GPU without waiting for it.
    """

    def __init__(self, config: Any, example: ExampleSpec) -> None:
        """`config` is the `BackboneConfig` that names this class."""
        self.config = config
        self.example = example

    @abstractmethod
    def build(self, *, gradient_checkpointing: bool) -> nn.Module:
        """Returns a new network. The global generators have been seeded for it."""

    @abstractmethod
    def predict(self, model: Any, noisy: Tensor, levels: Tensor, condition: Condition) -> Tensor:
        """Returns the network's float32 output for `noisy`, both `[B, C, H, W]`, at the noise `levels`, `[B]`."""

    def repeated_blocks(self, model: nn.Module) -> list[nn.Module]:
        """Returns the blocks that are compiled one by one, none inside another. Without any, the whole network is."""
        return []

    def blank_network(self) -> Any:
        """Returns the diffusers model that an export loads the trained weights into."""
        raise UsageError(f"--format: diffusers has no pipeline for a {type(self).__name__}. Use safetensors.")

    def if_pipeline(self, model: Any, text_encoder: tuple[Any, Any] | None, scheduler: Any, noiser: Any) -> Any:
        """Returns the network in a stock IF pipeline, if its config says that it `suits_if_pipeline`."""
        raise NotImplementedError


def network_inputs(noisy: Tensor, levels: Tensor, condition: Condition) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the `sample`, `timestep` and `class_labels` of a diffusers model."""

    def timesteps(levels: Tensor) -> Tensor:
        return copy_to((levels * TIMESTEPS).float(), noisy.device)

    inputs = noisy if condition.image is None else torch.cat([noisy, condition.image], dim=1)
    labels = None if condition.image_levels is None else timesteps(condition.image_levels)
    return inputs.contiguous(memory_format=torch.channels_last), timesteps(levels), labels


def with_weights(blank: Any, weights: Mapping[str, Tensor]) -> Any:
    """Returns a network that was built without memory, holding these weights."""
    if weights.keys() != blank.state_dict().keys():
        raise UsageError("--format: the stage's `build` changes the network, so it has no pipeline. Use safetensors.")
    blank.load_state_dict({name: tensor.contiguous() for name, tensor in weights.items()}, assign=True)
    return blank
