"""All that `train` can learn and check before it writes anything."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator import scheduler
from orchestrator.backends import Resources
from orchestrator.changes import check_resumable
from orchestrator.driver import previewed_round
from orchestrator.planning import Outlook, look_ahead, scheduled_stages
from orchestrator.scheduler import Pool
from schemas.config import Config
from schemas.records import Encoder, Version
from schemas.stage import StageConfig
from workers.data.scan import scan
from workers.initial_weights import InitialWeights
from workers.store import RunStore
from workers.store.run_store import BRIEF_PATIENCE_SECONDS


class DataFound(NamedTuple):
    id: str
    examples: int
    """To train on, before any has been decoded."""


class Preflight:
    def __init__(self, config: Config, only: Sequence[str] | None, warn: Callable[[str], None]) -> None:
        self.config = config
        self.cascade = config.cascade()
        chosen = {config.stage(name).name for name in only or ()}
        self.names = [stage.name for stage in config.stages if stage.name in chosen or not chosen]

        # A store that has never answered is more likely mistyped than down, so this first look is impatient.
        brief = min(config.retry_for, BRIEF_PATIENCE_SECONDS)
        RunStore.at(config.store, config.storage_options, retry_for=brief, warn=warn).check_usable()
        self.store = RunStore.at(config.store, config.storage_options, retry_for=config.retry_for, warn=warn)
        self.previous = self.store.latest_start()
        self.encoder = self._look_up_encoder()
        standings = {stage.name: self._standing(stage) for stage in config.stages}
        self.highest = {name: number for name, (number, _) in standings.items()}
        self.versions = {name: version for name, (_, version) in standings.items()}
        check_resumable(self.store, self.cascade, self.encoder, self.versions)
        for name in self.names:
            if (source := config.stage(name).init_from) and self.versions[name] is None:
                weights = InitialWeights(name, source, config.store, config.storage_options, warn)
                weights.check(self.cascade, self.encoder)

    def _look_up_encoder(self) -> Encoder | None:
        if self.config.text is None:
            return None
        from workers.models.encoder_lookup import look_up_encoder

        return look_up_encoder(self.config.text, self.previous.encoder if self.previous else None)

    def _standing(self, stage: StageConfig) -> tuple[int, Version | None]:
        store = self.store.stage(stage.name)
        head, plan = store.head(), self.previous.plans.get(stage.name) if self.previous else None
        steps = stage.steps or (plan.steps if plan else 0)
        if head.version and head.version.step >= steps and stage.name in self.names:
            # No job will load a finished stage, so only this can find that its last version is damaged.
            head, sound = store.load(store.check)
            return head.number, sound.version if sound else None
        return head.number, head.version

    @functools.cached_property
    def data(self) -> DataFound:
        found = scan(self.config.data, captioned=self.encoder is not None)
        return DataFound(found.dataset_id(self.cascade, self.encoder), sum(not e.held_out for e in found.examples))

    def look_ahead(self, examples: int, resources: Resources, pools: Sequence[Pool]) -> Outlook:
        return look_ahead(self.cascade, self.names, examples, self.versions, self.previous, resources, pools)

    def paths_for_workers(self, *, prepared: bool) -> dict[str, str]:
        """The local files that workers will read, by their config keys."""
        paths = {} if prepared else {"data.path": self.config.data.path}
        if self.encoder:
            paths["text.encoder"] = self.encoder.source
        for name in self.names:
            if (source := self.config.stage(name).init_from) and self.versions[name] is None:
                paths[f"stages.{name}.init_from"] = source.path
        return {key: path for key, path in paths.items() if Path(path).is_absolute()}

    def is_complete(self) -> bool:
        previous = self.previous
        if previous is None or previous.config.model_dump() != self.cascade.model_dump():
            return False
        stages = scheduled_stages(self.cascade, self.names, previous.plans, self.versions)
        if not all(stage.finished for stage in stages):
            return False
        inputs_trained = all(self.versions[s.name] for name in self.names for s in self.config.chain(name))
        shown = self.config.preview is None or not inputs_trained
        if not shown and previewed_round(self.store, stages) < scheduler.current_round(stages):
            return False
        # More images make an epoch longer.
        in_epochs = any(self.config.stage(name).epochs for name in self.names)
        return not in_epochs or previous.dataset == self.data.id
