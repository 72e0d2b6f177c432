"""Trains denoising-diffusion-pytorch's `GaussianDiffusion` and its variants, with that module's weight names."""

import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from schemas.config.models import DenoisingModel
from workers.data.batches import Batch
from workers.stages.adapters.common import check_arguments, construct, import_library
from workers.stages.base import SampleInputs, Stage


class DenoisingStage(Stage):
    """Trains the library's diffusion module through its own loss and sampler."""

    def __init__(self, model: DenoisingModel, key: str, given: Callable[[], nn.Module] | None = None) -> None:
        """`given` returns the user's own diffusion module, whose copy is trained."""
        self._model = model
        self._library = import_library("denoising-diffusion-pytorch")
        self._given = given() if given else None
        check_arguments(self._library, self._model, key)

    def build(self) -> nn.Module:
        diffusion = self._construct() if self._given is None else copy.deepcopy(self._given)
        return diffusion.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]

    def _construct(self) -> nn.Module:
        key = f"stages.{self.context.config.name}.model"
        model = self._model
        shape = {"image_size": self.context.config.image_size, "channels": self.context.cascade.data.channels}
        unet = construct(getattr(self._library, model.unet_class), f"{key}.unet", model.unet, **shape)
        variant = getattr(self._library, model.variant)
        diffusion: nn.Module = construct(variant, f"{key}.options", model.options, unet, **shape)
        return diffusion

    def compiled_modules(self, model: Any) -> list[nn.Module]:
        return [next(model.children())]

    def defines(self, method: str) -> bool:
        is_broken = method == "sample" and self._model.variant == "WeightedObjectiveGaussianDiffusion"  # in 2.3.4
        return super().defines(method) and not is_broken

    @property
    def _takes_zero_to_one(self) -> bool:
        if normalize := getattr(self._given, "normalize", None):
            return bool(normalize(0.0) == -1)
        return bool(self._model.options.get("auto_normalize", True))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        loss: Tensor = model((batch.images + 1) / 2 if self._takes_zero_to_one else batch.images)
        return loss

    def sample(self, model: Any, inputs: SampleInputs) -> Tensor:
        modules = {sys.modules[kind.__module__] for kind in type(model).__mro__}
        with contextlib.ExitStack() as quiet:  # its progress bars have no switch
            for module in modules:
                if hasattr(module, "tqdm"):
                    quiet.enter_context(mock.patch.object(module, "tqdm", lambda steps, **_: steps))
            images: Tensor = model.sample(batch_size=len(inputs.seeds))
        return images * 2 - 1 if self._takes_zero_to_one else images
