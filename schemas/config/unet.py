"""Defines the settings of the built-in UNet, and the presets that fill them in."""

import math
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal, Self

from schemas.config.fields import Count, KeyProblem, ShareBelowOne
from schemas.config.model_base import BackboneConfig, ExampleSpec

if TYPE_CHECKING:
    from schemas.config.diffusion import DiffusionConfig
    from schemas.config.stage import StageConfig

PresetName = Literal["tiny", "small", "medium", "large", "imagen-64", "imagen-256", "imagen-1024"]
_MAX_ATTENTION_PX = 64


class UNetConfig(BackboneConfig):
    """The `model` section of a stage that trains the built-in UNet."""

    backbone_class = "workers.models.unet:UNet"
    derived = ("dims", "attention", "layers")
    default_objective = "ddpm"  # which stock pipelines can run

    kind: Literal["unet"] = "unet"
    preset: PresetName | None = None
    dims: list[Count] = []
    """The number of channels at each level, from full resolution down. Each further level halves the image."""
    attention: list[bool] = []
    layers: Count | list[Count] = 1
    self_attention: bool = True
    """With `false`, attention looks at the text alone, so its cost is linear in the pixels."""
    head_dim: Count = 32
    dropout: ShareBelowOne = 0.0

    def resolved(self, stage: "StageConfig") -> Self:
        shape = super().resolved(stage)._with_preset(stage.side // stage.latent_factor)
        halvings = len(shape.dims) - 1
        reason = f"a UNet with dims {shape.dims} needs to halve it {halvings} {'time' if halvings == 1 else 'times'}"
        stage.check_size_is_multiple(shape.size_multiple, reason, ", or fewer levels in `model.dims`")
        return shape

    @property
    def size_multiple(self) -> int:
        return 1 << (len(self.dims) - 1)

    def _with_preset(self, image_size: int) -> Self:
        """Fills in every key, so that a stored run never depends on what a preset means."""
        given = self.model_dump(exclude_unset=True)
        preset = self.preset or (None if self.dims else "small")
        values = _preset_values(preset, image_size) if preset else {}
        if self.dims and len(self.dims) != len(values.get("dims", ())):
            values = {key: value for key, value in values.items() if not isinstance(value, list)}
        values |= given
        levels = len(values["dims"])
        values.setdefault("attention", _attention_up_to(16, image_size, levels))
        if isinstance(layers := values.get("layers", self.layers), int):
            values["layers"] = [layers] * levels
        shape = UNetConfig(**(self.model_dump() | values | {"preset": preset}))
        shape._check()
        return self.with_defaults(**dict(shape))

    def suits_if_pipeline(self, diffusion: "DiffusionConfig") -> bool:
        return diffusion.objective == "ddpm" and not diffusion.residual_scale

    def default_lr(self, optimizer: str) -> float:
        """The rate falls from the best one measured at 64 channels to the 1e-4 that wide models train with."""
        return float(f"{min(max(2e-3 * (64 / max(self.dims)) ** 1.5, 1e-4), 2e-3):.2g}")

    def _check(self) -> None:
        if not self.dims:
            raise KeyProblem("model.dims", "is empty. Give each level's channels, such as [64, 128, 256].")
        for key in ("attention", "layers"):
            if (length := len(getattr(self, key))) != len(self.dims):
                raise KeyProblem(
                    f"model.{key}",
                    f"has {length} entries, but the UNet has {len(self.dims)} levels (dims {self.dims}). "
                    "Give one entry for each level.",
                )
        if any(dim % 4 for dim in self.dims):
            raise KeyProblem("model.dims", f"{self.dims} cannot be normalised in groups. Use multiples of 4.")

    def check_without_text(self, key: str) -> None:
        if not self.self_attention:
            problem = "is false, which leaves nothing to attend to with `text: null`. Set it to true."
            raise KeyProblem(f"{key}.self_attention", problem)

    def warnings(self, stage: "StageConfig") -> list[str]:
        # A stage that trains on crops still samples whole images.
        level = next((level for level, attends in enumerate(self.attention) if attends), len(self.dims) - 1)
        if not self.self_attention or (size := stage.side // stage.latent_factor >> level) <= _MAX_ATTENTION_PX:
            return []
        gigabytes = 2 * (self.dims[level] // self._head_dim) * size**4 / 1e9
        remedy = "Turn it off there in `model.attention`" if self.attention[level] else "Add levels to `model.dims`"
        return [
            f"Stage '{stage.name}' has self-attention at {size} px: {gigabytes:,.1f} GB of scores for one "
            f"image in one layer. That cannot fit without a fused kernel, and is very slow with one. {remedy}, "
            "or set `model.self_attention: false`."
        ]

    def fixed_keys(self) -> list[str]:
        shape = ("dims", "attention", "layers", "self_attention", "head_dim")
        return [*super().fixed_keys(), *(f"model.{key}" for key in shape)]

    @property
    def _head_dim(self) -> int:
        # All levels share one width: given a list, diffusers hands the up blocks theirs in reverse.
        return math.gcd(self.head_dim, self.dims[-1], *compress(self.dims, self.attention))

    def network_arguments(self, example: ExampleSpec) -> dict[str, Any]:
        """Returns the arguments of diffusers' `UNet2DConditionModel`, in the form that its IF pipelines use."""
        arguments = {
            "sample_size": example.height if example.height == example.width else [example.height, example.width],
            "in_channels": example.channels * (2 if example.low_resolution else 1),
            "out_channels": example.channels,
            "block_out_channels": self.dims,
            "layers_per_block": self.layers,
            "down_block_types": [
                "SimpleCrossAttnDownBlock2D" if attends else "ResnetDownsampleBlock2D" for attends in self.attention
            ],
            "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
            "up_block_types": [
                "SimpleCrossAttnUpBlock2D" if attends else "ResnetUpsampleBlock2D" for attends in self.attention[::-1]
            ],
            "only_cross_attention": not self.self_attention,
            "attention_head_dim": self._head_dim,
            "cross_attention_dim": min(self.dims[-1], 1024),
            # A group needs at least two channels, or normalising would erase each channel's mean.
            "norm_num_groups": math.gcd(32, *(dim // 2 for dim in self.dims)),
            "resnet_time_scale_shift": "scale_shift",
            "class_embed_type": "timestep" if example.low_resolution else None,
        }
        if text_dim := example.text_dim:
            arguments |= {
                "encoder_hid_dim": text_dim,
                "encoder_hid_dim_type": "text_proj",
                "addition_embed_type": "text",
                "addition_embed_type_num_heads": text_dim // math.gcd(text_dim, 64),
            }
        return arguments


@dataclass(frozen=True)
class _Preset:
    """A preset for any image size: it adds levels while they are at least `bottom` px wide."""

    dims_from_bottom: tuple[int, ...]
    layers: int
    attention_up_to: int
    head_dim: int
    bottom: int = 8


_PRESETS = {
    "tiny": _Preset((64, 32, 16, 16, 16, 16), layers=1, attention_up_to=7, head_dim=32, bottom=4),
    "small": _Preset((256, 128, 128, 64, 64, 32), layers=2, attention_up_to=16, head_dim=64),
    "medium": _Preset((512, 384, 256, 128, 128, 64), layers=2, attention_up_to=16, head_dim=64),
    "large": _Preset((768, 576, 384, 192, 192, 128), layers=3, attention_up_to=32, head_dim=64),
}

# Imagen's upsamplers halve the image before their first blocks; a thin first level stands in for that.
_IMAGEN_UPSAMPLER = {
    "dims": [128, 128, 256, 512, 1024],
    "layers": [1, 2, 4, 8, 8],
    "attention": [False, False, False, False, True],
    "head_dim": 128,
}
_FIXED_PRESETS: dict[str, dict[str, Any]] = {
    "imagen-64": {"dims": [512, 1024, 1536, 2048], "layers": 3, "attention": [False, True, True, True], "head_dim": 64},
    "imagen-256": _IMAGEN_UPSAMPLER,
    "imagen-1024": _IMAGEN_UPSAMPLER | {"self_attention": False},
}


def _attention_up_to(resolution: int, image_size: int, levels: int) -> list[bool]:
    return [image_size >> level <= resolution for level in range(levels)]


def _preset_values(name: str, image_size: int) -> dict[str, Any]:
    if name in _FIXED_PRESETS:
        return dict(_FIXED_PRESETS[name])
    preset = _PRESETS[name]
    levels = min(max((image_size // preset.bottom).bit_length(), 1), len(preset.dims_from_bottom))
    return {
        "dims": list(reversed(preset.dims_from_bottom[:levels])),
        "layers": preset.layers,
        "attention": _attention_up_to(preset.attention_up_to, image_size, levels),
        "head_dim": preset.head_dim,
    }
