"""The built-in stage: a text-conditioned diffusion model, as a base or as an upsampler."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler
from torch import Tensor, nn
from torch.nn import functional

from schemas.records import Start
from schemas.stage import TIMESTEPS, SamplingConfig
from workers.data.batches import Batch
from workers.models.unet import ExampleDropout, build_unet
from workers.randomness import derive

_BETAS = {"cosine": "squaredcos_cap_v2", "linear": "linear"}
_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15


def to_unit_range(pixels: Tensor) -> Tensor:
    """From uint8 with channels last to [-1, 1] with channels second."""
    return pixels.permute(0, 3, 1, 2).float() / 127.5 - 1


def to_pixels(images: Tensor) -> Tensor:
    return ((images.clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8).permute(0, 2, 3, 1)


def _noise(shape: Sequence[int], generators: Sequence[torch.Generator]) -> Tensor:
    return torch.stack([torch.randn(tuple(shape), generator=g, device=g.device) for g in generators])


class DiffusionStage:
    def __init__(self, start: Start, name: str) -> None:
        self.config = start.config.stage(name)
        self._channels = start.config.data.channels
        self._text_dim = start.encoder.dim if start.encoder else None
        self._timestep_offset = derive(start.config.seed, name, "timesteps")
        self._schedule = {
            "num_train_timesteps": TIMESTEPS,
            "beta_schedule": _BETAS[self.config.diffusion.schedule],
            "prediction_type": "v_prediction" if self.config.diffusion.prediction == "v" else "epsilon",
        }
        self.noiser = DDPMScheduler(**self._schedule)

    def build(self) -> nn.Module:
        unet: Any = build_unet(self.config, self._channels, self._text_dim)
        if self.config.gradient_checkpointing:
            unet.enable_gradient_checkpointing()
        module: nn.Module = unet.to(memory_format=torch.channels_last)
        return module

    def losses(self, unet: nn.Module, batch: Batch) -> Tensor:
        """One loss for each example."""
        timesteps = torch.tensor([self._timestep(position) for position in batch.positions], device=batch.images.device)
        losses = self._errors(unet, batch, timesteps)[0]
        if gamma := self.config.diffusion.min_snr_gamma:  # Hang et al. 2023, Min-SNR-gamma
            signal = self.noiser.alphas_cumprod.to(timesteps.device)[timesteps]
            snr = signal / (1 - signal)
            losses = losses * snr.clamp(max=gamma) / (snr + 1 if self.config.diffusion.prediction == "v" else snr)
        return losses

    @torch.no_grad()
    def validation_losses(self, unet: nn.Module, batch: Batch, timesteps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Each example's unweighted loss, and that of an output of zeros."""
        errors, target = self._errors(unet, batch, torch.tensor(timesteps, device=batch.images.device))
        return errors, target.square().mean(dim=(1, 2, 3))

    def _errors(self, unet: nn.Module, batch: Batch, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        images = to_unit_range(batch.images)
        device = images.device
        generators = [torch.Generator(device).manual_seed(seed) for seed in batch.seeds]
        if self.config.model.dropout:
            for module in unet.modules():
                if isinstance(module, ExampleDropout):
                    module.seeds = batch.seeds

        condition = levels = None
        if batch.low_resolution is not None:
            condition = self._enlarged(to_unit_range(batch.low_resolution))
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

    @torch.no_grad()
    def sample(
        self,
        unet: nn.Module,
        settings: SamplingConfig,
        seeds: list[int],
        text: Tensor | None,
        empty_text: Tensor | None,
        low_resolution: Tensor | None,
    ) -> Tensor:
        """An image in [-1, 1] for each seed. Noise is drawn on the CPU, so a seed means the same anywhere."""
        device = next(unet.parameters()).device
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        shape = (self._channels, self.config.image_size, self.config.image_size)
        images = _noise(shape, generators).to(device)

        condition = levels = None
        if low_resolution is not None:
            level = min(settings.noise_level, self.config.diffusion.max_noise_level)
            levels = torch.full((len(seeds),), level, device=device)
            enlarged = self._enlarged(low_resolution.to(device))
            condition = self.noiser.add_noise(enlarged, _noise(shape, generators).to(device), levels)

        guided = settings.guidance != 1 and self.config.diffusion.caption_dropout > 0 and text is not None
        if guided and text is not None and empty_text is not None:
            text = torch.cat([empty_text.expand_as(text), text])
            condition, levels = (None if t is None else torch.cat([t, t]) for t in (condition, levels))
        text = None if text is None else text.to(device)

        scheduler = self.scheduler(settings)
        scheduler.set_timesteps(settings.steps)
        for timestep in scheduler.timesteps:
            inputs = torch.cat([images, images]) if guided else images
            prediction = _predict(unet, inputs, timestep, text, condition, levels)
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
            # The cosine schedule's last timesteps hold almost no signal, and destabilise the solver.
            lambda_min_clipped=-5.1,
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
