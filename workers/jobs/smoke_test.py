"""The smoke test behind `train --debug`: a few steps, a save and reload, validation and a sample, all in memory."""

import contextlib
import time
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from schemas.config.stage import local_batch_size
from schemas.errors import RunError
from schemas.jobs import StageSpec, WorkerConfig
from schemas.log import logger
from schemas.records.checkpoints import NeededWeights, Position
from workers.checkpoint.restore import SavedState
from workers.checkpoint.snapshot import Snapshot, Tensors, read_snapshot
from workers.data.batches import Batch
from workers.distributed.process_group import ProcessGroup
from workers.evaluation.validation import validate_batch
from workers.io.object_store import scratch_folder
from workers.jobs.loaders import LoaderCache
from workers.runtime.global_rng import fork_global_rng
from workers.sampling.sample import LoadedStage
from workers.store import RunStore
from workers.training.micro_batch import fit_micro_batch, fits_automatically
from workers.training.trainer import Trainer
from workers.weights.load import frozen_stage, initial_weights

_STEPS = 3
_VALIDATED = range(2)


def smoke_test(store: RunStore, worker_config: WorkerConfig, specs: Sequence[StageSpec]) -> None:
    group = ProcessGroup(worker_config.device)
    with contextlib.closing(LoaderCache(worker_config, group.device)) as loaders, fork_global_rng(group.device):
        for spec in specs:
            test = _SmokeTest(store, spec, group, loaders)
            test.validate_and_sample(*test.train())


class _SmokeTest:
    def __init__(self, store: RunStore, spec: StageSpec, group: ProcessGroup, loaders: LoaderCache) -> None:
        self._store = store
        self._spec = spec
        self._group = group
        self._loaders = loaders

    def _latest(self, spec: StageSpec) -> tuple[Position, Snapshot] | None:
        stage, source = self._store.stage(spec.name), spec.config.init_from
        if loaded := stage.load(lambda version: read_snapshot(stage, version, version.blobs))[1]:
            return loaded.version, loaded.value
        if source and source.path is None and not self._store.stage(source.stage or spec.name).latest():
            return None
        weights = initial_weights(self._store, spec)
        return (Position(), {"weights": weights}) if weights else None

    def _needed(self, name: str) -> tuple[NeededWeights, Tensors | None]:
        position, snapshot = self._latest(self._spec.sibling(name)) or (Position(), {})
        blob = position.blob_to_sample(snapshot, raw=self._spec.config.needed[name] == "raw")
        return NeededWeights(version=None, step=position.step), snapshot.get(blob)

    def train(self) -> tuple[Position, Snapshot]:
        """Takes the steps. A new trainer takes the last one, after loading the state from files."""
        spec, config = self._spec, self._spec.config
        saved, loader = self._latest(spec), self._loaders.loader(spec)
        needs = {}
        for name in config.needed:
            record, weights = self._needed(name)
            needs[name] = frozen_stage(spec.sibling(name), weights, record.step, self._group.device)
        for steps in (_STEPS - 1, 1):
            trainer = Trainer(spec, self._group, SavedState.in_memory(*saved, self._group) if saved else None)
            trainer.context.needs = needs
            if fits_automatically(config, self._group.device):
                trainer.micro_batch_size = fit_micro_batch(trainer, loader, None)
            elif config.devices != "auto":  # no pass is larger than it would be in training
                local_batch = local_batch_size(config.batch_size, config.devices)
                trainer.micro_batch_size = min(trainer.micro_batch_size or local_batch, local_batch)
            for _ in range(steps):
                began = time.monotonic()
                step, _ = trainer.step(loader.load(trainer.micro_batches(0, loader.examples)))
                shown = {"loss": step.loss, "grad_norm": step.grad_norm} | step.metrics
                logger.info(f"{spec.name}  step {step.step:,}  {_figures(shown)}  ({time.monotonic() - began:.2f} s)")
            snapshot = trainer.state.snapshot(with_frozen=True)
            saved = trainer.state.position, {blob: _through_a_file(tensors) for blob, tensors in snapshot.items()}
            del trainer
        assert saved is not None
        if saved[0].nonfinite_streak >= _STEPS and saved[0].scaler is None:
            raise RunError(f"The loss or gradient of '{spec.name}' was not finite in any step.")
        return saved

    def validate_and_sample(self, position: Position, snapshot: Snapshot) -> None:
        spec = self._spec
        weights = snapshot[position.blob_to_sample(snapshot)]
        stage = LoadedStage(spec, weights, position.step, self._needed, lambda: None)
        with stage.on_device(self._group.device):
            for name in self._loaders.validation_sets(spec):
                examples = self._loaders.eval_set(spec, name)
                positions = examples.of_one_shape([_VALIDATED])[0]
                batch = examples.batch(positions)
                if scores := validate_batch(stage, batch, positions):
                    means = {score: total / max(count, 1) for score, (total, count) in scores.items()}
                    logger.info(f"{spec.name}  on {name}  {_figures(means)}")
            if spec.name not in spec.start.without_samples:
                self._sample(stage, batch, examples.empty_text())

    def _sample(self, stage: LoadedStage, batch: object, empty_text: Tensor | None) -> None:
        if isinstance(batch, Batch):
            first = batch.part(slice(1))
            images = stage.sample(
                [0], first.captions, first.text, empty_text, first.low_resolution, {}, size=first.size
            )
        else:
            preview, example = self._spec.start.config.preview, self._spec.example
            prompts = (preview and preview.prompts) or [""]
            low = torch.zeros(1, example.channels, *example.low_resolution) if example.low_resolution else None
            images = stage.sample([0], prompts[:1], empty_text, empty_text, low, {})
        logger.info(f"{self._spec.name}  sampled an image of {images.shape[-1]} x {images.shape[-2]} px")


def _through_a_file(tensors: Tensors) -> Tensors:
    with scratch_folder() as folder:
        tensors.save(folder / "state")
        return Tensors.load(folder / "state")


def _figures(values: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {'not finite' if value is None else f'{value:.4g}'}" for name, value in values.items())
