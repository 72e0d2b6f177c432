"""The shape of the built-in UNet, and the presets that fill it in."""

from dataclasses import dataclass
from typing import Any, Literal

from schemas.config.fields import Count, KeyProblem, Section, ShareBelowOne

PresetName = Literal["tiny", "small", "medium", "large", "imagen-64", "imagen-256", "imagen-1024"]


class UNetConfig(Section):
    derived = ("dims", "attention", "layers")

    kind: Literal["unet"] = "unet"
    preset: PresetName | None = None
    """Fills in every key below that is left out. The default is `small`, unless `dims` is given."""
    dims: list[Count] = []
    """Channels at each level, from full resolution down. Each further level halves the image."""
    attention: list[bool] = []
    """Which levels have attention. The middle block always has it."""
    layers: Count | list[Count] = 1
    """Residual blocks in a level: one number, or one for each level."""
    self_attention: bool = True
    """With `false`, attention looks at the text alone, so its cost is linear in the pixels."""
    head_dim: Count = 32
    """Channels in an attention head, lowered if need be to divide every level that attends."""
    dropout: ShareBelowOne = 0.0

    def filled(self, image_size: int) -> "UNetConfig":
        """This shape with nothing left to a preset, so that a stored run never depends on one."""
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

    @property
    def usual_lr(self) -> float:
        """From the best that was measured at 64 channels, down to the 1e-4 that wide diffusion models train with."""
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


@dataclass(frozen=True)
class _Family:
    """A preset for any image size: it adds levels while they are at least `bottom` px wide."""

    dims_from_bottom: tuple[int, ...]
    layers: int
    attention_up_to: int
    head_dim: int
    bottom: int = 8


_FAMILIES = {
    "tiny": _Family((64, 32, 16, 16, 16, 16), layers=1, attention_up_to=7, head_dim=32, bottom=4),
    "small": _Family((256, 128, 128, 64, 64, 32), layers=2, attention_up_to=16, head_dim=64),
    "medium": _Family((512, 384, 256, 128, 128, 64), layers=2, attention_up_to=16, head_dim=64),
    "large": _Family((768, 576, 384, 192, 192, 128), layers=3, attention_up_to=32, head_dim=64),
}

# Imagen's upsamplers halve the image before their first blocks; a thin first level stands in for that.
_IMAGEN_UPSAMPLER = {
    "dims": [128, 128, 256, 512, 1024],
    "layers": [1, 2, 4, 8, 8],
    "attention": [False, False, False, False, True],
    "head_dim": 128,
}
_FIXED: dict[str, dict[str, Any]] = {
    "imagen-64": {
        "dims": [512, 1024, 1536, 2048],
        "layers": 3,
        "attention": [False, True, True, True],
        "head_dim": 64,
    },
    "imagen-256": _IMAGEN_UPSAMPLER,
    "imagen-1024": _IMAGEN_UPSAMPLER | {"self_attention": False},
}


def _attention_up_to(resolution: int, image_size: int, levels: int) -> list[bool]:
    return [image_size >> level <= resolution for level in range(levels)]


def _preset_values(name: str, image_size: int) -> dict[str, Any]:
    if name in _FIXED:
        return dict(_FIXED[name])
    family = _FAMILIES[name]
    levels = min(max((image_size // family.bottom).bit_length(), 1), len(family.dims_from_bottom))
    return {
        "dims": list(reversed(family.dims_from_bottom[:levels])),
        "layers": family.layers,
        "attention": _attention_up_to(family.attention_up_to, image_size, levels),
        "head_dim": family.head_dim,
    }
