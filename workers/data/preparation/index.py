"""The index of a piece: a line for each example, with all that is known of it but its pixels."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from schemas.records.prepared import Skipped
from workers.data.images import Picture
from workers.data.sources.examples import Example
from workers.runtime.keyed_random import uniform

INDEX = pa.schema(
    [
        ("source", pa.string()),
        ("captions", pa.list_(pa.string())),
        ("columns", pa.string()),  # the source's other columns, as JSON
        ("split", pa.string()),
        ("draw", pa.float64()),  # with `split_by: path`, held out if this is below `data.validation`
        ("content", pa.int64()),  # a hash of its pixels
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("first_embedding", pa.int32()),
        ("embeddings", pa.int32()),
        ("truncated", pa.bool_()),
        ("stamp", pa.string()),
    ]
)


class ImageFacts(NamedTuple):
    content: int
    width: int
    height: int

    @classmethod
    def of(cls, picture: Picture) -> "ImageFacts":
        return cls(picture.content, *picture.image.size)

    @property
    def shorter_side(self) -> int:
        return min(self.width, self.height)


class IndexWriter:
    def __init__(self) -> None:
        self._lines: list[tuple[Any, ...]] = []
        self._embeddings = 0

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, example: Example, facts: ImageFacts, embeddings: int, *, truncated: bool, stamp: str = "") -> None:
        columns = json.dumps(example.columns) if example.columns else ""
        about = (example.source, example.captions, columns, example.split, uniform("validation", example.identity))
        self._lines.append((*about, *facts, self._embeddings, embeddings, truncated, stamp))
        self._embeddings += embeddings

    def table(self) -> pa.Table:
        columns = list(zip(*self._lines, strict=True)) or [()] * len(INDEX)
        return pa.Table.from_arrays(
            [pa.array(c, field.type) for c, field in zip(columns, INDEX, strict=True)], schema=INDEX
        )


def skipped_table(skipped: Sequence[Skipped]) -> pa.Table:
    return pa.Table.from_pylist([item.model_dump() for item in skipped])
