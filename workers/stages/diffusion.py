"""The built-in stage: a text-conditioned diffusion model, as a base stage or as an upsampler.

It joins four parts: a backbone (the network), an objective (the noising and the target), a sampler and conditioning.
"""

import functools
import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from schemas.config.model_base import BackboneConfig
from schemas.config.models import OBJECTIVES, Inherited, backbone_config
from schemas.config.stage import SamplingConfig, StageConfig
from schemas.errors import UsageError
from workers.data.batches import Batch
from workers.diffusion import samplers
from workers.diffusion.conditioning import enlarge, random_crops, upsampler_condition, with_guidance
from workers.diffusion.objective import Objective, as_levels, gaussian_noise
from workers.models.backbone import Backbone, Condition
from workers.runtime.keyed_random import derive, uniform
from workers.stages.base import SampleInputs, Stage

_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15


class DiffusionStage(Stage):
    """Trains a backbone to denoise images. A subclass keeps its defaults, its checks and its export."""

    drops_captions = True
    builds_empty = True
    fixed_keys = ("image_size", "model.options.head_dim", "model.options.self_attention")

    def __init__(self, **model: Any) -> None:
        """Takes the keys of a built-in `model` section, such as `preset` or `dims`."""
        self._model = backbone_config(model)

    def inherited(self) -> Inherited:
        def inherits(method: str) -> bool:
            return getattr(type(self), method) is getattr(DiffusionStage, method)

        same_loss = inherits("loss") and inherits("updates")
        return Inherited(model=self._model, same_network=inherits("build"), same_loss=same_loss)

    @functools.cached_property
    def config(self) -> StageConfig:
        return self.context.config

    @functools.cached_property
    def backbone(self) -> Backbone:
        settings = self.config.model.backbone or self._model.resolved(self.config)
        backbone: Backbone = pkgutil.resolve_name(settings.backbone_class)(settings, self.context.example)
        return backbone

    @functools.cached_property
    def objective(self) -> Objective:
        settings = self.config.diffusion
        objective: Objective = pkgutil.resolve_name(OBJECTIVES[settings.objective])(settings, self.context.example)
        return objective

    def build(self) -> nn.Module:
        return self.backbone.build(gradient_checkpointing=self.config.gradient_checkpointing)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Returns each example's loss, `[B]`, at a noise level that follows from its position in training."""
        levels = self.objective.training_levels(self._evenly_spread(batch.positions))
        errors, _ = self._errors(model, batch, levels, self._partly_redrawn(batch))
        return self.objective.weighted(errors, levels)

    def denoising_errors(self, model: nn.Module, batch: Batch, timesteps: Sequence[int]) -> tuple[Tensor, Tensor]:
        errors, target = self._errors(model, batch, as_levels(timesteps), batch.low_resolution)
        return errors, target.square().mean(dim=(1, 2, 3))

    def _errors(self, model: nn.Module, batch: Batch, levels: Tensor, low: Tensor | None) -> tuple[Tensor, Tensor]:
        """Noises the images and runs the network. Returns each example's mean squared error, and the target."""
        generators = [torch.Generator(batch.images.device).manual_seed(seed) for seed in batch.seeds]
        images = random_crops(batch.images, self.config.crop_size, batch.seeds)
        condition = Condition(batch.text)
        if low is not None:
            enlarged = random_crops(enlarge(low, batch.images.shape[2:]), self.config.crop_size, batch.seeds)
            timesteps = [derive(seed, "level") % (self.config.diffusion.max_noise_level + 1) for seed in batch.seeds]
            condition = upsampler_condition(self.objective, batch.text, enlarged, timesteps, generators)

        noise = gaussian_noise(images.shape[1:], generators)
        noisy = self.objective.add_noise(images, noise, levels)
        target = self.objective.target(images, noise, levels)
        self.backbone.seed_dropout(model, batch.seeds)
        output = self.backbone.predict(model, noisy, levels, condition)
        return (output - target).square().mean(dim=(1, 2, 3)), target

    def _evenly_spread(self, positions: range) -> Tensor:
        """Returns numbers in [0, 1) from a low-discrepancy sequence, so that any batch covers the levels evenly."""
        offset = derive(self.context.cascade.seed, self.config.name, "timesteps")
        bits = [(offset + position * _GOLDEN_RATIO_64) % 2**64 >> 11 for position in positions]
        return torch.tensor(bits, dtype=torch.float64) / 2**53

    def _partly_redrawn(self, batch: Batch) -> Tensor | None:
        """Returns an upsampler's inputs. The stage before it redraws some, so that they have its samples' flaws."""
        settings = self.config.diffusion
        rows = [row for row, seed in enumerate(batch.seeds) if uniform(seed, "redraw") < settings.redraw_share]
        if batch.low_resolution is None or not rows:
            return batch.low_resolution
        source = self.context.needs[self.config.upsamples or ""]
        if not isinstance(source.stage, DiffusionStage):
            raise UsageError(
                f"stages.{self.config.name}.diffusion.redraw_share: '{self.config.upsamples}' is not a "
                "`DiffusionStage`, and cannot denoise. Set it to 0."
            )
        seeds = [derive(batch.seeds[row], "redraw") for row in rows]
        timesteps = [1 + derive(seed, "level") % settings.redraw_level for seed in seeds]
        text = None if batch.text is None else batch.text[rows]
        low = batch.low_resolution.clone()
        low[rows] = source.stage.redraw(source.model, low[rows], text, seeds, timesteps, settings.redraw_steps)
        return low

    @torch.no_grad()
    def redraw(
        self, model: nn.Module, images: Tensor, text: Tensor | None, seeds: list[int], timesteps: list[int], steps: int
    ) -> Tensor:
        """Noises each image to its timestep, and denoises it again in `steps` unguided steps."""
        generators = [torch.Generator(images.device).manual_seed(seed) for seed in seeds]
        low = None
        if size := self.context.example.low_resolution:
            low = functional.interpolate(images, size, mode="bilinear", antialias=True)
        condition = self._sampling_condition(text, low, self.config.sampling, generators)
        predict = functools.partial(self.backbone.predict, model, condition=condition)
        levels = (as_levels([timestep * left // steps for timestep in timesteps]) for left in range(steps, 0, -1))
        return samplers.ddim(self.objective, predict, images, gaussian_noise(images.shape[1:], generators), levels)

    def sample(self, model: nn.Module, inputs: SampleInputs) -> Tensor:
        # The noise is drawn on the CPU, so that a seed means the same on any device.
        generators = [torch.Generator().manual_seed(seed) for seed in inputs.seeds]
        noise = gaussian_noise(self.context.example.shape, generators).to(next(model.parameters()).device)
        condition = self._sampling_condition(inputs.text, inputs.low_resolution, inputs.settings, generators)
        guidance = inputs.settings.guidance if self.config.diffusion.caption_dropout else 1
        predict = with_guidance(functools.partial(self.backbone.predict, model), condition, inputs.empty_text, guidance)
        return samplers.sample(self.objective, predict, noise, inputs.settings, generators)

    def _sampling_condition(
        self, text: Tensor | None, low: Tensor | None, settings: SamplingConfig, generators: Sequence[torch.Generator]
    ) -> Condition:
        if low is None:
            return Condition(text)
        timestep = min(settings.noise_level, self.config.diffusion.max_noise_level)
        enlarged = enlarge(low, self.context.example.shape[1:])
        return upsampler_condition(self.objective, text, enlarged, [timestep] * len(low), generators)

    def example_loss(self, model: nn.Module) -> Tensor:
        # `loss` itself draws from generators, which a tensor without memory cannot.
        batch = Batch.blank(self.context.example).to(next(model.parameters()).device)
        images = random_crops(batch.images, self.config.crop_size, batch.seeds)
        condition = Condition(batch.text)
        if batch.low_resolution is not None:
            condition = replace(condition, image=images, image_levels=as_levels([0]))
        return self.backbone.predict(model, images, as_levels([0]), condition).mean()

    def export_pipeline(self, model: nn.Module, text_encoder: tuple[Any, Any] | None, folder: Path) -> None:
        if (scheduler := self.objective.scheduler(self.config.sampling)) is None:
            raise UsageError(
                f"--format: diffusers has no scheduler for the objective of '{self.config.name}'. Use safetensors."
            )
        pipeline = self.backbone.pipeline(model, text_encoder, scheduler, self.objective.noising_scheduler())
        pipeline.save_pretrained(folder, max_shard_size="1000GB")  # `init_from` reads a single file


def diffusion_stage(model: BackboneConfig, key: str) -> DiffusionStage:
    return DiffusionStage(**model.model_dump())
