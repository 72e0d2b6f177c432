"""Prepares a folder once: every image at every stage's size, and every distinct caption encoded."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from schemas.config import DataConfig
from schemas.errors import UsageError
from schemas.jobs import PrepareJob
from schemas.records import Dataset, Encoder, Shard, Skipped
from workers.data.images import UnreadableImage, read_image, square
from workers.data.scan import Example, check_usable, scan
from workers.data.tables import BYTES, INDEX, TableWriter, encode_pixels
from workers.devices import available_cores
from workers.models.text import TextEncoder, normal_prompt
from workers.store.prepared import PreparedStore

# Called with what is being prepared, the count done and the total. It may raise, to give up.
Report = Callable[[str, int, int], None]

EMPTY_CAPTION_ROW = 0
_IMAGES_AT_ONCE = 256
_EXAMPLE_CAPTIONS = 4


@dataclass(frozen=True)
class _Decoded:
    width: int
    height: int
    pixels: dict[int, bytes]


def prepare(job: PrepareJob, store: PreparedStore, device: torch.device, report: Report) -> None:
    data = job.config.data
    found = scan(data, captioned=job.encoder is not None)
    sizes = sorted({stage.image_size for stage in job.config.stages})

    index = TableWriter(store, INDEX)
    images = {size: TableWriter(store, BYTES) for size in sizes}
    embedding_rows = {"": EMPTY_CAPTION_ROW}
    skipped, enlarged = list(found.skipped), dict.fromkeys(sizes, 0)
    training_captions: set[str] = set()
    usable = held_out = 0
    for example, decoded in _decode_all(found.examples, data, sizes, report):
        if isinstance(decoded, Skipped):
            skipped.append(decoded)
            continue
        usable += 1
        held_out += example.held_out
        training_captions.update([] if example.held_out else example.captions)
        rows = [embedding_rows.setdefault(normal_prompt(c), len(embedding_rows)) for c in example.captions]
        index.add(
            source=example.source,
            captions=example.captions,
            embedding_rows=rows,
            held_out=example.held_out,
            width=decoded.width,
            height=decoded.height,
        )
        for size in sizes:
            images[size].add(data=decoded.pixels[size])
            enlarged[size] += min(decoded.width, decoded.height) < size

    check_usable(data, usable, skipped)
    if held_out == usable:
        raise UsageError(
            f"data.validation: all {usable} usable images are held out, leaving none to train on. "
            "Lower it, or add images."
        )
    embeddings, truncated = _encode(list(embedding_rows), job.encoder, store, device, report)
    store.commit(
        Dataset(
            id=job.dataset,
            layout=found.layout,
            train=usable - held_out,
            validation=held_out,
            skipped=skipped,
            enlarged=enlarged,
            captions=len(embedding_rows) - 1,
            truncated_captions=truncated,
            example_captions=_spread(sorted(training_captions), _EXAMPLE_CAPTIONS),
            index=index.finish(),
            images={size: writer.finish() for size, writer in images.items()},
            embeddings=embeddings,
        )
    )


def _spread(items: list[str], count: int) -> list[str]:
    return list(dict.fromkeys(items[i * len(items) // count] for i in range(count))) if items else []


def _decode_all(
    examples: list[Example], data: DataConfig, sizes: list[int], report: Report
) -> Iterator[tuple[Example, _Decoded | Skipped]]:
    def decode(example: Example) -> _Decoded | Skipped:
        try:
            image = read_image(example.path, data)
        except UnreadableImage as error:
            return Skipped(source=example.source, reason=str(error))
        return _Decoded(image.width, image.height, {size: encode_pixels(square(image, size)) for size in sizes})

    with ThreadPoolExecutor(available_cores()) as pool:
        for first in range(0, len(examples), _IMAGES_AT_ONCE):
            chunk = examples[first : first + _IMAGES_AT_ONCE]
            yield from zip(chunk, pool.map(decode, chunk), strict=True)
            report("images", first + len(chunk), len(examples))


def _encode(
    captions: list[str], encoder: Encoder | None, store: PreparedStore, device: torch.device, report: Report
) -> tuple[list[Shard], int]:
    if encoder is None:
        return [], 0
    report("captions", 0, len(captions) - 1)
    model, writer = TextEncoder(encoder, device), TableWriter(store, BYTES)
    done = 0
    for embeddings in model.batches(captions):
        for embedding in embeddings.half().numpy():
            writer.add(data=embedding.tobytes())
        done += len(embeddings)
        report("captions", done - 1, len(captions) - 1)
    return writer.finish(), model.count_truncated(captions)
