"""Reads and checks all that `train` can before it writes anything."""

import functools
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator import scheduler
from orchestrator.backends import Resources
from orchestrator.scheduler import GroupShape, Pool
from orchestrator.scheduler.throughput import Timing
from orchestrator.startup import placement, provenance
from orchestrator.startup.conditioning import with_text_of_datasets
from orchestrator.startup.config_diff import MORE_STEPS, check_changes_take_effect, check_resumable, describe_changes
from orchestrator.startup.data import (
    epoch_offsets,
    model_paths,
    open_data_plan,
    resolve_encoders,
    stages_with_other_data,
)
from orchestrator.startup.objects import check_weights_fit, dataset_changes
from orchestrator.startup.placement import Placement, RunPlan, scheduled_stages
from orchestrator.startup.stored_run import completed_config
from orchestrator.startup.user_code import CodeInfo, inspect_code, with_inherited_models
from orchestrator.status.early_stopping import stored_early_stops
from schemas.config.evaluation import TRAINING_SET, kind_of_score
from schemas.config.run import Cascade, Config, DeviceKind
from schemas.config.stage import StageConfig
from schemas.errors import UsageError, suggest
from schemas.jobs import StageSpec
from schemas.records.checkpoints import Version
from schemas.records.prepared import Dataset
from schemas.records.run import NO_DATASET, StagePlan, Start, digest
from workers.data.curriculum import prepared_rows
from workers.data.prepared_data import PreparedData
from workers.store import RunStore
from workers.store.checkpoints import Head
from workers.store.retention import keeps_at_least
from workers.store.run_store import first_contact_timeout
from workers.store.scores import pending_evaluations
from workers.user_code import code_of
from workers.weights.init_from import InitialWeights

if TYPE_CHECKING:
    from workers.stages.cost import Trace

# Tracing takes about a second for each stage, which a better first estimate does not repay in a shorter run.
_MIN_STEPS_TO_TRACE = 2000


