"""Reads the rows of parquet files, and finds the column that holds their images."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from schemas.config.data import Source
from schemas.errors import UsageError, suggest
from workers.data.limits import UnusableExample
from workers.data.sources.columns import CAPTION_COLUMNS, IMAGE_COLUMNS, RARER_CAPTION_COLUMNS, Row, column_name
from workers.data.sources.files import File
from workers.data.sources.reader import Reader

DAMAGED_PARQUET = "not a parquet file, or a truncated one"

_ROWS_PER_BATCH = 32
_NOT_IMAGES = {*CAPTION_COLUMNS, *RARER_CAPTION_COLUMNS, "json", "npy", "sha256", "md5", "hash"}


@contextlib.contextmanager
def open_parquet(file: File, reader: Reader) -> Iterator[Any]:
    with reader.open(file) as opened:
        try:
            yield pq.ParquetFile(opened, buffer_size=2**23, pre_buffer=False)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeDecodeError):
            raise UnusableExample(DAMAGED_PARQUET) from None


def _is_binary(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind))


def _binary_columns(schema: Any) -> list[str]:
    return [name for field in schema if _is_binary(field.type) and (name := column_name(field.name)) not in _NOT_IMAGES]


def is_self_contained(file: File, reader: Reader) -> bool:
    """Returns whether a parquet file needs no other files, because it holds all of its images or is damaged."""
    try:
        with open_parquet(file, reader) as opened:
            groups = map(opened.metadata.row_group, range(opened.num_row_groups))
            chunks = (group.column(number) for group in groups for number in range(group.num_columns))
            counts = (chunk.statistics for chunk in chunks if chunk.path_in_schema.endswith(".bytes"))
            return bool(_binary_columns(opened.schema_arrow)) and not any(s and s.null_count for s in counts)
    except UnusableExample:
        return True


def image_column(schema: Any, source: Source, file: File) -> str | None:
    """Returns the column that holds image bytes, or None if the file has at most the paths of images."""
    names = [column_name(field.name) for field in schema]
    binary = [name for name in _binary_columns(schema) if name != column_name(source.embeddings)]
    if source.image_column:
        wanted = column_name(source.image_column)
        if binary and wanted not in names:
            raise UsageError(f"data.image_column: {file.name} has no column `{wanted}`. {suggest(wanted, binary)}")
        return wanted if wanted in binary else None
    # Hugging Face's image columns are all equally likely. Plain bytes may be anything.
    pictures = [column_name(field.name) for field in schema if pa.types.is_struct(field.type)]
    likely = [name for name in binary if name in pictures or name in IMAGE_COLUMNS] or binary
    if len(likely) > 1:
        listed = " and ".join(f"`{name}`" for name in likely)
        raise UsageError(f"data.image_column: {file.name} has images in {listed}. Name one.")
    return likely[0] if likely else None


def parquet_rows(opened: Any, groups: Sequence[int] | None = None) -> Iterator[Row]:
    names = [column_name(field.name) for field in opened.schema_arrow]
    for batch in opened.iter_batches(_ROWS_PER_BATCH, row_groups=groups, use_threads=False):
        yield from (dict(zip(names, row, strict=True)) for row in zip(*map(_values, batch.columns), strict=True))


def _values(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except UnicodeDecodeError:  # as bytes, they are read in `data.encoding`
        return list(column.cast(pa.large_binary()).to_pylist()) if column.type == pa.string() else [None] * len(column)
    except (ValueError, OverflowError):  # such as a time that Python cannot hold
        return [None] * len(column)
