"""`train`: from a config to a trained run. All that can be checked is checked before anything is written."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from orchestrator import scheduler
from orchestrator.backends import Backend, BackendChoice, check_launch, open_backend
from orchestrator.changes import check_resumable, describe_changes
from orchestrator.display import Display
from orchestrator.driver import Driver, previewed_round
from orchestrator.groups import Groups
from orchestrator.planning import Placement, place_stages, plan_stage
from orchestrator.preparation import describe_dataset, run_preparation
from orchestrator.run import Run
from orchestrator.signals import stop_on_signals
from orchestrator.terminal import counted
from schemas.config import Config
from schemas.config_file import ConfigSource, load_config
from schemas.errors import RunError, Stopped
from schemas.jobs import PrepareJob
from schemas.records import Encoder, Start
from workers.data.scan import scan
from workers.store import RunStore


def train(
    config: ConfigSource,
    *,
    backend: BackendChoice = "auto",
    address: str | None = None,
    stages: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Run:
    """Starts or resumes a run, and returns it once every stage is done.

    `config` is a file, a mapping or a `Config`. `stages` trains only some of the stages, and `overrides`
    sets keys, as in `{"stages.base.steps": 2000}`. `quiet` leaves only warnings.

    Raises `UsageError` for a bad config or bad data, `RunError` if a stage fails, and `Stopped` after a
    signal, once the work is saved.
    """
    check_launch(backend, address)
    loaded = load_config(config, overrides)
    with Display(quiet=quiet) as display:
        session = _Session(loaded, [stages] if isinstance(stages, str) else stages, display)
        if session.is_complete():
            display.say(f"Nothing to do: {session.store.location} has reached its steps.")
        else:
            session.train(backend, address)
    return Run(session.store)


class _Session:
    def __init__(self, config: Config, only: Sequence[str] | None, display: Display) -> None:
        self._config = config
        self._cascade = config.cascade()
        self._display = display
        chosen = {config.stage(name).name for name in only or ()}
        self._names = [stage.name for stage in config.stages if stage.name in chosen or not chosen]

        self.store = RunStore.at(config.store, config.storage_options)
        self.store.check_usable()
        self._previous = self.store.latest_start()
        self._latest = {stage.name: self.store.stage(stage.name).latest() for stage in config.stages}
        self._encoder = self._look_up_encoder()
        check_resumable(self.store, self._cascade, self._encoder, self._latest)

    def _look_up_encoder(self) -> Encoder | None:
        if self._config.text is None:
            return None
        from workers.models.encoder_lookup import look_up_encoder

        return look_up_encoder(self._config.text, self._previous.encoder if self._previous else None)

    def _step(self, name: str) -> int:
        version = self._latest[name]
        return version.step if version else 0

    def _dataset_id(self) -> str:
        found = scan(self._config.data, captioned=self._encoder is not None)
        return found.dataset_id(self._cascade, self._encoder)

    def is_complete(self) -> bool:
        previous = self._previous
        if previous is None or previous.config.model_dump() != self._cascade.model_dump():
            return False
        stages = [scheduler.Stage(n, previous.plans[n], scheduler.Shape(1), self._step(n)) for n in self._names]
        if not all(stage.finished for stage in stages):
            return False
        can_preview = all(self._latest[s.name] for name in self._names for s in self._config.chain(name))
        if (
            self._config.preview
            and can_preview
            and previewed_round(self.store, stages) < scheduler.current_round(stages)
        ):
            return False
        # More images make an epoch longer.
        in_epochs = any(self._config.stage(name).epochs for name in self._names)
        return not in_epochs or previous.dataset == self._dataset_id()

    def train(self, choice: BackendChoice, address: str | None) -> None:
        dataset_id = self._dataset_id()
        with (
            stop_on_signals() as stop,
            contextlib.closing(open_backend(self._config, choice, address)) as backend,
        ):
            groups = Groups(backend)
            try:
                driver = self._begin(backend, groups, dataset_id, stop)
                driver.run(stop)
            except Exception:
                with contextlib.suppress(RunError):  # Ray may be what failed
                    groups.request_stop()
                    groups.dismiss_all()
                raise
            groups.dismiss_all()
        self._conclude(driver, stopped=groups.stopping)

    def _begin(self, backend: Backend, groups: Groups, dataset_id: str, stop: Callable[[], bool]) -> Driver:
        placements, capacity = place_stages(self._config.stages, self._names, backend.resources, self._previous)
        shapes = {name: placements[name].shape for name in self._names}
        self.store.create()
        self._announce(backend, placements, capacity)

        dataset = self.store.prepared.dataset(dataset_id)
        if dataset is None:
            job = PrepareJob(dataset=dataset_id, config=self._cascade, encoder=self._encoder)
            dataset = run_preparation(job, self.store, groups, list(shapes.values()), capacity, self._display, stop)
        describe_dataset(dataset, self._cascade, self._display)

        draft = Start(
            time=time.time(),
            host=socket.gethostname(),
            pid=os.getpid(),
            backend=backend.name,
            device=backend.resources.device,
            config=self._cascade,
            encoder=self._encoder,
            dataset=dataset_id,
            plans={
                stage.name: plan_stage(stage, placements[stage.name], dataset.train, self._latest[stage.name])
                for stage in self._config.stages
            },
        )
        self._start = self.store.add_start(draft)
        for name in self._names:
            plan = self._start.plans[name]
            self._display.say(
                f"Stage '{name}': {self._config.stage(name).image_size} px, from step {self._step(name):,} of "
                f"{plan.steps:,}, {counted(plan.devices, 'worker')} with {counted(plan.threads, 'thread')}"
            )
        return Driver(self.store, self._start, shapes, capacity, groups, self._display)

    def _announce(self, backend: Backend, placements: Mapping[str, Placement], capacity: int) -> None:
        resources, say = backend.resources, self._display.say
        size = counted(resources.gpus, "GPU") if resources.device == "cuda" else counted(resources.cpus, "core")
        say(f"{'Resuming' if self._previous else 'New run'}: {self.store.location}")
        turns = "; the stages take turns" * (sum(placements[n].shape.slots for n in self._names) > capacity)
        say(f"Backend: {backend.name}. Device: {resources.device} ({resources.place} has {size}){turns}")
        if resources.concurrent:
            say("Ray's workers take about half a minute to start.")
        if self._previous:
            for change in describe_changes(self._previous.config, self._cascade):
                say(f"Changed: {change}")
        for name in self._names:
            if not resources.concurrent and (asked := self._config.stage(name).devices) not in ("auto", 1):
                self._display.warn(
                    f"Stage '{name}' asks for {asked} devices, but the sequential backend uses one. "
                    "The batch stays the same; --backend ray uses them all."
                )
        if not self.store.can_fence():
            self._display.warn(
                "This store cannot create a file only if it is absent, so never run two commands on one stage."
            )

    def _conclude(self, driver: Driver, *, stopped: bool) -> None:
        steps = driver.steps
        if driver.failures:
            raise RunError(
                "\n".join(
                    f"Stage '{name}' failed, and is saved at step {steps[name]:,}: {error}"
                    for name, error in driver.failures.items()
                )
            )
        reached = ", ".join(f"{name} at step {step:,}" for name, step in steps.items())
        if stopped and any(step < self._start.plans[name].steps for name, step in steps.items()):
            raise Stopped(f"Stopped, with {reached}. The same command continues.")
        self._display.say(f"Done, with {reached}.")
