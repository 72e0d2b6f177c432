"""The previews that the report's slider goes through: a bounded number, each of a bounded size."""

import base64
import io
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from PIL import Image

from schemas.records.run import Preview, VersionId
from workers.store import RunStore

_AT_EACH_END = 4
_MAX_BETWEEN = 24
_MAX_BYTES = 60_000
_LARGEST = (1200, 1600)


@dataclass(frozen=True)
class Slide:
    preview: Preview
    width: int
    picture: str
    """A data URL."""


class Slides:
    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._records: dict[str, Preview | None] = {}
        self._slides: dict[str, Slide | None] = {}

    def current(self, lineages: Mapping[str, Collection[VersionId]]) -> list[Slide]:
        """Without those of versions that a rollback has left behind."""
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
        # A power of two, so that the choice changes little from round to round.
        stride = 1 << (len(rounds) // _MAX_BETWEEN).bit_length()
        chosen = sorted({*rounds[:_AT_EACH_END], *rounds[stride - 1 :: stride], *rounds[-_AT_EACH_END:]})
        names = filter(None, map(name_of, chosen))
        self._slides = {name: self._slides.get(name) or self._slide(name) for name in names}
        return list(filter(None, self._slides.values()))

    def _slide(self, name: str) -> Slide | None:
        try:
            picture = Image.open(io.BytesIO(self._store.preview_picture(name) or b""), formats=["PNG"]).convert("RGB")
        except (OSError, Image.DecompressionBombError):
            return None
        picture.thumbnail(_LARGEST)
        width, record = picture.width, self._records[name]
        while True:
            for quality in (85, 60):
                picture.save(file := io.BytesIO(), "WEBP", quality=quality, method=2)
                if file.tell() <= _MAX_BYTES:
                    url = f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
                    return Slide(record, width, url) if record else None
            picture.thumbnail((picture.width * 3 // 4 + 1, picture.height * 3 // 4 + 1))
