"""The built-in stage: a text-conditioned diffusion model, as a base stage or as an upsampler.

It joins four parts: a backbone (the network), an objective (the noising and the target), a sampler and conditioning.
With an `autoencoder`, all of them work on latents in place of images.
"""

import functools
import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from schemas.config.diffusion import TIMESTEPS, SamplingConfig
from schemas.config.model_base import BackboneConfig
from schemas.config.models import OBJECTIVES, Inherited, backbone_config
from schemas.config.shapes import scaled
from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from workers.data.batches import Batch
from workers.diffusion import samplers
from workers.diffusion.conditioning import with_guidance, with_noised_image
from workers.diffusion.crops import BatchCrops, enlarged_input
from workers.diffusion.ddpm import DDPM
from workers.diffusion.noise import CounterNoise, GeneratorNoise, Noise
from workers.diffusion.objective import Objective, as_levels
from workers.diffusion.stock import StockDDPM
from workers.encoders.padding import without_zeros
from workers.models.backbone import Backbone, Condition, with_weights
from workers.runtime.global_rng import HOST
from workers.runtime.keyed_random import derive, uniform
from workers.runtime.transfer import copy_to
from workers.stages.base import InitImage, SampleInputs, Stage
from workers.stages.frozen_parameters import mark_as_pretrained
from workers.stages.pipelines import write_pipeline, write_stock_pipeline
from workers.standalone.sampling import Residual, enlarge, sampling_timesteps

