"""Chooses previews for a page, and embeds their images apart from their prompts, within a budget of bytes."""

import base64
import contextlib
import io
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from schemas.records.checkpoints import VersionId
from schemas.records.previews import PlacedImage, Preview
from workers.store import RunStore

_PREVIEWS_AT_EACH_END = 4
_MAX_PREVIEWS_BETWEEN = 24
_MAX_GALLERY_BYTES = 2_000_000
PREVIEW_BYTES = 60_000
_MARKUP_BYTES = 170  # around each image
_MAX_SIDE, _MIN_SIDE = 1600, 32


class Row(NamedTuple):
    """One prompt's images, by the titles of their panels."""

    prompt: str
    panels: Mapping[str, Sequence[Image.Image]]
    from_real_image: bool = False


class EmbeddedImage(NamedTuple):
    url: str
    width: int
    height: int


class EmbeddedRow(NamedTuple):
    prompt: str
    panels: Mapping[str, Sequence[EmbeddedImage]]
    from_real_image: bool


@dataclass(frozen=True)
class EmbeddedPreview:
    """A preview as a page holds it. If its record has no layout, its one image is the whole labelled grid."""

    record: Preview
    rows: list[EmbeddedRow]

    @property
    def size(self) -> int:
        images = (image for row in self.rows for panel in row.panels.values() for image in panel)
        words = [*(row.prompt for row in self.rows), *([] if self.record.rows else self.record.prompts)]
        return sum(len(image.url) + _MARKUP_BYTES for image in images) + sum(len(text.encode()) for text in words)


def read_rows(store: RunStore, name: str, record: Preview) -> list[Row]:
    """Cuts a stored preview into its images. Returns nothing if its picture is damaged."""
    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError):
        grid = Image.open(io.BytesIO(store.preview_picture(name) or b""), formats=["PNG"]).convert("RGB")

        def cut(placed: PlacedImage) -> Image.Image:
            image = grid.crop(placed.box)
            return image.resize(placed.size, Image.Resampling.NEAREST) if placed.size[0] < image.width else image

        rows = [
            Row(row.prompt, {title: list(map(cut, own)) for title, own in row.panels.items()}, row.from_real_image)
            for row in record.rows
        ]
        return rows or [Row("", {"": [grid]})]
    return []


def embedded(rows: Sequence[Row], budget: int) -> list[EmbeddedRow]:
    """Compresses the images as little as lets them fit into `budget` bytes together."""
    images = [image for row in rows for panel in row.panels.values() for image in panel]
    for side, options in _ever_smaller(images, budget):
        files = [_as_webp(image, side, options) for image in images]
        if sum(map(len, files)) <= budget:
            break
    urls = (f"data:image/webp;base64,{base64.b64encode(file).decode()}" for file in files)
    return [
        EmbeddedRow(
            row.prompt,
            {title: [EmbeddedImage(next(urls), *image.size) for image in own] for title, own in row.panels.items()},
            row.from_real_image,
        )
        for row in rows
    ]


def _ever_smaller(images: Sequence[Image.Image], budget: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields a longest side and WebP's options, from the best quality to the worst."""
    side = min(max((max(image.size) for image in images), default=0), _MAX_SIDE)
    if sum(math.prod(image.size) for image in images) < budget:
        yield side, {"lossless": True}
    while True:
        yield side, {"quality": 85}
        yield side, {"quality": 60}
        if side <= _MIN_SIDE:
            return
        side = side * 3 // 4


def _as_webp(image: Image.Image, side: int, options: Mapping[str, Any]) -> bytes:
    smaller = image.copy()
    smaller.thumbnail((side, side))
    smaller.save(file := io.BytesIO(), "WEBP", method=2, **options)
    return file.getvalue()


class PreviewGallery:
    """Chooses the previews for the report's slider. It remembers those that it has compressed."""

    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._records: dict[str, Preview | None] = {}
        self._embedded: dict[str, EmbeddedPreview | None] = {}

    def current(self, lineages: Mapping[str, Collection[VersionId]], *, only_last: bool) -> list[EmbeddedPreview]:
        """Returns the previews to show, without those of checkpoints that a rollback has left behind."""
        by_round = self._store.preview_names()

        def name_of(round_: int) -> str | None:
            for name in by_round[round_]:
                record = self._records[name] = self._records.get(name) or self._store.preview(name)
                if record and all(v in lineages.get(stage, [v]) for stage, v in record.versions.items()):
                    return name
            return None

        rounds = sorted(by_round)
        while rounds and name_of(rounds[-1]) is None:
            rounds.pop()
        # The stride is a power of two, so that the choice changes little from round to round.
        stride = 1 << (len(rounds) // _MAX_PREVIEWS_BETWEEN).bit_length()
        ends = [*rounds[:_PREVIEWS_AT_EACH_END], *rounds[-_PREVIEWS_AT_EACH_END:]]
        chosen = rounds[-1:] if only_last else sorted({*ends, *rounds[stride - 1 :: stride]})
        names = filter(None, map(name_of, chosen))
        self._embedded = {name: self._embedded.get(name) or self._embed(name) for name in names}
        shown = list(filter(None, self._embedded.values()))
        while len(shown) > 2 and sum(preview.size for preview in shown) > _MAX_GALLERY_BYTES:
            shown.pop(_least_missed([preview.record.round for preview in shown]))
        return shown

    def _embed(self, name: str) -> EmbeddedPreview | None:
        record = self._records[name]
        rows = read_rows(self._store, name, record) if record else []
        return EmbeddedPreview(record, embedded(rows, PREVIEW_BYTES)) if record and rows else None


def _least_missed(rounds: Sequence[int]) -> int:
    """Returns the index of the round whose neighbours are nearest to each other, relative to how early it is."""
    return min(range(1, len(rounds) - 1), key=lambda i: (rounds[i + 1] - rounds[i - 1]) / math.sqrt(rounds[i] + 1))
