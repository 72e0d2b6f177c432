"""DDPM (Ho et al. 2020) with 1,000 timesteps, predicting the noise or the velocity."""

from typing import Any

from diffusers import DDPMScheduler, DPMSolverMultistepScheduler
from torch import Tensor

from schemas.config.diffusion import TIMESTEPS, DiffusionConfig, SamplingConfig
from schemas.config.model_base import ExampleSpec
from workers.diffusion.objective import Objective
from workers.runtime.transfer import copy_to
from workers.standalone.sampling import MAX_THRESHOLD, THRESHOLD_QUANTILE

BETA_SCHEDULES = {"cosine": "squaredcos_cap_v2", "linear": "linear"}
MIN_LOG_SNR = -5.1  # below this, the cosine schedule holds too little signal for DPM-Solver


class DDPM(Objective):
    has_pipeline = True

    def __init__(self, config: DiffusionConfig, example: ExampleSpec) -> None:
        super().__init__(config, example)
        self._predicts_v = config.prediction == "v"
        self._arguments = {
            "num_train_timesteps": TIMESTEPS,
            "beta_schedule": BETA_SCHEDULES[config.schedule],
            "prediction_type": "v_prediction" if self._predicts_v else "epsilon",
        }
        self._alphas_cumprod: Tensor = self.noising_scheduler().alphas_cumprod

    def _signal_variance(self, levels: Tensor) -> Tensor:
        return self._alphas_cumprod[(levels * TIMESTEPS).round().long()]

    def training_levels(self, uniform: Tensor) -> Tensor:
        return (uniform * TIMESTEPS).floor() / TIMESTEPS

    def schedule(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        signal = self._signal_variance(levels)
        return signal.sqrt(), (1 - signal).sqrt()

    def target(self, images: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
        if not self._predicts_v:
            return noise
        alpha, sigma = self.alpha_and_sigma(levels, images)
        return alpha * noise - sigma * images  # the velocity of Salimans and Ho 2022

    def predicted_images(self, output: Tensor, noisy: Tensor, levels: Tensor) -> Tensor:
        alpha, sigma = self.alpha_and_sigma(levels, noisy)
        return alpha * noisy - sigma * output if self._predicts_v else (noisy - sigma * output) / alpha

    def weighted(self, errors: Tensor, levels: Tensor) -> Tensor:
        """Applies Min-SNR-gamma (Hang et al. 2023), if it is on."""
        if self.config.min_snr_gamma is None:
            return errors
        signal = copy_to(self._signal_variance(levels), errors.device)
        snr = signal / (1 - signal)
        return errors * snr.clamp(max=self.config.min_snr_gamma) / (snr + 1 if self._predicts_v else snr)

    def noising_scheduler(self) -> Any:
        """Returns the diffusers scheduler with which an IF pipeline noises an upsampler's input."""
        return DDPMScheduler(**self._arguments)

    def scheduler(self, settings: SamplingConfig) -> Any:
        """Returns the diffusers scheduler with which an IF pipeline samples."""
        arguments = self._arguments | {
            "thresholding": settings.thresholding,
            "dynamic_thresholding_ratio": THRESHOLD_QUANTILE,
            "sample_max_value": MAX_THRESHOLD,
        }
        if settings.sampler == "ddpm":
            return DDPMScheduler(**arguments, clip_sample=False, timestep_spacing="trailing")
        return DPMSolverMultistepScheduler(
            **arguments,
            algorithm_type="sde-dpmsolver++" if settings.sampler == "dpm++sde" else "dpmsolver++",
            solver_order=1 if settings.sampler == "ddim" else 2,  # the first-order solver is DDIM
            lambda_min_clipped=MIN_LOG_SNR,  # for an exported pipeline that is called without `timesteps`
        )
