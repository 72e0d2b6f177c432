"""The built-in stage: a text-conditioned diffusion model, as a base or as an upsampler."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler
from torch import Tensor, nn
from torch.nn import functional

from schemas.config.stage import TIMESTEPS, SamplingConfig, StageConfig
from schemas.config.unet import UNetConfig
from schemas.errors import UsageError
from workers.data.batches import Batch
from workers.diffusion.samplers import sampling_timesteps
from workers.models.unet import ExampleDropout, build_unet
from workers.runtime.keyed_random import derive, uniform
from workers.stages.base import SampleInputs, Stage

_BETAS = {"cosine": "squaredcos_cap_v2", "linear": "linear"}
_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15


def _noise(shape: Sequence[int], generators: Sequence[torch.Generator]) -> Tensor:
    return torch.stack([torch.randn(tuple(shape), generator=g, device=g.device) for g in generators])


class DiffusionStage(Stage):
    drops_captions = True
    builds_empty = True
    fixed_keys = ("image_size", "model.options.head_dim", "model.options.self_attention")

    def __init__(self, **shape: Any) -> None:
        """Takes the keys of `model`."""
        self._shape = UNetConfig(**shape)

    @functools.cached_property
    def config(self) -> StageConfig:
        config = self.context.config
        return config.model_copy(update={"model": self._shape.filled(config.image_size)})

    @functools.cached_property
    def _schedule(self) -> dict[str, Any]:
        return {
            "num_train_timesteps": TIMESTEPS,
            "beta_schedule": _BETAS[self.config.diffusion.schedule],
            "prediction_type": "v_prediction" if self.config.diffusion.prediction == "v" else "epsilon",
        }

    @functools.cached_property
    def noiser(self) -> Any:
        return DDPMScheduler(**self._schedule)

    @functools.cached_property
    def _timestep_offset(self) -> int:
        return derive(self.context.cascade.seed, self.config.name, "timesteps")

    def build(self) -> nn.Module:
        unet: Any = build_unet(self.config, self.context.cascade.data.channels, self.context.text_dim)
        if self.config.gradient_checkpointing:
            unet.enable_gradient_checkpointing()
        module: nn.Module = unet.to(memory_format=torch.channels_last)
        return module

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        timesteps = torch.tensor([self._timestep(position) for position in batch.positions], device=batch.images.device)
        losses = self._errors(model, batch, timesteps, self._inputs(batch))[0]
        if gamma := self.config.diffusion.min_snr_gamma:  # Hang et al. 2023, Min-SNR-gamma
            signal = self.noiser.alphas_cumprod.to(timesteps.device)[timesteps]
            snr = signal / (1 - signal)
            losses = losses * snr.clamp(max=gamma) / (snr + 1 if self.config.diffusion.prediction == "v" else snr)
        return losses

    def denoising_errors(self, model: nn.Module, batch: Batch, timesteps: Sequence[int]) -> tuple[Tensor, Tensor]:
        levels = torch.tensor(timesteps, device=batch.images.device)
        errors, target = self._errors(model, batch, levels, batch.low_resolution)
        return errors, target.square().mean(dim=(1, 2, 3))

    def _inputs(self, batch: Batch) -> Tensor | None:
        """An upsampler's, of which the stage before it redraws some, so that they have the faults of its samples."""
        settings, low = self.config.diffusion, batch.low_resolution
        places = [place for place, seed in enumerate(batch.seeds) if uniform(seed, "redraw") < settings.redraw_share]
        if low is None or not places:
            return low
        source = self.context.needs[self.config.upsamples or ""]
        if not isinstance(source.stage, DiffusionStage):
            raise UsageError(
                f"stages.{self.config.name}.diffusion.redraw_share: '{self.config.upsamples}' is not a "
                "`DiffusionStage`, and cannot denoise. Set it to 0."
            )
        seeds = [derive(batch.seeds[place], "redraw") for place in places]
        levels = [1 + derive(seed, "level") % settings.redraw_level for seed in seeds]
        text, low = None if batch.text is None else batch.text[places], low.clone()
        low[places] = source.stage.redraw(source.model, low[places], text, seeds, levels, settings.redraw_steps)
        return low

    @torch.no_grad()
    def redraw(
        self, model: nn.Module, images: Tensor, text: Tensor | None, seeds: list[int], levels: list[int], steps: int
    ) -> Tensor:
        """Noises each image to its level, and denoises it by unguided DDIM (Song et al. 2021, eq. 12)."""
        device, shape = images.device, images.shape[1:]
        generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        condition = condition_levels = None
        if self.config.upsamples:
            size = self.context.cascade.stage(self.config.upsamples).image_size
            smaller = functional.interpolate(images, size, mode="bilinear", antialias=True)
            condition, condition_levels = self._condition(smaller, self.config.sampling, generators)
        noise, signals = _noise(shape, generators), self.noiser.alphas_cumprod.to(device)
        for left in range(steps, 0, -1):
            timesteps = torch.tensor([level * left // steps for level in levels], device=device)
            alpha, sigma = (share.sqrt().view(-1, 1, 1, 1) for share in (signals[timesteps], 1 - signals[timesteps]))
            noisy = alpha * images + sigma * noise
            output = _predict(model, noisy, timesteps, text, condition, condition_levels)
            predicts_v = self.config.diffusion.prediction == "v"
            images = (alpha * noisy - sigma * output if predicts_v else (noisy - sigma * output) / alpha).clamp(-1, 1)
            noise = (noisy - alpha * images) / sigma
        return images

    def _errors(self, unet: nn.Module, batch: Batch, timesteps: Tensor, low: Tensor | None) -> tuple[Tensor, Tensor]:
        images, device = batch.images, batch.images.device
        generators = [torch.Generator(device).manual_seed(seed) for seed in batch.seeds]
        if self.config.unet.dropout:
            for module in unet.modules():
                if isinstance(module, ExampleDropout):
                    module.seeds = batch.seeds

        condition = levels = None
        if low is not None:
            condition = self._enlarged(low)
            images, condition = self._cropped(images, batch.seeds), self._cropped(condition, batch.seeds)
            choices = self.config.diffusion.max_noise_level + 1
            levels = torch.tensor([derive(seed, "level") % choices for seed in batch.seeds], device=device)
            condition = self.noiser.add_noise(condition, _noise(images.shape[1:], generators), levels)

        noise = _noise(images.shape[1:], generators)
        noisy = self.noiser.add_noise(images, noise, timesteps)
        predicts_v = self.config.diffusion.prediction == "v"
        target = self.noiser.get_velocity(images, noise, timesteps) if predicts_v else noise
        prediction = _predict(unet, noisy, timesteps, batch.text, condition, levels)
        return (prediction - target).square().mean(dim=(1, 2, 3)), target

    def _timestep(self, position: int) -> int:
        # A low-discrepancy sequence: any run of positions covers the noise levels evenly.
        return (self._timestep_offset + position * _GOLDEN_RATIO_64) % 2**64 * TIMESTEPS >> 64

    def _enlarged(self, images: Tensor) -> Tensor:
        return functional.interpolate(images, self.config.image_size, mode="bilinear", align_corners=True)

    def _cropped(self, images: Tensor, seeds: list[int]) -> Tensor:
        if not (size := self.config.crop_size):
            return images
        places = self.config.image_size - size + 1
        corners = [(derive(seed, "top") % places, derive(seed, "left") % places) for seed in seeds]
        return torch.stack([images[i, :, y : y + size, x : x + size] for i, (y, x) in enumerate(corners)])

    def _condition(
        self, low_resolution: Tensor, settings: SamplingConfig, generators: Sequence[torch.Generator]
    ) -> tuple[Tensor, Tensor]:
        """An upsampler's input as it samples from it, and its noise levels."""
        enlarged = self._enlarged(low_resolution)
        level = min(settings.noise_level, self.config.diffusion.max_noise_level)
        levels = torch.full((len(enlarged),), level, device=enlarged.device)
        noise = _noise(enlarged.shape[1:], generators).to(enlarged.device)
        return self.noiser.add_noise(enlarged, noise, levels), levels

    def sample(self, model: nn.Module, inputs: SampleInputs) -> Tensor:
        """Noise is drawn on the CPU, so a seed means the same anywhere."""
        settings, text, empty_text = inputs.settings, inputs.text, inputs.empty_text
        generators = [torch.Generator().manual_seed(seed) for seed in inputs.seeds]
        shape = (self.context.cascade.data.channels, self.config.image_size, self.config.image_size)
        images = _noise(shape, generators).to(next(model.parameters()).device)

        condition = levels = None
        if inputs.low_resolution is not None:
            condition, levels = self._condition(inputs.low_resolution, settings, generators)

        guided = settings.guidance != 1 and self.config.diffusion.caption_dropout > 0 and text is not None
        if guided and text is not None and empty_text is not None:
            text = torch.cat([empty_text.expand_as(text), text])
            condition, levels = (None if t is None else torch.cat([t, t]) for t in (condition, levels))

        scheduler = self.scheduler(settings)
        scheduler.set_timesteps(timesteps=sampling_timesteps(settings.steps))
        for timestep in scheduler.timesteps:
            noisy = torch.cat([images, images]) if guided else images
            prediction = _predict(model, noisy, timestep, text, condition, levels)
            if guided:
                unconditional, conditional = prediction.chunk(2)
                prediction = unconditional + settings.guidance * (conditional - unconditional)
            images = scheduler.step(prediction, timestep, images, generator=generators).prev_sample
        return images.clamp(-1, 1)

    def scheduler(self, settings: SamplingConfig) -> Any:
        options = self._schedule | {
            "thresholding": settings.thresholding,
            "dynamic_thresholding_ratio": 0.95,
            "sample_max_value": 1.5,
        }
        if settings.sampler == "ddpm":
            return DDPMScheduler(**options, clip_sample=False, timestep_spacing="trailing")
        return DPMSolverMultistepScheduler(
            **options,
            algorithm_type="sde-dpmsolver++" if settings.sampler == "dpm++sde" else "dpmsolver++",
            solver_order=1 if settings.sampler == "ddim" else 2,  # the first-order solver is DDIM
            lambda_min_clipped=-5.1,  # for an exported pipeline that is called without `timesteps`
        )


def _predict(
    unet: Any,
    noisy: Tensor,
    timesteps: Tensor,
    text: Tensor | None,
    condition: Tensor | None,
    levels: Tensor | None,
) -> Tensor:
    inputs = noisy if condition is None else torch.cat([noisy, condition], dim=1)
    # Without captions, the attention blocks get one constant token.
    context = noisy.new_zeros(len(noisy), 1, unet.config.cross_attention_dim) if text is None else text.float()
    inputs = inputs.contiguous(memory_format=torch.channels_last)
    prediction: Tensor = unet(inputs, timesteps.to(noisy.device), context, class_labels=levels).sample
    return prediction.float()
