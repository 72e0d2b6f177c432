"""Examines a config's sources to find whether they are already prepared, and what preparing them takes."""

import contextlib
import functools
from typing import get_args

from schemas.config.run import Cascade
from schemas.errors import StoreError
from schemas.jobs import WorkerConfig
from schemas.log import logger
from schemas.records.prepared import Dataset
from schemas.records.run import NO_DATASET, EmbeddingMode, Encoders, Start, digest
from workers.data.images import missing_extras
from workers.data.preparation.keys import describe_needs
from workers.data.preparation.pieces import Recipe
from workers.data.preparation.requirements import DataRequirements
from workers.data.sources.catalog import Catalog, SampledCatalog
from workers.data.sources.listing import Listing, SourceMissing, list_source
from workers.data.sources.reader import Reader
from workers.data.sources.scan import Reading, Scan, scan
from workers.data.unknown_text import check_readable
from workers.store.prepared import PreparedStore
from workers.store.run_store import first_contact_timeout


class DataPlan(contextlib.ExitStack):
    """Lists and scans a config's sources lazily, and writes nothing.

    `reading` applies to the training sources only. With a `limit`, only a sample of a large source is listed.
    """

    def __init__(
        self,
        config: Cascade,
        worker_config: WorkerConfig,
        encoders: Encoders,
        previous: Start | None = None,
        reading: Reading = "splits",
        limit: int | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.worker_config = worker_config
        self.encoders = encoders
        self.encoder = encoders.main
        self.needs = DataRequirements(config)
        self._reading = reading
        self._limit = limit
        outline = describe_needs(self.needs)
        if reading != "splits":
            outline.append(reading)
        further = [encoder.identity for encoder in encoders.distinct()[1:]]
        self.key = digest([outline, self.encoder and self.encoder.identity, *further])
        asked = config.text.embeddings if config.text else "auto"
        # Cached and computed embeddings differ in their last bits, so a run keeps its first choice.
        recorded = previous.embedding_mode if previous and previous.encoder else None
        self._mode = recorded if asked == "auto" else asked

    @functools.cached_property
    def store(self) -> PreparedStore:
        return PreparedStore.of(self.worker_config)

    def mode_for(self, embedding_bytes: int) -> EmbeddingMode | None:
        if self.config.text is None or self.encoder is None or not self.encoder.source:
            return None
        return self._mode or ("cached" if embedding_bytes <= self.config.text.budget else "computed")

    @functools.cached_property
    def listings(self) -> list[Listing]:
        timeout = first_contact_timeout(self.worker_config.retry_for)
        reader = self.enter_context(Reader(self.worker_config.model_copy(update={"retry_for": timeout})))
        new = (SampledCatalog(self._limit) if self._limit else Catalog() for _ in self.needs.parts)
        catalogs = [self.enter_context(contextlib.closing(catalog)) for catalog in new]
        return [list_source(need.source, reader, c) for need, c in zip(self.needs.parts, catalogs, strict=True)]

    @functools.cached_property
    def scans(self) -> list[Scan]:
        return [
            scan(listing, captioned=self.encoder is not None, reading="whole" if need.for_validation else self._reading)
            for need, listing in zip(self.needs.parts, self.listings, strict=True)
        ]

    @property
    def is_partial(self) -> bool:
        """Whether `limit` has left out files or rows."""
        catalogs = [listing.catalog for listing in self.listings]
        is_sampled = any(isinstance(catalog, SampledCatalog) and catalog.share < 1 for catalog in catalogs)
        return is_sampled or any(found.listing.has_unread_rows for found in self.scans)

    def recipe(self, part: int) -> Recipe:
        listing = self.listings[part]
        sizes = self.needs.parts[part].sizes
        lone = (listing.source.path or "") if listing.lone_archive else ""
        return Recipe(self.worker_config, self.scans[part].rules, sizes, self.needs.channels, self.encoder, lone)

    @functools.cached_property
    def _files(self) -> list[str]:
        stamps = [listing.fingerprint for listing in self.listings]
        for part, need in enumerate(self.needs.parts):
            if need.source.allow_outside:  # no listing sees those files change
                stamps.append(digest(list(map(self.recipe(part).key, self.scans[part].units()))))
        return stamps

    def dataset_id(self, mode: EmbeddingMode | None, *, lacks_extras: bool = False) -> str:
        """Returns an id that changes whenever preparing again could give a different result."""
        return digest([self.key, self._files, mode, *([missing_extras()] if lacks_extras else [])])

    @functools.cached_property
    def prepared(self) -> Dataset | None:
        """The prepared dataset of the current files, or the latest one if the sources cannot be reached."""
        if not self.needs.parts:
            return Dataset(id=NO_DATASET, captions=0, truncated_captions=0, example_captions=[])
        try:
            modes = get_args(EmbeddingMode) if self.mode_for(0) else [None]
            ids = [self.dataset_id(mode) for mode in modes]
        except (SourceMissing, StoreError) as error:
            last = self.store.latest(self.key)
            if last is None or not self._fits_mode(last):
                raise
            logger.warning(f"{str(error).partition('. ')[0]}, so the data are taken as they were last prepared.")
            return last
        if missing_extras():
            ids += [self.dataset_id(mode, lacks_extras=True) for mode in modes]
        return next((dataset for dataset in map(self.store.dataset, ids) if dataset and self._fits_mode(dataset)), None)

    def _fits_mode(self, dataset: Dataset) -> bool:
        return dataset.embedding_mode == self.mode_for(dataset.embedding_bytes)

    def check_sources(self) -> None:
        """Raises the errors that can be found without reading any image."""
        for found in self.scans:
            found.check_usable(found.examples, found.skipped)

    def examples(self) -> dict[str, int]:
        """Returns the number of training examples of each stage, which is an estimate until the data are prepared."""
        if self.prepared:
            for part in self.prepared.parts:  # another run may have had a higher `text.max_unknown`
                check_readable(part.unknown_text, self.config.text, part.path)
            return self.prepared.examples()
        self.check_sources()

        def count(found: Scan, share: float) -> float:
            return (found.splits[""] + found.splits["train"]) * (1 if found.splits["validation"] else 1 - share)

        return {
            stage: max(round(sum(count(self.scans[use.part], use.share) for use in uses)), 1)
            for stage, uses in self.needs.training.items()
        }

    def count_files(self) -> int:
        return sum(listing.catalog.mark() for listing in self.listings)

    def local_paths(self) -> list[str]:
        """Returns the folders on this machine that preparation reads."""
        return [listing.root for listing in self.listings if not listing.volume.url]
