"""Builds the index of a piece, which has a row for each example with everything but its pixels."""

import json
from typing import Any

import pyarrow as pa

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


class IndexWriter:
    """Builds the index of a piece, which has a row for each example with everything but its pixels."""

    def __init__(self) -> None:
        self._lines: list[tuple[Any, ...]] = []
        self._embeddings = 0

    def __len__(self) -> int:
        return len(self._lines)

    def add(
        self, example: Example, content: int, size: tuple[int, int], embeddings: int, truncated: bool, stamp: str = ""
    ) -> None:
        columns = json.dumps(example.columns) if example.columns else ""
        about = (example.source, example.captions, columns, example.split, uniform("validation", example.identity))
        self._lines.append((*about, content, *size, self._embeddings, embeddings, truncated, stamp))
        self._embeddings += embeddings

    def table(self) -> pa.Table:
        columns = list(zip(*self._lines, strict=True)) or [()] * len(INDEX)
        arrays = [pa.array(column, field.type) for column, field in zip(columns, INDEX, strict=True)]
        return pa.Table.from_arrays(arrays, schema=INDEX)
