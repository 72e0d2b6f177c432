"""Defines the settings of a stage's diffusion process and of its sampling, whose defaults follow the objective."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from schemas.config.fields import Count, KeyProblem, Natural, NonNegative, Positive, Section, Share
from schemas.config.models import OBJECTIVES
from schemas.errors import suggest

if TYPE_CHECKING:
    from schemas.config.stage import StageConfig

TIMESTEPS = 1000
MAX_SAMPLING_STEPS = 500  # near TIMESTEPS, the solvers would visit a timestep twice

Sampler = Literal["dpm++", "dpm++sde", "ddim", "ddpm", "pipeline"]  # the last is a pretrained pipeline's scheduler
NoiseLevel = Annotated[Natural, Field(lt=TIMESTEPS)]

# A flow's shift is 1 at this size, and grows with the root of the size.
_UNSHIFTED_SIZE = 16
_KEYS_OF_ONE_OBJECTIVE = {"schedule": "ddpm", "min_snr_gamma": "ddpm", "density": "flow", "shift": "flow"}
_PREDICTIONS_OF_ONE_OBJECTIVE = {"epsilon": "ddpm", "x": "flow"}


class DiffusionConfig(Section):
    """The defaults here are those of `ddpm`, and `resolved` fills in those of `flow`."""

    objective: str = "ddpm"
    prediction: Literal["v", "epsilon", "x"] = "v"
    schedule: Literal["cosine", "linear"] = "cosine"
    min_snr_gamma: Positive | None = None
    density: Literal["logit_normal", "uniform"] = "uniform"
    shift: Positive = 1.0
    residual_scale: NonNegative = 0.0
    """An upsampler draws the difference from its enlarged input, divided by this. With 0, it draws the image."""
    caption_dropout: Share = 0.1
    max_noise_level: NoiseLevel = 300
    redraw_share: Share = 0.0
    redraw_level: Annotated[NoiseLevel, Field(ge=1)] = 300
    redraw_steps: Annotated[Count, Field(le=MAX_SAMPLING_STEPS)] = 2

    @field_validator("objective")
    @classmethod
    def _is_registered(cls, objective: str) -> str:
        if objective not in OBJECTIVES:
            raise ValueError(f"there is no '{objective}'. {suggest(objective, OBJECTIVES)}")
        return objective

    def resolved(self, stage: "StageConfig") -> Self:
        """Returns the section with the defaults that suit the stage, whose model must be resolved already."""
        backbone = stage.model.backbone
        objective = self.objective
        if "objective" not in self.model_fields_set:
            objective = self._implied_objective() or (backbone.default_objective if backbone else objective)
        if backbone:
            self._check_keys_suit(objective)
        defaults: dict[str, Any] = {"objective": objective}
        if objective == "flow":
            defaults["density"] = "logit_normal"
            if stage.is_upsampler:  # its input settles all that a shift would give more time to
                defaults |= {"residual_scale": 0 if stage.autoencoder else 0.3, "max_noise_level": 100}
            else:
                defaults["shift"] = round(max(stage.side / stage.latent_factor / _UNSHIFTED_SIZE, 1) ** 0.5, 2)
            if backbone:
                defaults["prediction"] = backbone.flow_prediction
        return self.unless_given(**defaults)

    def _implied_objective(self) -> str | None:
        given = self.model_dump(exclude_unset=True, exclude_none=True)
        implied = [objective for key, objective in _KEYS_OF_ONE_OBJECTIVE.items() if key in given]
        if "prediction" in given:
            implied.append(_PREDICTIONS_OF_ONE_OBJECTIVE.get(self.prediction, "ddpm"))
        return next(iter(implied), None)

    def _check_keys_suit(self, objective: str) -> None:
        owners = {key: _KEYS_OF_ONE_OBJECTIVE.get(key) for key in self.model_dump(exclude_defaults=True)}
        owners["prediction"] = _PREDICTIONS_OF_ONE_OBJECTIVE.get(self.prediction)
        for key, owner in owners.items():
            if owner not in (None, objective) and objective in _KEYS_OF_ONE_OBJECTIVE.values():
                raise KeyProblem(
                    f"diffusion.{key}",
                    f"{getattr(self, key)} is for the objective {owner}, and this stage's is {objective}. "
                    f"Remove it, or set `diffusion.objective: {owner}`.",
                )


class SamplingConfig(Section):
    """The default settings for sampling from a stage."""

    sampler: Sampler = "dpm++"
    steps: Annotated[Count, Field(le=MAX_SAMPLING_STEPS)] = 25
    guidance: NonNegative = 3.0
    guidance_interval: tuple[NoiseLevel, NoiseLevel] = (0, TIMESTEPS - 1)
    """The first and the last timestep at which either kind of guidance applies."""
    autoguidance: NonNegative = 1.0
    """The weight of guidance away from an early checkpoint. 1 turns it off."""
    noise_level: NoiseLevel = 50
    thresholding: bool = True
    """Whether to use dynamic thresholding, which keeps strongly guided samples from saturating."""

    @field_validator("guidance_interval")
    @classmethod
    def _is_in_order(cls, interval: tuple[int, int]) -> tuple[int, int]:
        if interval[0] > interval[1]:
            raise ValueError(f"{list(interval)} holds no timestep. Put the lower one first.")
        return interval

    def resolved(self, stage: "StageConfig") -> Self:
        """Returns the section with the defaults that suit the stage, whose `diffusion` must be resolved already."""
        if self.sampler == "pipeline" and not (stage.model.stock_pipeline or stage.awaits_its_pipeline):
            raise KeyProblem("sampling.sampler", "`pipeline` is for a pretrained pipeline of diffusers. Use dpm++.")
        if stage.autoencoder and self.thresholding and "thresholding" in self.model_fields_set:
            raise KeyProblem("sampling.thresholding", "is for pixels, and latents have no limits. Remove it.")
        if stage.diffusion.objective != "flow":
            return self.unless_given(thresholding=False) if stage.autoencoder else self
        flow = self.unless_given(steps=16, guidance_interval=(50, 650), thresholding=False)
        if stage.is_upsampler:
            return flow.unless_given(sampler="dpm++sde", steps=12, guidance=1.0, noise_level=20)
        return flow.unless_given(guidance=3.5)


class Degradations(Section):
    """The flaws of real photographs that an upsampler trains on, each in a random amount up to its limit."""

    share: Share = 0.75
    blur: NonNegative = 1.0
    """The largest standard deviation of a Gaussian blur, in pixels of the input."""
    noise: NonNegative = 15.0
    """The largest standard deviation of Gaussian noise, in grey levels out of 255."""
    jpeg_quality: Annotated[Count, Field(le=100)] | None = 30
    """The lowest quality of a JPEG compression."""
