"""A stage's whole life in a few seconds, and in memory: steps, saving, reloading, validation and a sample."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from schemas.errors import RunError
from schemas.jobs import WorkerConfig
from schemas.log import logger
from schemas.records.run import Needed, Position, Start
from workers.checkpoint.snapshot import Snapshot, Tensors, read_snapshot
from workers.data.batches import Batch
from workers.distributed.process_group import ProcessGroup
from workers.evaluation.custom_metrics import validate_batch
from workers.io.scratch import scratch_folder
from workers.jobs.loaders import LoaderCache
from workers.runtime.global_rng import fork_global_rng
from workers.sampling.sample import LoadedStage
from workers.store import RunStore
from workers.training.trainer import Trainer
from workers.weights.frozen import frozen
from workers.weights.load import initial_weights

_STEPS = 3
_VALIDATED = range(2)


def smoke_test(store: RunStore, worker_config: WorkerConfig, start: Start, names: Sequence[str]) -> None:
    process_group = ProcessGroup(worker_config.device)
    with (
        contextlib.closing(LoaderCache(worker_config, process_group.device)) as loader_cache,
        fork_global_rng(process_group.device),
    ):
        for name in names:
            rehearsal = _Rehearsal(store, start, name, process_group, loader_cache)
            rehearsal.measure(*rehearsal.train())


class _Rehearsal:
    def __init__(
        self,
        store: RunStore,
        start: Start,
        name: str,
        process_group: ProcessGroup,
        loader_cache: LoaderCache,
    ) -> None:
        self._store, self._start, self._name, self._process_group, self._loader_cache = (
            store,
            start,
            name,
            process_group,
            loader_cache,
        )
        self._config = start.config.stage(name)
        self._say: Callable[[str], None] = lambda text: logger.info(f"{name}  {text}")

    def _latest(self, name: str) -> tuple[Position, Snapshot] | None:
        stage, source = self._store.stage(name), self._start.config.stage(name).init_from
        if loaded := stage.load(lambda version: read_snapshot(stage, version, version.files))[1]:
            return loaded.version, loaded.value
        if source and source.path is None and not self._store.stage(source.stage or name).latest():
            return None
        weights = initial_weights(self._store, self._start, name)
        return (Position(), {"weights": weights}) if weights else None

    def _needed(self, name: str) -> tuple[Needed, Tensors | None]:
        position, snapshot = self._latest(name) or (Position(), {})
        blob = "ema" if self._config.needed[name] == "ema" and position.ema_updates else "weights"
        return Needed(version=None, step=position.step), snapshot.get(blob)

    def train(self) -> tuple[Position, Snapshot]:
        """The last step is that of a trainer which has read the others' state from files."""
        start, saved = self._start, self._latest(self._name)
        needed = {name: self._needed(name) for name in self._config.needed}
        needs = {
            name: frozen(start, name, w, record.step, self._process_group.device)
            for name, (record, w) in needed.items()
        }
        loader = self._loader_cache.loader(start, self._name)
        for steps in (_STEPS - 1, 1):
            trainer = Trainer(start, self._name, self._process_group, saved)
            trainer.give(needs)
            if self._config.micro_batch_size == "auto":
                trainer.micro_batch_size = trainer.fit_micro_batch(loader, None)
            elif self._config.devices != "auto":  # no larger than a worker's share
                share = math.ceil(self._config.batch_size / self._config.devices)
                trainer.micro_batch_size = min(trainer.micro_batch_size or share, share)
            for _ in range(steps):
                began = time.monotonic()
                step, _ = trainer.step(loader.load(trainer.passes(0, loader.examples)))
                shown = {"loss": step.loss, "grad_norm": step.grad_norm} | step.metrics
                self._say(f"step {step.step:,}  {_figures(shown)}  ({time.monotonic() - began:.2f} s)")
            saved = trainer.position, {blob: _through_a_file(tensors) for blob, tensors in trainer.snapshot().items()}
            del trainer
        assert saved is not None
        if saved[0].nonfinite_streak >= _STEPS and saved[0].scaler is None:
            raise RunError(f"The loss or gradient of '{self._name}' was not finite in any step.")
        return saved

    def measure(self, position: Position, snapshot: Snapshot) -> None:
        start, weights = self._start, snapshot.get("ema", snapshot["weights"])
        stage = LoadedStage(start, self._name, weights, position.step, self._needed, lambda: None)
        with stage.on(self._process_group.device):
            for name in self._loader_cache.validation_sets(start, self._name):
                examples = self._loader_cache.fixed_examples(start, self._name, name)
                batch = examples.batch(_VALIDATED)
                if scores := validate_batch(stage, batch, _VALIDATED):
                    self._say(f"on {name}  {_figures({k: total / max(n, 1) for k, (total, n) in scores.items()})}")
            if self._name not in start.without_samples:
                self._sample(stage, batch, examples.empty_text())

    def _sample(self, stage: LoadedStage, batch: object, empty: Tensor | None) -> None:
        config = self._start.config
        if isinstance(batch, Batch):
            prompts, text, low = batch.captions[:1], batch.part(slice(1)).text, batch.part(slice(1)).low_resolution
        else:
            prompts, text, low = ((config.preview and config.preview.prompts) or [""])[:1], empty, None
            if self._config.upsamples:
                size = config.stage(self._config.upsamples).image_size
                low = torch.zeros(1, config.data.channels, size, size)
        images = stage.draw([0], prompts, text, empty, low, {})
        self._say(f"sampled an image of {images.shape[-1]} x {images.shape[-2]} px")


def _through_a_file(tensors: Tensors) -> Tensors:
    with scratch_folder() as folder:
        tensors.save(folder / "state")
        return Tensors.load(folder / "state")


def _figures(values: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {'not finite' if value is None else f'{value:.4g}'}" for name, value in values.items())
