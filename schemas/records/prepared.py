"""Defines the stored records that describe prepared data.

A source is prepared in pieces of a few hundred examples. The pieces of one source form a part. A dataset consists of
the parts that a config needs, and of the examples that each stage selects from them.
"""

from collections.abc import Iterator
from typing import Literal

from schemas.records.run import EmbeddingMode, Hex, Record, Start

Split = Literal["", "train", "validation", "test"]


class Skipped(Record):
    """An example that cannot be used, and the reason why."""

    source: str
    reason: str


class SkipCount(Record):
    """The number of examples that were skipped for one reason, and the name of the first of them."""

    reason: str
    count: int
    example: str


class Shard(Record):
    """An Arrow file that is named by the hash of its contents."""

    sha256: Hex
    rows: int
    size: int


class CellShard(Shard):
    """A shard with one binary column, whose cells can be read by their byte offsets in the file."""

    offsets_at: int
    cells_at: int
    cell_size: int | None
    """It is set if all cells have the same size, so that the offsets need not be read."""


class TextTable(Record):
    """Distinct captions and their embeddings, in the same order. Neither is stored if workers compute embeddings."""

    encoder: Hex
    captions: Shard | None
    embeddings: list[CellShard]
    truncated: int

    def shards(self) -> Iterator[Shard]:
        return filter(None, [self.captions, *self.embeddings])


class Piece(Record):
    """Up to a few thousand prepared examples. Row i of each image table belongs to row i of the index."""

    first: str
    last: str
    """`first` and `last` bound the names of its files, so that a later preparation can find pixels to reuse."""
    index: Shard
    images: dict[str, list[CellShard]]
    """The keys are names of framings."""
    wanted_from: dict[str, int]
    """In each framing, an image whose shorter side is below this value has an empty cell."""
    latents: dict[str, list[CellShard]] = {}
    own_embeddings: list[CellShard] = []
    skipped: Shard | None = None
    test_contents: list[int] = []
    """Each image in a test split is recorded by a hash of its pixels."""
    text: TextTable | None = None
    """The table leaves out the captions that are in `Dataset.common_text`."""
    more_text: list[TextTable] = []
    """The tables of further encoders."""

    @property
    def text_tables(self) -> list[TextTable]:
        return [table for table in (self.text, *self.more_text) if table]

    def shards(self) -> Iterator[Shard]:
        yield from filter(None, [self.index, self.skipped, *self.own_embeddings])
        yield from (shard for shards in (*self.images.values(), *self.latents.values()) for shard in shards)
        yield from (shard for table in self.text_tables for shard in table.shards())


class LatentShards(Record):
    """The latents of one piece's images, in the same order."""

    cells: list[CellShard]

    def shards(self) -> Iterator[Shard]:
        return iter(self.cells)


class Pieces(Record):
    """The result of one unit of work. `decoded` counts the images that no earlier piece could supply."""

    pieces: list[Piece]
    decoded: int

    def shards(self) -> Iterator[Shard]:
        return (shard for piece in self.pieces for shard in piece.shards())


class UnknownText(Record):
    """Statistics on the characters in captions that the encoder's tokenizer does not know."""

    share: float
    """The fraction of a caption's characters that are unknown, averaged over the examples."""
    captions: int
    """This many captions have an unknown character. The worst is `example`, which loses the characters in `lost`."""
    example: str
    lost: str


class Summary(Record):
    """A summary of what was found in one source."""

    path: str
    layout: str
    notes: list[str]
    examples: int
    test: int
    """This many images are in a test split, which is used for neither training nor validation."""
    uncaptioned: int
    """This many examples were kept although they have no caption."""
    skipped: list[SkipCount]
    unknown_text: UnknownText | None = None


class Part(Summary):
    """One prepared source. The `pieces` table holds each piece's number of examples and its record."""

    pieces: Shard
    contents: dict[str, Hex]
    """There is one digest of the captions, and one of the pixels in each framing."""
    buckets: dict[str, Shard] = {}
    """For each framing with aspect buckets, a table has the number of every example's bucket."""


class Selection(Record):
    """The examples of one part that a stage trains or validates on."""

    part: int
    mask: Shard
    count: int
    enlarged: int
    too_small: int
    copies: int = 0
    """This many examples are left out of training because the same image is held out."""
    cut: int = 0
    """This many examples lose more than a quarter of their area to the crop."""


class Dataset(Record):
    """The manifest of a prepared dataset, which is written after everything that it refers to."""

    id: Hex
    parts: list[Part] = []
    training: dict[str, list[Selection]] = {}
    held_out: dict[str, dict[str, list[Selection]]] = {}
    """Each stage's validation sets are listed by name."""
    embedding_mode: EmbeddingMode | None = None
    embedding_bytes: int = 0
    """The caption embeddings take this many bytes, or would if they were cached."""
    common_text: list[TextTable] = []
    """These tables hold the empty caption and the captions that many pieces share, for each encoder."""
    captions: int
    truncated_captions: int
    example_captions: list[str]
    example_embeddings: list[CellShard] = []
    """A run without an encoder stores the embeddings of `example_captions` here."""

    def examples(self) -> dict[str, int]:
        """Returns the number of training examples of each stage."""
        return {stage: sum(chosen.count for chosen in selections) for stage, selections in self.training.items()}

    def own_shards(self) -> Iterator[Shard]:
        """Yields the shards that the manifest refers to directly, and not through a piece."""
        held_out = [selections for sets in self.held_out.values() for selections in sets.values()]
        yield from {chosen.mask for selections in [*self.training.values(), *held_out] for chosen in selections}
        yield from (shard for table in self.common_text for shard in table.shards())
        yield from (shard for part in self.parts for shard in (part.pieces, *part.buckets.values()))
        yield from self.example_embeddings

    def has_examples_of(self, other: "Dataset", stage: str) -> bool:
        ours, theirs = self.training[stage], other.training[stage]
        if [chosen.mask for chosen in ours] != [chosen.mask for chosen in theirs]:
            return False
        pairs = ((self.parts[a.part].contents, other.parts[b.part].contents) for a, b in zip(ours, theirs, strict=True))
        return all(a[key] == b[key] for a, b in pairs for key in a.keys() & b.keys())


def example_prompts(start: Start, dataset: Dataset | None) -> list[str]:
    """Returns the run's classes, or else a few captions of its data."""
    if start.encoder and start.encoder.classes:
        return list(start.encoder.classes)
    return dataset.example_captions if dataset else []