if TYPE_CHECKING:
    from workers.encoders.autoencoder import Autoencoder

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
        backbone: Backbone = pkgutil.resolve_name(settings.backbone_class)(settings, self.context.example.denoised)
        return backbone

    @functools.cached_property
    def objective(self) -> Objective:
        settings = self.config.diffusion
        if stock := self.config.model.stock_pipeline:
            return StockDDPM(settings, self.context.example, stock.scheduler)
        objective: Objective = pkgutil.resolve_name(OBJECTIVES[settings.objective])(settings, self.context.example)
        return objective

    @functools.cached_property
    def _input_objective(self) -> Objective:
        """What noises an upsampler's input. A pretrained upscaler has a schedule of its own for that."""
        stock = self.config.model.stock_pipeline
        return (
            StockDDPM(self.config.diffusion, self.context.example, stock.noising_scheduler) if stock else self.objective
        )

    @functools.cached_property
    def autoencoder(self) -> "Autoencoder | None":
        if self.config.autoencoder is None:
            return None
        from workers.encoders.autoencoder import Autoencoder

        return Autoencoder(self.config.autoencoder)

    @property
    def _has_if_pipeline(self) -> bool:
        return not self.config.autoencoder and bool(self.backbone.config.suits_if_pipeline(self.config.diffusion))

    @property
    def _is_x4_upscaler(self) -> bool:
        """Its input is not enlarged, since that already has the size of its latents."""
        stock = self.config.model.stock_pipeline
        return stock is not None and stock.family == "x4-upscaler"

    @property
    def _ddpm(self) -> DDPM:
        """The objective of a stage that samples by a scheduler of diffusers."""
        assert isinstance(self.objective, DDPM)
        return self.objective

    def build(self) -> nn.Module:
        model = self.backbone.build(gradient_checkpointing=self.config.gradient_checkpointing)
        if (pretrained := self.config.model.pretrained_model) and pretrained.pipeline:
            if pretrained.pipeline.built_in:
                from workers.models.pretrained import load_exported_weights

                load_exported_weights(model, pretrained.pipeline)
            mark_as_pretrained(model)
        return model

    def compiled_modules(self, model: Any) -> Iterable[nn.Module]:
        return self.backbone.repeated_blocks(model) or super().compiled_modules(model)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Returns each example's loss, `[B]`, at a noise level that follows from its position in training."""
        levels = self.objective.training_levels(self._evenly_spread(batch.positions))
        errors, _, _ = self._errors(model, batch, levels, self._partly_redrawn(batch))
        return self.objective.weighted(errors, levels)

    def validation_timesteps(self, quantiles: Sequence[float]) -> list[int]:
        levels = self.objective.training_levels(torch.tensor(quantiles, dtype=torch.float64))
        return [min(round(level * TIMESTEPS), TIMESTEPS - 1) for level in levels.tolist()]

    def denoising_errors(self, model: nn.Module, batch: Batch, timesteps: Sequence[int]) -> tuple[Tensor, Tensor]:
        levels = as_levels(timesteps)
        errors, clean, noise = self._errors(model, batch, levels, batch.low_resolution)
        return errors, self.objective.untrained_errors(clean, noise, levels)

    def _errors(self, model: nn.Module, batch: Batch, levels: Tensor, low: Tensor | None) -> tuple[Tensor, ...]:
        """Noises the images and runs the network. Returns each example's error, what was noised, and the noise."""
        # Stored validation scores are compared with new ones, so validation's noise must stay as it is.
        draw = (CounterNoise if model.training else GeneratorNoise)(batch.seeds, batch.images.device)
        crops = BatchCrops(batch, self.config)
        if self.autoencoder:
            moments = self.autoencoder.moments(batch.images) if batch.latents is None else batch.latents.float()
            mean, deviation = crops.of(moments).chunk(2, dim=1)
            images = mean + deviation * draw(mean.shape[1:])
        else:
            images = crops.images()
        condition = self._text_condition(batch.text, batch.caption_mask)
        if low is not None:
            enlarged = crops.of(low) if self._is_x4_upscaler else self._encoded(crops.enlarged(low))
            timesteps = [derive(seed, "level") % (self.config.diffusion.max_noise_level + 1) for seed in batch.seeds]
            condition = with_noised_image(condition, self._input_objective, enlarged, timesteps, draw)
            images = self._residual(enlarged).of(images)

        noise = draw(images.shape[1:])
        noisy = self.objective.add_noise(images, noise, levels)
        target = self.objective.target(images, noise, levels)
        output = self.backbone.predict(model, noisy, levels, condition)[:, : target.shape[1]]  # without a variance
        return self.objective.errors(output - target, levels), images, noise

    def _text_condition(self, text: Tensor | None, caption_mask: Tensor | None) -> Condition:
        if text is None or not self.backbone.config.masks_text:
            return Condition(text)
        return Condition(text, text_mask=without_zeros(caption_mask, text))

    def _encoded(self, images: Tensor) -> Tensor:
        return self.autoencoder.encode(images) if self.autoencoder else images

    def _residual(self, enlarged: Tensor | None = None) -> Residual:
        scale = self.config.diffusion.residual_scale
        if enlarged is None or not scale:
            return Residual(is_bounded=self.autoencoder is None)
        return Residual(enlarged, scale, is_bounded=self.autoencoder is None)

    def _evenly_spread(self, positions: range) -> Tensor:
        """Returns numbers in [0, 1) from a low-discrepancy sequence, so that any batch covers the levels evenly."""
        offset = derive(self.context.cascade.seed, self.config.name, "timesteps")
        bits = [(offset + position * _GOLDEN_RATIO_64) % 2**64 >> 11 for position in positions]
        return torch.tensor(bits, dtype=torch.float64) / 2**53

    def _partly_redrawn(self, batch: Batch) -> Tensor | None:
        """Returns an upsampler's inputs. The stage before it redraws some, so that they have its samples' flaws."""
        settings = self.config.diffusion
        if batch.low_resolution is None or not settings.redraw_share:
            return batch.low_resolution
        rows = [row for row, seed in enumerate(batch.seeds) if uniform(seed, "redraw") < settings.redraw_share]
        if not rows:
            return batch.low_resolution
        source = self.context.needs[self.config.upsamples or ""]
        if not isinstance(source.stage, DiffusionStage):
            raise UsageError(
                f"stages.{self.config.name}.diffusion.redraw_share: '{self.config.upsamples}' is not a "
                "`DiffusionStage`, and cannot denoise. Set it to 0."
            )
        seeds = [derive(batch.seeds[row], "redraw") for row in rows]
        timesteps = [1 + derive(seed, "level") % settings.redraw_level for seed in seeds]
        low = batch.low_resolution.clone()
        index = copy_to(torch.tensor(rows), low.device)  # indexing with the list would wait for the device
        text, mask = (None if each is None else each[index] for each in (batch.text, batch.caption_mask))
        low[index] = source.stage.redraw(source.model, low[index], text, seeds, timesteps, settings.redraw_steps, mask)
        return low

    @torch.no_grad()
    def redraw(
        self,
        model: nn.Module,
        images: Tensor,
        text: Tensor | None,
        seeds: list[int],
        timesteps: list[int],
        steps: int,
        caption_mask: Tensor | None = None,
    ) -> Tensor:
        """Noises each image to its timestep, and denoises it again in `steps` unguided steps."""
        draw = CounterNoise(seeds, images.device)
        condition, residual = self._text_condition(text, caption_mask), Residual()
        if self.config.is_upsampler:
            size = scaled((images.shape[2], images.shape[3]), 1 / self.context.cascade.scale_of(self.config.name))
            low = functional.interpolate(images, size, mode="bilinear", antialias=True)
            condition, residual = self._with_input(condition, low, images.shape[2:], self.config.sampling, draw)
        predict = functools.partial(self.backbone.predict, model, condition=condition)
        levels = (as_levels([timestep * left // steps for timestep in timesteps]) for left in range(steps, 0, -1))
        return samplers.redraw(self.objective, predict, images, draw(images.shape[1:]), residual, levels)

    def sample(self, model: nn.Module, inputs: SampleInputs) -> Tensor:
        settings, device = inputs.settings, next(model.parameters()).device
        size = inputs.size or self.config.shape
        shape = (self.context.example.denoised.channels, *(side // self.config.latent_factor for side in size))
        # The noise is drawn on the CPU, so that a seed means the same on any device.
        seeded = GeneratorNoise(inputs.seeds, HOST)
        draw = inputs.noise or seeded
        noise = None if self._is_x4_upscaler else draw(shape)  # its pipeline noises the input first
        condition = self._prompt_condition(inputs.prompts, inputs.text)
        residual = self._residual()
        if inputs.low_resolution is not None:
            condition, residual = self._with_input(condition, inputs.low_resolution, size, settings, draw)
        noise = (draw(shape) if noise is None else noise).to(device)

        predict = self._guided(model, condition, inputs)
        edit = self._edit(inputs.init, inputs.low_resolution) if inputs.init else None
        if self._has_if_pipeline or self.config.model.stock_pipeline:
            scheduler = self._ddpm.scheduler(settings)
            if self._has_if_pipeline:
                scheduler.set_timesteps(timesteps=sampling_timesteps(settings.steps))
            else:
                scheduler.set_timesteps(settings.steps)
            drawn = samplers.sample_by_scheduler(scheduler, predict, noise, seeded.generators, edit)
        else:
            drawn = samplers.sample(self.objective, predict, noise, residual, settings, draw, edit)
        images = (self.autoencoder.decode(drawn) if self.autoencoder else drawn).clamp(-1, 1)
        if inputs.init and inputs.init.mask is not None:  # what stays is taken from the pixels, and not from latents
            return inputs.init.image.lerp(images, inputs.init.mask)
        return images

    def _prompt_condition(self, prompts: Sequence[str], text: Tensor | None) -> Condition:
        if text is None or not self.backbone.config.masks_text:
            return Condition(text)
        return Condition(text, text_mask=self.context.text_mask(prompts, text))

    def _guided(self, model: nn.Module, condition: Condition, inputs: SampleInputs) -> samplers.Predict:
        empty = None
        if inputs.text is not None and inputs.empty_text is not None and self.config.knows_the_empty_prompt:
            prompts = [inputs.negative_prompt] * len(inputs.text)
            negative = self._prompt_condition(prompts, inputs.empty_text.expand_as(inputs.text))
            empty = replace(condition, text=negative.text, text_mask=negative.text_mask)
        early = self.context.guide() if inputs.settings.autoguidance != 1 else None
        guide = None if early is None else functools.partial(self.backbone.predict, early)
        return with_guidance(functools.partial(self.backbone.predict, model), condition, empty, guide, inputs.settings)

    def _with_input(
        self, condition: Condition, low: Tensor, size: Sequence[int], settings: SamplingConfig, draw: Noise
    ) -> tuple[Condition, Residual]:
        """Adds an upsampler's input to the condition, as sampling has it. Also returns what the network then draws."""
        timesteps = [min(settings.noise_level, self.config.diffusion.max_noise_level)] * len(low)
        if not self._is_x4_upscaler:
            low = self._encoded(enlarged_input(low, size, align_corners=self.config.aligns_corners))
        return with_noised_image(condition, self._input_objective, low, timesteps, draw), self._residual(low)

    def _edit(self, init: InitImage, low: Tensor | None) -> samplers.Edit:
        images = init.image
        if low is not None:  # the picture's detail, on top of what the stage before has made of it
            coarse = functional.interpolate(images, low.shape[2:], mode="bicubic", antialias=True)
            images = (images + enlarge(low - coarse, images.shape[2:])).clamp(-1, 1)
            images = images if init.mask is None else init.image.lerp(images, init.mask)
        mask = None if init.mask is None else functional.max_pool2d(init.mask, self.config.latent_factor)
        return samplers.Edit(self._encoded(images), init.strength, mask)

    def example_loss(self, model: nn.Module) -> Tensor:
        # `loss` itself may draw from generators, which a tensor without memory cannot.
        batch = Batch.blank(self.context.example).to(next(model.parameters()).device)
        crop = self.config.crop_size and self.config.crop_size // self.config.latent_factor
        images = batch.images.new_zeros(1, *self.context.example.denoised.shape)[..., :crop, :crop]
        condition = self._text_condition(batch.text, None)
        if batch.low_resolution is not None:
            condition = replace(
                condition, image=images[:, : 3 if self._is_x4_upscaler else None], image_levels=as_levels([0])
            )
        return self.backbone.predict(model, images, as_levels([0]), condition).mean()

    def export_pipeline(self, model: nn.Module, text_encoder: tuple[Any, Any] | None, folder: Path) -> None:
        if not self.objective.has_pipeline:
            raise UsageError(
                f"--format: diffusers has no pipeline for the objective of '{self.config.name}'. Use safetensors."
            )
        if stock := self.config.model.stock_pipeline:
            write_stock_pipeline(stock, model, self._ddpm.scheduler(self.config.sampling), folder)
            return
        if self._has_if_pipeline:
            schedulers = self._ddpm.scheduler(self.config.sampling), self._ddpm.noising_scheduler()
            pipeline = self.backbone.if_pipeline(model, text_encoder, *schedulers)
            pipeline.save_pretrained(folder, max_shard_size="1000GB")  # `init_from` reads a single file
            return
        networks = {
            "denoiser": model,
            "guide": self.context.guide() if self.config.sampling.autoguidance != 1 else None,
        }
        components = dict(zip(("tokenizer", "text_encoder"), text_encoder or (None, None), strict=True))
        components["vae"] = self.autoencoder.model.cpu() if self.autoencoder else None
        for name, network in networks.items():
            components[name] = (
                None if network is None else with_weights(self.backbone.blank_network(), network.state_dict())
            )
        write_pipeline(components, self.context, folder, masks_text=self.backbone.config.masks_text)


def diffusion_stage(model: BackboneConfig, key: str) -> DiffusionStage:
    return DiffusionStage(**model.model_dump())
