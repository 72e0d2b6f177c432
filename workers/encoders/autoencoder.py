"""Turns images into a frozen VAE's latents, and back."""

import functools
from typing import Any

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from schemas.config.pretrained import AutoencoderConfig
from workers.encoders.hub import load_diffusers_model
from workers.runtime.global_rng import fork_global_rng


@functools.lru_cache(4)
def _load(source: str, folder: str, revision: str) -> Any:
    with fork_global_rng():
        return load_diffusers_model(AutoencoderKL, source, folder, revision, "autoencoder").eval().requires_grad_(False)


class Autoencoder:
    """A VAE whose latents are scaled to a variance of about 1. It is loaded on first use, once for each process.

    It computes in fp32, since some VAEs overflow in fp16, and image by image, which bounds the memory.
    """

    def __init__(self, config: AutoencoderConfig) -> None:
        assert config.latents is not None
        self._place = (config.pretrained, config.latents.folder, config.latents.revision)

    @property
    def model(self) -> Any:
        return _load(*self._place)

    @torch.no_grad()
    def moments(self, images: Tensor) -> Tensor:
        """Returns the latents' means and then their standard deviations, `[B, 2 * C, h, w]`, for images in [-1, 1]."""
        vae = self.model.to(images.device)
        with torch.autocast(images.device.type, enabled=False):
            found = [vae.encode(image).latent_dist for image in images.float().split(1)]
        moments = torch.cat([torch.cat([each.mean - (vae.config.shift_factor or 0), each.std], 1) for each in found])
        return moments * float(vae.config.scaling_factor)

    def encode(self, images: Tensor) -> Tensor:
        return self.moments(images).chunk(2, 1)[0]

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        vae = self.model.to(latents.device)
        latents = latents.float() / vae.config.scaling_factor + (vae.config.shift_factor or 0)
        with torch.autocast(latents.device.type, enabled=False):
            return torch.cat([vae.decode(each).sample for each in latents.split(1)])
