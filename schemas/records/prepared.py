"""The records of prepared data.

A source is prepared in pieces of some hundred examples. The pieces of one source make a part, and a data set is the
parts that a config needs, with the examples that each stage takes from them.
"""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import model_validator

from schemas.records.run import EmbeddingMode, Hex, Record

Split = Literal["", "train", "validation", "test"]


class Skipped(Record):
    source: str
    reason: str


class SkipCount(Record):
    reason: str
    count: int
    example: str


class Shard(Record):
    """An Arrow file, named by its contents."""

    sha256: Hex
    rows: int
    size: int = 0


class CellShard(Shard):
    """A shard of one binary column, whose cells can be read by their places in the file."""

    offsets_at: int
    cells_at: int
    cell_size: int | None
    """If all have the same, which spares reading the offsets."""


class TextTable(Record):
    """Distinct captions, and their embeddings in the same order."""

    encoder: Hex
    captions: Shard | None
    embeddings: list[CellShard]
    """Neither is stored if workers compute the embeddings."""
    truncated: int

    def shards(self) -> Iterator[Shard]:
        return filter(None, [self.captions, *self.embeddings])


class Piece(Record):
    """Row i of each image table belongs to row i of the index."""

    first: str
    last: str
    """The span of names that it covers, by which a later preparation finds pixels to reuse."""
    index: Shard
    images: dict[int, list[CellShard]]
    wanted_from: dict[int, int]
    """At each size, an image whose shorter side is below this has an empty cell."""
    own_embeddings: list[CellShard] = []
    skipped: Shard | None = None
    test_contents: list[int] = []
    """A hash of the pixels of each image in a test split."""
    text: TextTable | None = None
    """Its captions that are not among the data set's common ones."""

    def shards(self) -> Iterator[Shard]:
        yield from filter(None, [self.index, self.skipped, *self.own_embeddings])
        yield from (shard for shards in self.images.values() for shard in shards)
        yield from self.text.shards() if self.text else ()


class Pieces(Record):
    """What became of one unit of work."""

    pieces: list[Piece]
    decoded: int
    """How many of its images were not found in an earlier piece."""

    def shards(self) -> Iterator[Shard]:
        return (shard for piece in self.pieces for shard in piece.shards())


class UnknownText(Record):
    """The characters of captions that the encoder's tokenizer does not know."""

    share: float
    """Of an example's captions, on average."""
    captions: int
    """How many lose any."""
    example: str
    lost: str
    """What the example loses."""


class Summary(Record):
    """What was found in a source."""

    path: str
    layout: str
    notes: list[str]
    examples: int
    test: int
    """In a test split, which is neither trained nor validated on."""
    uncaptioned: int
    """Kept without a caption."""
    skipped: list[SkipCount]
    unknown_text: UnknownText | None = None


class Part(Summary):
    pieces: Shard
    """Each piece's number of examples, and its record."""
    contents: dict[str, Hex]
    """A digest of its examples, and one of its pixels at each size."""


class Selection(Record):
    """The examples of one part that a stage trains or validates on."""

    part: int
    mask: Shard
    count: int
    enlarged: int
    too_small: int
    copies: int = 0
    """Not trained on, since the same picture is held out."""


class Dataset(Record):
    """The manifest, which is written last."""

    id: Hex
    parts: list[Part] = []
    training: dict[str, list[Selection]] = {}
    held_out: dict[str, dict[str, list[Selection]]] = {}
    """For each stage, its validation sets by name."""
    embedding_mode: EmbeddingMode | None = None
    embedding_bytes: int = 0
    """What the embeddings of the captions take, or would take."""
    common_text: list[TextTable] = []
    """The empty caption, and those that many pieces share."""
    captions: int
    truncated_captions: int
    example_captions: list[str]
    example_embeddings: list[CellShard] = []
    """Those of `example_captions`, in a run without an encoder."""
    other_shards: list[Shard] = []

    @model_validator(mode="before")
    @classmethod
    def _without_parts(cls, raw: Any) -> Any:
        """A manifest may list whole tables instead of parts. Those are verified, and training prepares anew."""
        if isinstance(raw, dict) and "index" in raw:
            tables = [raw["index"], raw.get("embeddings", []), *raw.get("images", {}).values()]
            return raw | {"other_shards": [shard for table in tables for shard in table]}
        return raw

    def examples(self) -> dict[str, int]:
        """How many each stage trains on."""
        return {stage: sum(chosen.count for chosen in selections) for stage, selections in self.training.items()}

    def own_shards(self) -> Iterator[Shard]:
        """Without those of the pieces."""
        held_out = [selections for sets in self.held_out.values() for selections in sets.values()]
        yield from {chosen.mask for selections in [*self.training.values(), *held_out] for chosen in selections}
        yield from (shard for table in self.common_text for shard in table.shards())
        yield from [*(part.pieces for part in self.parts), *self.example_embeddings, *self.other_shards]

    def has_examples_of(self, other: "Dataset", stage: str) -> bool:
        ours, theirs = self.training[stage], other.training[stage]
        if [chosen.mask for chosen in ours] != [chosen.mask for chosen in theirs]:
            return False
        pairs = ((self.parts[a.part].contents, other.parts[b.part].contents) for a, b in zip(ours, theirs, strict=True))
        return all(a[key] == b[key] for a, b in pairs for key in a.keys() & b.keys())
