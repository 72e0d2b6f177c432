"""Writes the text that is hashed into the cache keys of prepared data.

The text is spelled out here, so that renaming a class or a field changes no key. A changed key makes users prepare
again, and strands a run whose source is gone. So include a new field only when it differs from the earlier behaviour.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from schemas.config.data import Source
from schemas.config.shapes import Framing
from schemas.config.stored_defaults import VALUES_BEFORE_A_KEY_EXISTED
from schemas.records.run import Encoder, digest
from workers.data.preparation.requirements import DataRequirements, SourceUse
from workers.data.sources.entries import Entry, Unit
from workers.data.sources.files import File, Member

# Raise this only when prepared data can no longer be trained on.
PREPARATION = 2
# Raise this when the same files are read differently. A run keeps its dataset until its files change.
READING = 3


def encoder_key(encoder: Encoder) -> str:
    return digest([PREPARATION, *encoder.identity])


def describe_source(source: Source) -> dict[str, Any]:
    newer = {key: getattr(source, key) for key in ("encoding", "caption_lines", "split_by", "value_range")}
    return {key: value for key, value in newer.items() if value != VALUES_BEFORE_A_KEY_EXISTED[f"data.{key}"]} | {
        "path": source.path,
        "layout": source.layout,
        "images": source.images,
        "image_column": source.image_column,
        "caption_column": source.caption_column,
        "embeddings": source.embeddings,
        "captions": source.captions,
        "keep_uncaptioned": source.keep_uncaptioned,
        "allow_outside": source.allow_outside,
        "background": source.background,
        "max_unusable": source.max_unusable,
        # These choose among the prepared examples, and change none of them.
        "min_size": None,
        "flip": False,
        "weight": None,
    }


def describe_sizes(sizes: Mapping[Framing, int]) -> list[tuple[int | str, int]]:
    ordered = sorted(sizes, key=lambda framing: (framing.pixels, framing.name))
    return [(int(framing.name) if framing.name.isdecimal() else framing.name, sizes[framing]) for framing in ordered]


def describe_needs(needs: DataRequirements) -> list[Any]:
    """Returns everything that the manifest depends on, apart from the files and the encoder."""
    parts = [
        [describe_source(need.source), need.for_validation, describe_sizes(need.sizes), *sorted(need.latents)]
        for need in needs.parts
    ]
    training = {stage: _sequence(uses, map(_use, uses)) for stage, uses in needs.training.items()}
    validation = {
        stage: _mapping({name: _use(use) for name, use in sets.items()}) for stage, sets in needs.validation.items()
    }
    return [PREPARATION, needs.channels, parts, _mapping(training), _mapping(validation)]


def describe_unit(unit: Unit) -> str:
    text = (
        f"Unit(first={unit.first!r}, last={unit.last!r}, rows={unit.rows}, "
        f"entries={_sequence(unit.entries, map(_entry, unit.entries))}, skipped={unit.skipped!r}, "
        f"shard={_file(unit.shard)}, row_groups={unit.row_groups!r}, first_row={unit.first_row}, "
        f"beside={unit.beside!r}, carried={{}})"
    )
    # A file's URL holds the whole pattern, which grows with the data.
    files = [unit.shard, *(entry.image for entry in unit.entries[:1])]
    url = next((file.volume for file in files if file), "")
    return text.replace(repr(url), "''") if url else text


def _use(use: SourceUse) -> str:
    return f"Use(part={use.part}, size={use.framing.name}, min_size={use.min_size}, share={use.share!r})"


def _entry(entry: Entry) -> str:
    embeddings = _file(entry.embeddings) if isinstance(entry.embeddings, File) else repr(entry.embeddings)
    return (
        f"Entry(image={_file(entry.image)}, identity={entry.identity!r}, split={entry.split!r}, "
        f"sidecars={_sequence(entry.sidecars, map(_file, entry.sidecars))}, captions={entry.captions!r}, "
        f"columns={entry.columns!r}, embeddings={embeddings})"
    )


def _file(file: File | None) -> str:
    if file is None:
        return "None"
    return (
        f"File(name={file.name!r}, volume={file.volume!r}, path={file.path!r}, size={file.size}, "
        f"stamp={file.stamp!r}, member={_member(file.member)})"
    )


def _member(member: Member | None) -> str:
    if member is None:
        return "None"
    return (
        f"Member(method={member.method}, offset={member.offset}, archive_size={member.archive_size}, "
        f"packed_size={member.packed_size}, crc={member.crc})"
    )


def _sequence(items: Sequence[Any], texts: Iterable[str]) -> str:
    """Writes the items' texts as Python writes a list or a tuple."""
    joined = ", ".join(texts)
    if isinstance(items, list):
        return f"[{joined}]"
    return f"({joined},)" if len(items) == 1 else f"({joined})"


def _mapping(texts: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{name!r}: {text}" for name, text in texts.items()) + "}"
