"""Says how a picture of any shape meets a stage's size: by a crop, by padding, or in the nearest aspect bucket."""

import contextlib
import functools
import hashlib
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from schemas.config.fields import Count, Natural

Fit = Literal["crop", "pad", "buckets"]
Shape = tuple[int, int]  # a height and a width

# Stored runs resume by these buckets, so neither these constants nor `aspect_buckets` may change.
_ASPECTS = (5 / 4, 4 / 3, 3 / 2, 16 / 9, 2, 5 / 2, 3, 4)
_STEPS_PER_SIDE = 32


def _one_or_two_sides(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    with contextlib.suppress(ValidationError):
        size = validate(value)
        return size[0] if isinstance(size, tuple) and size[0] == size[1] else size
    raise ValueError(f"should be a number of pixels, or a height and a width such as [48, 64], not {value!r}.")


ImageSize = Annotated[Natural | tuple[Count, Count], WrapValidator(_one_or_two_sides)]


def describe_shape(shape: Shape) -> str:
    """Returns text such as `64 px`, or `64 x 48 px` with the width first."""
    height, width = shape
    return f"{width:,} px" if height == width else f"{width:,} x {height:,} px"


def scaled(shape: Shape, factor: Fraction | int) -> Shape:
    return round(shape[0] * factor), round(shape[1] * factor)


@dataclass(frozen=True)
class Framing:
    """The shapes at which a stage gets its images. The first is its own size, and any others are aspect buckets."""

    shapes: tuple[Shape, ...]
    pads: bool = False

    @functools.cached_property
    def name(self) -> str:
        """The name under which prepared data hold the images."""
        height, width = self.shapes[0]
        name = str(height) if height == width else f"{height}x{width}"
        if len(self.shapes) > 1:
            name += f"-buckets-{hashlib.sha256(repr(self.shapes).encode()).hexdigest()[:8]}"
        return f"{name}-pad" if self.pads else name

    @property
    def pixels(self) -> int:
        return math.prod(self.shapes[0])

    def bucket_of(self, width: int, height: int) -> int:
        """Returns the number of the shape that is nearest to a picture's. It is the same for all `scaled` framings."""
        gaps = [abs(math.log(width * rows / (height * columns))) for rows, columns in self.shapes]
        return gaps.index(min(gaps))

    def shape_of(self, width: int, height: int) -> Shape:
        return self.shapes[self.bucket_of(width, height)]

    def share_cut(self, width: int, height: int) -> float:
        """Returns the share of a picture's area that is cropped away."""
        rows, columns = self.shape_of(width, height)
        return 0 if self.pads else 1 - min(width * rows, height * columns) / max(width * rows, height * columns)

    def enlarges(self, width: int, height: int) -> bool:
        rows, columns = self.shape_of(width, height)
        return (all if self.pads else any)((width < columns, height < rows))

    def scaled(self, factor: Fraction) -> "Framing":
        return Framing(tuple(scaled(shape, factor) for shape in self.shapes), self.pads)


def aspect_buckets(side: int, multiple: int) -> Framing:
    """Returns shapes from 1:4 to 4:1 with about the area of a square, whose sides are multiples of `multiple`."""
    step = math.lcm(multiple, 1 << max((side // _STEPS_PER_SIDE).bit_length() - 1, 0))
    shapes = [(side, side)]
    for aspect in _ASPECTS:
        short, long = (step * max(round(side * aspect**power / step), 1) for power in (-0.5, 0.5))
        if all(short * columns != long * rows for rows, columns in shapes):
            shapes += [(short, long), (long, short)]
    return Framing(tuple(shapes))
