"""Reads the pictures that `sample` and `upscale` are given, and works out the size at which each stage draws."""

import math
import os
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from PIL import Image

from schemas.config.data import DataConfig
from schemas.config.run import Cascade
from schemas.config.shapes import Framing, Shape, describe_shape, scaled
from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from schemas.log import logger
from workers.data.images import framed, read_image, to_srgb
from workers.data.limits import UnusableExample

ImageSource = Image.Image | str | os.PathLike[str]
Size = str | tuple[int, int]
"""Text such as `640x480`, or a width and a height, as in Pillow."""

# A model draws well only near the area that it was trained on.
_MAX_AREA_RATIO = 2
_MAX_SIDE = 8192


def read_picture(image: ImageSource, data: DataConfig) -> Image.Image:
    """Returns the picture as the run's data are read: upright, in sRGB, and on their background."""
    try:
        if isinstance(image, Image.Image):
            return to_srgb(image, data.channels, data, "the image")
        return read_image(Path(image).read_bytes(), data.channels, data, os.fspath(image)).image
    except (UnusableExample, OSError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"Cannot read the image {image}: {cause}. Give a PNG, JPEG or WebP file.") from None


def read_mask(mask: ImageSource, init: Image.Image) -> Image.Image:
    """Returns a grey picture that is white where `init` is to be drawn anew. Transparent parts count as white."""
    grey = read_picture(mask, DataConfig(channels=1))
    if abs(math.log(grey.width * init.height / (grey.height * init.width))) > 0.02:
        sizes = f"is {grey.width:,} x {grey.height:,} px, and the --init picture {init.width:,} x {init.height:,}"
        raise UsageError(f"--mask: {sizes}. Give a mask of the same proportions.")
    if grey.getextrema() == (0, 0):
        raise UsageError("--mask: is all black, so nothing would change. Paint white what is to be drawn anew.")
    if grey.getextrema() == (255, 255):
        raise UsageError("--mask: is all white or transparent, so nothing would stay. Paint black what is to stay.")
    return grey


def output_shape(
    config: Cascade, stages: list[StageConfig], size: Size | None, init: Image.Image | None, low: Image.Image | None
) -> Shape:
    """Returns the last stage's height and width: those asked for, or else those that suit a given picture."""
    last = stages[-1]
    unit = config.size_multiple(stages, last.shape)
    if size is not None:
        shape = _parse_size(size)
        near = _rounded(shape, unit)
        if near != shape:
            raise UsageError(f"--size: the sides must be multiples of {unit} for this model. Try {near[1]}x{near[0]}.")
        if math.prod(shape) > _MAX_AREA_RATIO * last.side**2 and not stages[0].is_upsampler:
            logger.warning(
                f"'{last.name}' was trained on {describe_shape(last.shape)}, so a much larger picture may repeat its "
                "subject. `cascade upscale` enlarges a finished one."
            )
        return shape
    if init:
        ratio = init.width * init.height / last.side**2
        scale = 1 if 1 / _MAX_AREA_RATIO <= ratio <= _MAX_AREA_RATIO else ratio**-0.5
        return _rounded((round(init.height * scale), round(init.width * scale)), unit)
    return config.framing(last.name).shape_of(*low.size) if low else last.shape


def stage_shapes(stages: Sequence[StageConfig], last: Shape) -> dict[str, Shape]:
    return {stage.name: scaled(last, Fraction(stage.shape[0], stages[-1].shape[0])) for stage in stages}


def fitted(picture: Image.Image, shape: Shape, data: DataConfig, *, pads: bool = False) -> Image.Image:
    return framed(picture, Framing((shape,), pads), data.background)


def warn_if_reduced(picture: Image.Image, shape: Shape, option: str, remedy: str) -> None:
    losses = ["shrinks it"] if picture.height > shape[0] and picture.width > shape[1] else []
    if (cut := Framing((shape,)).share_cut(*picture.size)) > 0.01:
        losses.append(f"crops {cut:.0%} of it")
    if losses:
        sizes = f"{picture.width:,} x {picture.height:,} px to {shape[1]:,} x {shape[0]:,}"
        logger.warning(f"The {option} picture is fitted from {sizes}, which {' and '.join(losses)}. {remedy}")


def _parse_size(size: Size) -> Shape:
    match = (
        re.fullmatch(r"(\d{1,9})(?:\s*[x\u00d7]\s*(\d{1,9}))?", size.strip().lower()) if isinstance(size, str) else None
    )
    sides = (int(match[1]), int(match[2] or match[1])) if match else size
    if isinstance(sides, str) or len(sides) != 2 or not all(0 < side <= _MAX_SIDE for side in sides):
        raise UsageError(f"--size: should be a width and a height of up to {_MAX_SIDE:,}, such as 96x64, not {size}.")
    return sides[1], sides[0]


def _rounded(shape: Shape, unit: int) -> Shape:
    height, width = (max(round(side / unit), 1) * unit for side in shape)
    return height, width
