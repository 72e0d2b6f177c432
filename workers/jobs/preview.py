"""The preview job: sample the cascade with fixed prompts and seeds, and run each upsampler on real images."""

import io
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import safetensors.torch
import torch
from torch import Tensor

from schemas.config.run import PreviewConfig
from schemas.config.shapes import Shape, describe_shape
from schemas.events import PreviewSaved
from schemas.jobs import PreviewJob, StageSpec
from schemas.records.prepared import Dataset, example_prompts
from schemas.records.previews import Preview
from schemas.records.run import Encoder, digest
from workers.data.eval_sets import EvalSet
from workers.data.shards import ShardReader
from workers.encoders.classes import class_embeddings
from workers.encoders.prompts import encode_prompts
from workers.jobs.loaders import LoaderCache
from workers.sampling.grid import Grid, draw_grid, stack_vertically
from workers.sampling.sample import (
    LoadedWeights,
    SampleRequest,
    StageSamples,
    TrainedStage,
    WeightsSource,
    as_pictures,
    sample_stage,
)
from workers.store import RunStore
from workers.store.selection import CheckpointChoice


def panel_title(stage: str, step: int, shape: Shape) -> str:
    return f"{stage}, {describe_shape(shape)}, step {step:,}"


class DrawnPreview(NamedTuple):
    """A preview that has not been stored yet."""

    record: Preview
    png: bytes

    def save(self, store: RunStore) -> PreviewSaved:
        return PreviewSaved(preview=self.record, location=store.add_preview(self.record, self.png))


