"""Counts the examples that cannot be used, and refuses a source that has too many."""

from collections import Counter
from collections.abc import Sequence

from schemas.config.data import Source
from schemas.errors import UsageError
from schemas.records.prepared import SkipCount
from workers.data.limits import ENCODING_REMEDY, SEE_ENCODING
from workers.data.sources.examples import NO_CAPTION
from workers.data.sources.listing import MISSING_SHARD
from workers.data.sources.parquet import DAMAGED_PARQUET
from workers.data.sources.reader import DAMAGED_ARCHIVE

_MAX_REASONS = 100


class NoCaptions(UsageError):
    """A run needs captions and its data have none. `near_miss` is set if some file seems meant to hold them."""

    def __init__(self, message: str, *, near_miss: bool = False) -> None:
        super().__init__(message)
        self.near_miss = near_miss


class SkipCounter:
    """Counts skipped examples by reason, and remembers the first example of each reason."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._first: dict[str, str] = {}

    def add(self, source: str, reason: str) -> None:
        if reason not in self._counts and len(self._counts) >= _MAX_REASONS:
            reason = "other reasons"
        self._counts[reason] += 1
        self._first.setdefault(reason, source)

    def counts(self) -> list[SkipCount]:
        return [SkipCount(reason=r, count=count, example=self._first[r]) for r, count in self._counts.most_common()]


def total_skipped(skipped: Sequence[SkipCount]) -> int:
    return sum(item.count for item in skipped)


def describe_skipped(skipped: Sequence[SkipCount]) -> str:
    return "; ".join(f"{item.reason} ({item.count:,}, such as {item.example})" for item in skipped[:3])


def check_shards(source: Source, files: int, skipped: Sequence[SkipCount]) -> None:
    """Raises if too many shards are lost. Shards are counted because the images of a lost one cannot be."""
    lost = [item for item in skipped if item.reason in (MISSING_SHARD, DAMAGED_ARCHIVE, DAMAGED_PARQUET)]
    total = files + total_skipped([item for item in lost if item.reason == MISSING_SHARD])
    if total > 1 and min(total_skipped(lost), total) > source.max_unusable * total:
        raise UsageError(
            f"data.path: {min(total_skipped(lost), total):,} of the {total:,} shards in {source.path} are unusable: "
            f"{describe_skipped(lost)}. Fetch them again, or raise `data.max_unusable`."
        )


def check_encoding(source: Source, skipped: Sequence[SkipCount]) -> None:
    """Raises if any caption file cannot be decoded, since the model would lack just the non-ASCII captions."""
    if (undecoded := [item for item in skipped if item.reason.endswith(SEE_ENCODING)]) and source.max_unusable < 1:
        raise UsageError(
            f"data.encoding: cannot read {total_skipped(undecoded):,} of the caption files in {source.path}. In "
            f"{undecoded[0].example}, {undecoded[0].reason.removesuffix(f' {SEE_ENCODING}')}. {ENCODING_REMEDY}. "
            "`data.max_unusable: 1` skips them."
        )


def check_usable(source: Source, usable: int, skipped: Sequence[SkipCount]) -> None:
    check_encoding(source, skipped)
    unusable = total_skipped(skipped)
    if usable and unusable <= source.max_unusable * (usable + unusable):
        return
    if not unusable:
        raise UsageError(f"data.path: there are no images to use in {source.path}. Give a folder of images.")
    remedy = "Repair them, or raise `data.max_unusable`" if usable else "Repair them"
    if any(item.reason.endswith(NO_CAPTION) for item in skipped):
        remedy = "Add captions, set `data.keep_uncaptioned: true`, or raise `data.max_unusable`"
        if not usable:
            remedy = "Add captions, name their `data.caption_column`, or train with `text: null`"
    raise UsageError(
        f"data.path: {unusable:,} of the {usable + unusable:,} images in {source.path} are unusable: "
        f"{describe_skipped(skipped)}. {remedy}."
    )
