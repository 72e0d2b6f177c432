"""The DDPM of a pretrained pipeline, whose noise schedule and sampling come from that pipeline's scheduler."""

from collections.abc import Mapping
from typing import Any

import diffusers
from torch import Tensor

from schemas.config.diffusion import DiffusionConfig, SamplingConfig
from schemas.config.model_base import ExampleSpec
from workers.diffusion.ddpm import DDPM, MIN_LOG_SNR

LEARNED_VARIANCES = ("learned", "learned_range")

_SAMPLERS: dict[str, dict[str, Any]] = {
    "dpm++": {"_class_name": "DPMSolverMultistepScheduler", "algorithm_type": "dpmsolver++"},
    "dpm++sde": {"_class_name": "DPMSolverMultistepScheduler", "algorithm_type": "sde-dpmsolver++"},
    "ddim": {"_class_name": "DDIMScheduler"},
    "ddpm": {"_class_name": "DDPMScheduler"},
}


class StockDDPM(DDPM):
    def __init__(self, config: DiffusionConfig, example: ExampleSpec, scheduler: Mapping[str, Any]) -> None:
        """`scheduler` is the contents of a scheduler_config.json."""
        super().__init__(config, example)
        self._scheduler = dict(scheduler)
        self._alphas_cumprod: Tensor = diffusers.DDPMScheduler.from_config(self._scheduler).alphas_cumprod

    def scheduler(self, settings: SamplingConfig) -> Any:
        """Returns the pipeline's own scheduler, or another of diffusers' with the same noise schedule."""
        config: dict[str, Any] = self._scheduler | {"thresholding": settings.thresholding}
        if settings.sampler != "pipeline":
            config |= _SAMPLERS[settings.sampler] | {"variance_type": "fixed_small", "lambda_min_clipped": MIN_LOG_SNR}
            if self.example.latents:
                config["clip_sample"] = False
        config.pop("_use_default_values", None)
        return getattr(diffusers.schedulers, config["_class_name"]).from_config(config)