@dataclass(frozen=True)
class PreviewMaker:
    """Draws the previews of one job."""

    job: PreviewJob
    specs: Sequence[StageSpec]
    store: RunStore
    loader_cache: LoaderCache
    device: torch.device
    before_forward: Callable[[], None]

    def draw_round(self, at_hand: Mapping[str, LoadedWeights]) -> DrawnPreview | None:
        """Draws samples of every trained stage, from `at_hand` or else the store. Returns None if there are none."""
        trained = (spec.name for spec in self.specs if spec.name in at_hand or self.store.stage(spec.name).latest())
        return self._draw(self.job.round, {name: at_hand.get(name, CheckpointChoice()) for name in trained})

    def draw_step_zero(self) -> DrawnPreview | None:
        """Draws round 0 from the stages that began with trained weights, unless the run has had a preview."""
        names = [spec.name for spec in self.specs if spec.config.model.pretrained_model or spec.config.lora]
        if not names or self.store.preview():
            return None
        firsts = (version for name in names if (version := self.store.stage(name).version(1)) and not version.step)
        kept = (version for version in firsts if self.store.stage(version.stage).has_blobs(version.id))
        return self._draw(0, {version.stage: CheckpointChoice(version) for version in kept})

    def _draw(self, round_: int, weights: Mapping[str, WeightsSource]) -> DrawnPreview | None:
        started = time.time()
        start, settings = self.job.start, self.job.start.config.preview
        if settings is None:
            return None
        request = self._request(settings, weights)
        samples: dict[str, StageSamples] = {}
        grids, versions = [], []
        for spec in (spec for spec in self.specs if spec.name in weights and spec.name not in start.without_samples):
            config = spec.config
            has_input = not config.is_upsampler or config.upsamples in samples
            has_real = bool(config.is_upsampler and settings.real_images and config.has_image_batches)
            if not (has_input or has_real):
                continue
            stage = TrainedStage(self.store, spec, weights[spec.name], self.before_forward)
            versions.append(stage.version)
            with stage.on_device(self.device):
                if has_input:
                    source = samples[config.upsamples].images if config.upsamples else None
                    samples[config.name] = sample_stage(stage, request, list(request.images()), source)
                if has_real:
                    examples = self.loader_cache.eval_set(spec, self.loader_cache.validation_sets(spec)[0])
                    grids.append(_on_real_images(stage, examples, max(settings.real_images // self.job.reduction, 1)))
        if not versions:
            return None

        if samples:
            panels = {panel_title(name, each.step, each.shape): each.pictures() for name, each in samples.items()}
            grids.insert(0, draw_grid(request.prompts, panels))
        png = io.BytesIO()
        picture, rows = stack_vertically(grids)
        picture.save(png, "PNG")
        preview = Preview(
            round=round_,
            versions={version.stage: version.id for version in versions},
            steps={version.stage: version.step for version in versions},
            prompts=list(request.prompts),
            started=started,
            finished=time.time(),
            seed=request.seed,
            rows=rows,
        )
        return DrawnPreview(preview, png.getvalue())

    def _request(self, settings: PreviewConfig, stages: Collection[str]) -> SampleRequest:
        dataset = self.store.prepared.dataset(self.job.start.dataset)
        prompts = settings.prompts or example_prompts(self.job.start, dataset)[: settings.count] or [""]
        count = max(settings.count // self.job.reduction, 1)
        shown = settings.prompts or prompts[:count]
        encoders = {spec.name: spec.encoder for spec in self.specs if spec.encoder and spec.name in stages}
        encoded = {
            encoder: _embeddings(self.store, encoder, dataset, prompts, self.device)[: len(shown) + 1]
            for encoder in dict.fromkeys(encoders.values())
        }
        embeddings = {name: encoded[encoder] for name, encoder in encoders.items()}
        return SampleRequest(shown, embeddings, max(count // len(shown), 1), self.job.start.config.seed)


def _on_real_images(stage: TrainedStage, examples: EvalSet, count: int) -> Grid:
    positions = range(min(count, examples.count))
    inputs, samples, truths = [], [], []
    for batch in map(examples.batch, examples.of_one_shape([positions])):
        assert batch.low_resolution is not None
        low = batch.low_resolution
        drawn = stage.sample(batch.seeds, batch.captions, batch.text, examples.empty_text(), low, {}, size=batch.size)
        inputs += as_pictures(low)
        samples += as_pictures(drawn)
        truths += as_pictures(batch.images)
    example = stage.context.example
    assert example.low_resolution is not None
    panels = {
        f"real input, {describe_shape(example.low_resolution)}": inputs,
        panel_title(stage.config.name, stage.step, stage.config.shape): samples,
        f"truth ({examples.name})": truths,
    }
    return draw_grid(list(map(examples.stream.label, positions)), panels, from_real_images=True)


def example_embeddings(
    store: RunStore | None, encoder: Encoder, dataset: Dataset | None, prompts: Sequence[str]
) -> Tensor:
    """Returns zeros for the empty prompt, then the data's embeddings of these captions, in a run without an encoder."""
    known = {"": bytes(2 * encoder.max_tokens * encoder.dim)}
    if store and dataset:
        cells = [cell for shard in dataset.example_embeddings for cell in ShardReader(store.prepared).cells(shard)]
        known |= zip(dataset.example_captions, cells, strict=True)
    joined = bytearray(b"".join(known[prompt] for prompt in ["", *prompts]))
    return torch.frombuffer(joined, dtype=torch.float16).view(-1, encoder.max_tokens, encoder.dim).float()


def _embeddings(
    store: RunStore, encoder: Encoder, dataset: Dataset | None, prompts: list[str], device: torch.device
) -> Tensor:
    """Encodes the prompts. They are cached in the store, so only a run's first preview loads the encoder."""
    if encoder.classes:
        return torch.from_numpy(class_embeddings(encoder, ["", *prompts])).float()
    if not encoder.source:
        return example_embeddings(store, encoder, dataset, prompts)
    prompts = ["", *prompts]
    key = digest([*encoder.identity, prompts])
    if stored := store.prepared.prompt_embeddings(key):
        return cast(Tensor, safetensors.torch.load(stored)["embeddings"])
    embeddings = encode_prompts(encoder, prompts, device)
    store.prepared.add_prompt_embeddings(key, safetensors.torch.save({"embeddings": embeddings}))
    return embeddings
