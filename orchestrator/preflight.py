"""All that `train` can learn and check before it writes anything."""

import functools
import math
from collections.abc import Callable, Sequence

from orchestrator import scheduler
from orchestrator.changes import check_resumable
from orchestrator.driver import previewed_round
from orchestrator.stage_books import Standing
from schemas.config import Config
from schemas.records import Encoder
from schemas.stage import StageConfig
from workers.data.scan import scan
from workers.initial_weights import InitialWeights
from workers.store import RunStore
from workers.store.run_store import BRIEF_PATIENCE_SECONDS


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
        self.standings = {stage.name: self._standing(stage) for stage in config.stages}
        check_resumable(self.store, self.cascade, self.encoder, {n: s.version for n, s in self.standings.items()})
        for name in self.names:
            if (source := config.stage(name).init_from) and self.standings[name].version is None:
                weights = InitialWeights(name, source, config.store, config.storage_options, warn)
                weights.check(self.cascade, self.encoder)

    def _look_up_encoder(self) -> Encoder | None:
        if self.config.text is None:
            return None
        from workers.models.encoder_lookup import look_up_encoder

        return look_up_encoder(self.config.text, self.previous.encoder if self.previous else None)

    def _standing(self, stage: StageConfig) -> Standing:
        store = self.store.stage(stage.name)
        head, plan = store.head(), self.previous.plans.get(stage.name) if self.previous else None
        steps = stage.steps or (plan.steps if plan else 0)
        if head.version and head.version.step >= steps and stage.name in self.names:
            # No job will load a finished stage, so only this can find that its last version is damaged.
            head, sound = store.load(store.check)
            return Standing(head.number, sound.version if sound else None)
        return Standing(head.number, head.version)

    def unfinished(self) -> list[str]:
        """The stages to give devices to."""
        return [name for name in self.names if self.standings[name].step < self._known_steps(name)] or self.names[:1]

    def _known_steps(self, name: str) -> float:
        stage, previous = self.config.stage(name), self.previous
        if stage.steps:
            return stage.steps
        if previous and name in previous.plans and previous.dataset == self.dataset_id:
            return previous.plans[name].steps if previous.config.stage(name).epochs == stage.epochs else math.inf
        return math.inf

    @functools.cached_property
    def dataset_id(self) -> str:
        return scan(self.config.data, captioned=self.encoder is not None).dataset_id(self.cascade, self.encoder)

    def is_complete(self) -> bool:
        previous = self.previous
        if previous is None or previous.config.model_dump() != self.cascade.model_dump():
            return False
        stages = [scheduler.Stage(n, previous.plans[n], scheduler.Shape(1), self.standings[n].step) for n in self.names]
        if not all(stage.finished for stage in stages):
            return False
        inputs_trained = all(self.standings[s.name].version for name in self.names for s in self.config.chain(name))
        shown = self.config.preview is None or not inputs_trained
        if not shown and previewed_round(self.store, stages) < scheduler.current_round(stages):
            return False
        # More images make an epoch longer.
        in_epochs = any(self.config.stage(name).epochs for name in self.names)
        return not in_epochs or previous.dataset == self.dataset_id