class Preflight:
    """A config, checked against its store, with the point at which each stage resumes.

    `names` are the stages to train, `latest` has each stage's checkpoint, and `previous` is the last `Start` record.
    The caller must close `data`.
    """

    def __init__(self, config: Config, only: Sequence[str] | None) -> None:
        chosen = {config.stage(name).name for name in ([only] if isinstance(only, str) else only or ())}
        self.code = code_of(config)
        self._traces: dict[str, Trace] = {}
        self.names = [stage.name for stage in config.stages if stage.name in chosen or not chosen]

        brief = first_contact_timeout(config.retry_for)
        RunStore.at(config.store, config.storage_options, retry_for=brief).check_usable()
        self.store = RunStore.at(config.store, config.storage_options, retry_for=config.retry_for)
        config = with_inherited_models(config, self.code, self.names, self.store)
        config = with_text_of_datasets(config, self.code, self.store)
        config, self.kept_defaults = completed_config(config, self.store)
        self.config = config
        self.cascade = config.cascade()
        self.previous = self.store.latest_start()
        self.encoders = resolve_encoders(config, self.previous)
        self.data = open_data_plan(config, self.encoders, self.previous)
        heads = {stage.name: self.store.stage(stage.name).head() for stage in config.stages}
        early_stops = stored_early_stops(self.store, self.cascade, {name: head.version for name, head in heads.items()})
        self.last_numbers: dict[str, int] = {}
        self.latest: dict[str, Version | None] = {}
        for name, head in heads.items():
            stopped = any(stop.whole_run or stop.stage == name for stop in early_stops)
            self.last_numbers[name], self.latest[name] = self._resume_point(config.stage(name), head, stopped=stopped)
        check_resumable(self.store, self.cascade, self.encoders, self.latest)
        self.early_stops = stored_early_stops(self.store, self.cascade, self.latest)
        for name in self.names:
            if (source := config.stage(name).init_from) and self.latest[name] is None:
                InitialWeights(name, source, self.store).check(self.cascade, self.encoders)

    @functools.cached_property
    def _specs(self) -> list[StageSpec]:
        """The stages' specs, with placeholders for what depends on the data and the devices."""
        stages = self.config.stages
        plans = {s.name: StagePlan(steps=s.steps or 1, steps_per_job=1, devices=1, threads=1) for s in stages}
        start = self._start_record(plans, NO_DATASET, "", "cpu")
        return [StageSpec(start, name, self.code) for name in plans]

    def trace(self, name: str, *, activations: bool) -> "Trace":
        """Traces a stage's model for its cost, unless that was done already. The first call says how thoroughly."""
        from workers.stages.cost import trace

        if name not in self._traces:
            self._traces[name] = trace(next(spec for spec in self._specs if spec.name == name), activations=activations)
        return self._traces[name]

    @functools.cached_property
    def _code_info(self) -> CodeInfo:
        info = inspect_code(self._specs, self.names, self.previous)
        with_keys = {name: self.latest[name] for name, keys in info.fixed_keys.items() if keys}
        check_resumable(self.store, self.cascade, self.encoders, with_keys, info.fixed_keys)
        for spec in (spec for spec in self._specs if spec.name in self.names and spec.config.model.plugin):
            if (version := self.latest[spec.name]) and (trained := self.store.start(version.start)):
                check_weights_fit(self.store, spec, trained)
        if self.previous:
            info.changes = dataset_changes(self.previous, info.fingerprints, self.config, self.latest)
        return info

    @property
    def own_examples(self) -> dict[str, int]:
        """The length of each stage's `dataset`, for the stages that have one."""
        return self._code_info.own_examples

    def examples(self, dataset: Dataset | None = None) -> dict[str, int]:
        """Returns the number of each stage's training examples, which is an estimate until the data are prepared."""
        return self.own_examples | (dataset or self.data).examples()

    def _start_record(self, plans: dict[str, StagePlan], dataset: str, backend: str, device: DeviceKind) -> Start:
        sources = {module.path: digest(module.text) for module in self.code.modules.values()}
        changes = describe_changes(self.previous.config, self.cascade) if self.previous else []
        before = self.previous.sources if self.previous else {}
        changes += [f"the code in {path}" for path in sources if before.get(path, sources[path]) != sources[path]]
        return Start(
            time=time.time(),
            host=socket.gethostname(),
            pid=os.getpid(),
            backend=backend,
            device=device,
            config=self.cascade,
            encoder=self.encoders.main,
            stage_encoders=dict(self.encoders.own),
            dataset=dataset,
            embedding_mode=self.previous.embedding_mode if self.previous else None,
            plans=plans,
            changes=changes,
            command=provenance.command(self.config),
            versions=provenance.versions(),
            sources=sources,
            pinned=self._pinned(),
        )

    def _pinned(self) -> dict[str, int]:
        """Protects the checkpoints so far from all but `gc`, if `keep` is stricter or the validation data differ."""
        if self.previous is None:
            return {}
        pinned = dict(self.previous.pinned)
        for stage in (stage for stage in self.config.stages if self.latest[stage.name]):
            before = self.store.recorded_stage(stage.name, self.previous)
            is_stricter = before is None or not keeps_at_least(stage.keep, before.keep)
            old, new = (_validation_settings(config, stage.name) for config in (self.previous.config, self.cascade))
            if is_stricter or old != new:
                pinned[stage.name] = self.last_numbers[stage.name]
        return pinned

    def new_start_record(self, plans: dict[str, StagePlan], dataset: str, backend: str, device: DeviceKind) -> Start:
        """Returns the `Start` record of this command, without storing it."""
        start, info = self._start_record(plans, dataset, backend, device), self._code_info
        from_code = {
            "own_examples": info.own_examples,
            "fingerprints": info.fingerprints,
            "without_samples": info.without_samples,
            "changes": [*start.changes, *info.changes],
        }
        return start.model_copy(update=from_code)

    def _resume_point(self, stage: StageConfig, head: Head, *, stopped: bool) -> tuple[int, Version | None]:
        """Returns the stage's highest checkpoint number, and the checkpoint from which it resumes."""
        store = self.store.stage(stage.name)
        plan = self.previous.plans.get(stage.name) if self.previous else None
        steps = stage.steps or (plan.steps if plan else 0)
        if head.version and (stopped or head.version.step >= steps) and stage.name in self.names:
            # No job will load a finished stage, so only this can find that its last checkpoint is damaged.
            head, sound = store.load(store.check)
            return head.number, sound.version if sound else None
        return head.number, head.version

    def plan_run(
        self,
        examples: Mapping[str, int],
        resources: Resources,
        pools: Sequence[Pool],
        gpu_memory: int | None = None,
        timings: Mapping[str, Timing] = {},
    ) -> RunPlan:
        """Plans the rest of the run, with the models' costs if they have been traced or are worth tracing."""
        offsets = epoch_offsets(self.store, self.previous, self.latest, examples) if self.previous else {}
        known = (self.cascade, self.names, examples, self.latest, self.previous)
        plan = functools.partial(placement.plan_run, *known, resources, pools, self.early_stops, offsets)
        untraced = plan()
        if _is_worth_tracing(untraced, resources):
            for stage in (self.config.stage(stage.name) for stage in untraced.stages if not stage.finished):
                self.trace(stage.name, activations=stage.shard_model or stage.shard_optimizer)
        if gpu_memory is None and resources.local and resources.device == "cuda":
            from workers.runtime import devices

            gpu_memory = devices.gpu_memory()
        footprints = {name: traced.footprint for name, traced in self._traces.items() if traced.footprint}
        return plan(footprints, gpu_memory, timings)

    def single_worker_plans(self, examples: Mapping[str, int], threads: int) -> dict[str, StagePlan]:
        alone = Placement(threads, GroupShape(1))
        stages = self.config.stages
        return {s.name: placement.plan_stage(s, alone, examples[s.name], self.latest[s.name]) for s in stages}

    def check_changes(self, run_plan: RunPlan, dataset: Dataset) -> None:
        """Refuses a change that would have no effect, such as a new learning rate for a finished stage."""
        if self.previous is None:
            return
        replaced_data = stages_with_other_data(self.store, self.config, self.previous, dataset, self.data.store)
        stages = scheduled_stages(self.cascade, list(run_plan.plans), run_plan.plans, self.latest, self.early_stops)
        finished = {s.name: version for s in stages if s.finished and (version := self.latest[s.name])}
        check_changes_take_effect(self.previous.config, self.cascade, finished)
        if replaced_data and finished.keys() >= set(replaced_data):
            name = min(replaced_data)
            raise UsageError(f"data.path: stage '{name}' has ended, so it would not see the new data. {MORE_STEPS}")

    def paths_for_workers(self, *, prepared: bool) -> list[tuple[str, str]]:
        """Returns the local files that workers will read, with their config keys."""
        paths = [] if prepared else [("data.path", path) for path in self.data.local_paths()]
        paths += model_paths(self.cascade, self.encoders)
        for name in self.names:
            if (source := self.config.stage(name).init_from) and source.path and self.latest[name] is None:
                paths.append((f"stages.{name}.init_from", source.path))
        return [(key, path) for key, path in paths if Path(path).is_absolute()]

    def check_validation_sets(self, dataset: Dataset) -> None:
        """Refuses to name a validation set that is not there, or to judge by one when nothing is held out."""
        if (evaluation := self.config.evaluation) is None:
            return
        reference = evaluation.reference
        for name in self.names:
            stage = self.config.stage(name)
            sets = list(stage.dataset.validation if stage.dataset else dataset.held_out[name])
            if evaluation.metrics and stage.has_image_batches and reference not in (TRAINING_SET, *sets):
                remedy = suggest(reference, [TRAINING_SET, *sets])
                raise UsageError(f"evaluation.reference: stage '{name}' has no set '{reference}'. {remedy}")
            for key, metric in stage.deciding_metrics().items():
                measured = sets if kind_of_score(metric) == "validation" else [reference]
                if not measured:
                    remedy = "Add `dataset.validation`" if stage.dataset else "Raise `data.validation`"
                    raise UsageError(f"stages.{name}.{key}: needs held-out examples, and has none. {remedy}.")
                if (data := metric.partition("/")[2]) and data not in measured:
                    raise UsageError(f"stages.{name}.{key}: it is not measured on '{data}'. {suggest(data, measured)}")

    def check_curricula(self, dataset: Dataset) -> None:
        stages = [stage for stage in self.cascade.stages_on_data if stage.name in self.names and stage.curriculum]
        for stage in stages:
            data = PreparedData(self.data.store, dataset, self.data.worker_config, may_write=True)
            for phase in range(len(stage.curriculum)):
                prepared_rows(data, stage, phase)

    def is_complete(self) -> bool:
        """Returns whether the config is unchanged, and no step, evaluation or preview is left to do."""
        previous = self.previous
        if previous is None or previous.config.model_dump() != self.cascade.model_dump():
            return False
        stages = scheduled_stages(self.cascade, self.names, previous.plans, self.latest, self.early_stops)
        if not all(stage.finished for stage in stages):
            return False
        kinds = self.cascade.evaluation.intervals() if self.cascade.evaluation else {}
        if any(pending_evaluations(self.store.stage(name), self.latest[name], kinds) for name in self.names):
            return False
        inputs_trained = all(self.latest[s.name] for name in self.names for s in self.config.chain(name))
        shown = self.config.preview is None or not inputs_trained
        if not shown and placement.last_previewed_round(self.store, previous, stages) < scheduler.current_round(stages):
            return False
        # More images make an epoch longer.
        in_epochs = any(self.config.stage(name).epochs for name in self.names)
        if in_epochs and previous.own_examples != self.own_examples:
            return False
        return not in_epochs or previous.dataset == (self.data.prepared and self.data.prepared.id)


def _is_worth_tracing(run_plan: RunPlan, resources: Resources) -> bool:
    """CUDA needs the FLOPs for the MFU. Other devices only need them to compare stages that have yet to be timed."""
    stages = [stage for stage in run_plan.stages if not stage.finished]
    if resources.device == "cuda":
        return True
    if len(stages) < 2 or all(run_plan.throughput.is_measured(stage.name) for stage in stages):
        return False
    is_long = sum(stage.plan.steps - stage.committed for stage in stages) >= _MIN_STEPS_TO_TRACE
    return is_long or any(stage.elastic for stage in stages)


def _validation_settings(config: Cascade, name: str) -> object:
    """Returns what a config says of a stage's validation data, for comparing it with another's."""
    if all(stage.name != name for stage in config.stages):
        return None
    if dataset := config.stage(name).dataset:
        return dataset.validation
    sources = config.sources_of(name)
    return sources.share, [source.path for source in sources.validation.values()]
