"""A diffusers pipeline for one stage of a cascaded diffusion model."""

import inspect
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, DiffusionPipeline, ImagePipelineOutput
from diffusers.image_processor import VaeImageProcessor
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from .sampling import TIMESTEPS, Residual, enlarge, flow_levels, is_within, sampling_timesteps, shifted, solve

_SAMPLERS = ("dpm++", "dpm++sde", "ddim", "ddpm")


class CascadeStagePipeline(DiffusionPipeline):  # type: ignore[misc]
    """Draws images from prompts or, if the stage is an upsampler, enlarges them.

    `recipe` says how the denoiser was trained, and holds the defaults for sampling. `guide` is the denoiser from early
    in training, for autoguidance. With a `vae`, the denoiser works on its latents.
    """

    _optional_components = ["tokenizer", "text_encoder", "guide", "vae"]

    def __init__(
        self,
        denoiser: Any,
        tokenizer: Any,
        text_encoder: Any,
        guide: Any,
        vae: Any,
        recipe: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.register_modules(denoiser=denoiser, tokenizer=tokenizer, text_encoder=text_encoder, guide=guide, vae=vae)
        self.register_to_config(recipe=recipe)

    def save_config(self, save_directory: str | Path, **kwargs: Any) -> None:
        """Adds the code to what `save_pretrained` writes, since diffusers would only name its classes."""
        super().save_config(save_directory, **kwargs)
        folder = Path(save_directory)
        index = json.loads((folder / self.config_name).read_text())
        index["_class_name"] = ["pipeline", type(self).__name__]
        code = {folder / "pipeline.py": Path(__file__), folder / "sampling.py": Path(inspect.getfile(solve))}
        for name in ("denoiser", "guide"):
            if (network := getattr(self, name)) is not None and not type(network).__module__.startswith("diffusers."):
                source = Path(inspect.getfile(type(network).forward))
                index[name][0] = source.stem
                code[folder / name / source.name] = source
        for path, source in code.items():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(source.read_bytes())
        (folder / self.config_name).write_text(json.dumps(index, indent=1))

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | Sequence[str] | None = None,
        image: Any = None,
        *,
        negative_prompt: str = "",
        prompt_embeds: Tensor | None = None,
        num_images_per_prompt: int = 1,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        guidance_interval: Sequence[int] | None = None,
        autoguidance: float | None = None,
        noise_level: int | None = None,
        sampler: str | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        output_type: str = "pil",
    ) -> ImagePipelineOutput:
        """Returns the images as `.images`. Every setting that is left out has the value that suits this model.

        `image` is an upsampler's input: Pillow images, or a tensor `[B, C, h, w]` in [-1, 1] such as the output type
        `pt` gives. `prompt_embeds`, `[B, tokens, dim]` and padded with zeros, stand in for prompts.
        """
        recipe = self.config.recipe
        given = {
            "steps": num_inference_steps,
            "guidance": guidance_scale,
            "guidance_interval": guidance_interval,
            "autoguidance": autoguidance,
            "noise_level": noise_level,
            "sampler": sampler,
        }
        settings = recipe["sampling"] | {key: value for key, value in given.items() if value is not None}
        self._check(settings, has_image=image is not None, has_text=prompt is not None or prompt_embeds is not None)

        text, mask = self._encoded(prompt) if prompt_embeds is None else (prompt_embeds, prompt_embeds.ne(0).any(-1))
        low = None if image is None else self._as_tensor(image)
        count = max(len(text), 1 if low is None else len(low))
        text, mask = (_repeated(each, count, num_images_per_prompt) for each in (text, mask))
        size = recipe["image_size"]
        if low is not None:
            size = [round(side * size[0] / recipe["input_size"][0]) for side in low.shape[2:]]
        size = [height or size[0], width or size[1]]
        channels, factor = recipe["latents"] or (recipe["channels"], 1)
        shape = (count * num_images_per_prompt, channels, size[0] // factor, size[1] // factor)

        def new_noise() -> Tensor:
            noise: Tensor = randn_tensor(shape, generator, self.device, torch.float32)
            return noise

        noise = new_noise()
        residual = Residual(is_bounded=self.vae is None)
        extra_channels: list[Tensor] = []
        labels = None
        if low is not None:
            enlarged = self._as_latents(enlarge(_repeated(low, count, num_images_per_prompt), size))
            timestep = min(settings["noise_level"], recipe["max_noise_level"])
            alpha, sigma = self._alpha_and_sigma(timestep / TIMESTEPS)
            extra_channels = [alpha * enlarged + sigma * new_noise()]
            labels = noise.new_full(shape[:1], timestep)
            if recipe["residual_scale"]:
                residual = Residual(enlarged, recipe["residual_scale"], residual.is_bounded)
        is_guided = recipe["drops_captions"] and settings["guidance"] != 1
        empty = (
            [each.expand(len(noise), *each.shape[1:]) for each in self._encoded(negative_prompt)] if is_guided else []
        )

        def predict(model: Any, noisy: Tensor, level: float, text: Any, mask: Any) -> Tensor:
            output: Tensor = model(
                torch.cat([noisy, *extra_channels], 1).to(model.dtype),
                noisy.new_full(shape[:1], level * TIMESTEPS),
                text.to(noisy.device, model.dtype),
                class_labels=labels,
                encoder_attention_mask=mask.to(noisy.device) if recipe["masks_text"] else None,
            ).sample
            return output.float()

        def denoise(noisy: Tensor, level: float) -> Tensor:
            output = conditional = predict(self.denoiser, noisy, level, text, mask)
            if is_within(level, settings["guidance_interval"]):
                if is_guided:
                    unconditional = predict(self.denoiser, noisy, level, *empty)
                    output = output + (settings["guidance"] - 1) * (conditional - unconditional)
                if settings["autoguidance"] != 1:
                    early = predict(self.guide, noisy, level, text, mask)
                    output = output + (settings["autoguidance"] - 1) * (conditional - early)
            return residual.clipped(self._clean(output, noisy, level), dynamic=settings["thresholding"])

        levels = flow_levels(settings["steps"])
        if recipe["objective"] == "ddpm":
            levels = [timestep / TIMESTEPS for timestep in sampling_timesteps(settings["steps"])]
        drawn = solve(denoise, self._schedule, levels, settings["sampler"], noise, new_noise)
        images = self._as_images(residual.images(drawn))
        return ImagePipelineOutput(images if output_type == "pt" else self._processor.postprocess(images, output_type))

    def _check(self, settings: dict[str, Any], *, has_image: bool, has_text: bool) -> None:
        recipe = self.config.recipe
        if has_image != bool(recipe["input_size"]):
            raise ValueError(
                "This is a base stage, so leave out `image`." if has_image else "Give an `image` to enlarge."
            )
        if has_text and not recipe["text_shape"]:
            raise ValueError("This model was trained without captions, so leave out the prompt.")
        if settings["sampler"] not in _SAMPLERS:
            raise ValueError(f"There is no sampler '{settings['sampler']}'. Use one of {', '.join(_SAMPLERS)}.")
        if settings["steps"] < 1:
            raise ValueError(f"`num_inference_steps` should be 1 or more, not {settings['steps']}.")
        if settings["autoguidance"] != 1 and self.guide is None:
            raise ValueError(
                "This model was exported without an early checkpoint. Leave out `autoguidance`, or export a run that "
                "has `sampling.autoguidance` set."
            )
        low, high = settings["guidance_interval"]
        if not 0 <= low <= high < TIMESTEPS or low % 1 or high % 1:
            raise ValueError(f"`guidance_interval` should be two timesteps from 0 to 999, in order, not {low, high}.")
        if settings["noise_level"] < 0:
            raise ValueError(f"`noise_level` should be 0 or more, not {settings['noise_level']}.")

    def _encoded(self, prompt: str | Sequence[str] | None) -> tuple[Tensor, Tensor]:
        """Returns the prompts' embeddings, and which of their tokens are not padding."""
        recipe = self.config.recipe
        prompts = [prompt or ""] if prompt is None or isinstance(prompt, str) else list(prompt)
        if self.text_encoder is None:
            if any(prompts):
                raise ValueError("This pipeline has no text encoder. Give `prompt_embeds` in place of a prompt.")
            # Without captions, a UNet attends to one constant token, and a transformer ignores it.
            shape = recipe["text_shape"] or [1, self.denoiser.config.get("cross_attention_dim", 1)]
            text = torch.zeros(len(prompts), *shape)
            return text, text.ne(0).any(-1)
        prompts = [unicodedata.normalize("NFC", each).strip() for each in prompts]
        prompts = [each.lower() if recipe["lowercase"] else each for each in prompts]
        options = {"padding": "max_length", "max_length": recipe["text_shape"][0], "truncation": True}
        tokens = self.tokenizer(prompts, return_tensors="pt", return_attention_mask=True, **options)
        tokens = tokens.to(self.text_encoder.device)
        mask = tokens.attention_mask if recipe["masks_encoder"] else None
        text = self.text_encoder(tokens.input_ids, attention_mask=mask)[0]
        is_empty = torch.tensor([not each for each in prompts], device=text.device)  # it was trained with its padding
        return text, tokens.attention_mask.bool() | is_empty[:, None]

    @property
    def _processor(self) -> Any:
        is_grey = self.config.recipe["channels"] == 1
        return VaeImageProcessor(do_resize=False, do_convert_rgb=not is_grey, do_convert_grayscale=is_grey)

    def _as_tensor(self, image: Any) -> Tensor:
        images: Tensor = image if isinstance(image, Tensor) else self._processor.preprocess(image)
        return images.reshape(-1, *images.shape[-3:]).to(self.device, torch.float32)

    def _as_latents(self, images: Tensor) -> Tensor:
        if self.vae is None:
            return images
        mean: Tensor = self.vae.encode(images.to(self.vae.dtype)).latent_dist.mean.float()
        return (mean - float(self.vae.config.shift_factor or 0)) * float(self.vae.config.scaling_factor)

    def _as_images(self, latents: Tensor) -> Tensor:
        if self.vae is None:
            return latents
        latents = latents / self.vae.config.scaling_factor + (self.vae.config.shift_factor or 0)
        images: Tensor = self.vae.decode(latents.to(self.vae.dtype)).sample
        return images.float().clamp(-1, 1)

    def _schedule(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        recipe = self.config.recipe
        if recipe["objective"] == "flow":
            sigma = shifted(levels, recipe["shift"])
            return 1 - sigma, sigma
        scheduler = DDPMScheduler(TIMESTEPS, beta_schedule=recipe["beta_schedule"])
        signal = scheduler.alphas_cumprod[(levels * TIMESTEPS).round().long()]
        return signal.sqrt(), (1 - signal).sqrt()

    def _alpha_and_sigma(self, level: float) -> tuple[float, float]:
        alpha, sigma = self._schedule(torch.tensor(level, dtype=torch.float64))
        return float(alpha), float(sigma)

    def _clean(self, output: Tensor, noisy: Tensor, level: float) -> Tensor:
        """Returns the clean sample that the denoiser's output implies."""
        recipe = self.config.recipe
        alpha, sigma = self._alpha_and_sigma(level)
        if recipe["prediction"] == "x":
            return output
        if recipe["prediction"] == "epsilon":
            return (noisy - sigma * output) / alpha
        return noisy - sigma * output if recipe["objective"] == "flow" else alpha * noisy - sigma * output


def _repeated(values: Tensor, count: int, times: int) -> Tensor:
    """Repeats each of `count` rows. A single row serves for all of them."""
    if len(values) not in (1, count):
        raise ValueError(f"There are {count} prompts and {len(values)} images, or the reverse. Give as many of each.")
    return values.expand(count, *values.shape[1:]).repeat_interleave(times, 0)
