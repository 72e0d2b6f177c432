"""The preview job: the whole cascade on fixed prompts and seeds, saved as a grid."""

import io
from collections.abc import Callable, Mapping, Sequence

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from schemas.events import PreviewSaved
from schemas.jobs import PreviewJob
from schemas.prepared import Dataset
from schemas.records import Encoder, Preview, digest
from workers.data.shards import ShardReader
from workers.grid import draw_grid
from workers.models.text import TextEncoder
from workers.sampling import SampleRequest, StageSamples, sample_stages
from workers.store import RunStore


def samples_grid(prompts: Sequence[str], samples: Mapping[str, StageSamples]) -> Image.Image:
    panels = {
        f"{name}, {drawn.images.shape[-1]} px, step {drawn.version.step:,}": drawn.pictures()
        for name, drawn in samples.items()
    }
    return draw_grid(prompts, panels)


def make_preview(
    job: PreviewJob, store: RunStore, device: torch.device, before_pass: Callable[[], None]
) -> PreviewSaved | None:
    """Shows every trained stage that has its input; None if there is none."""
    start, settings = job.start, job.start.config.preview
    names: list[str] = []
    for stage in start.config.stages:
        if stage.upsamples in (None, *names) and store.stage(stage.name).latest():
            names.append(stage.name)
    if not names or settings is None:
        return None

    dataset = store.prepared.dataset(start.dataset)
    prompts = settings.prompts or (dataset.example_captions[: settings.count] if dataset else []) or [""]
    request = SampleRequest(
        prompts=prompts,
        embeddings=_embeddings(store, start.encoder, dataset, prompts) if start.encoder else None,
        per_prompt=max(settings.count // len(prompts), 1),
        seed=start.config.seed,
        before_pass=before_pass,
    )
    samples = sample_stages(store, start, names, request, device)

    png = io.BytesIO()
    samples_grid(prompts, samples).save(png, "PNG")
    preview = Preview(
        round=job.round,
        versions={name: drawn.version.id for name, drawn in samples.items()},
        steps={name: drawn.version.step for name, drawn in samples.items()},
        prompts=prompts,
    )
    return PreviewSaved(preview=preview, location=store.add_preview(preview, png.getvalue()))


def example_embeddings(store: RunStore, encoder: Encoder, dataset: Dataset | None, prompts: Sequence[str]) -> Tensor:
    """In a run without an encoder: zeros for the empty prompt, and then the data's own for these example captions."""
    known = {"": bytes(2 * encoder.max_tokens * encoder.dim)}
    if dataset:
        cells = [cell for shard in dataset.example_embeddings for cell in ShardReader(store.prepared).cells(shard)]
        known |= zip(dataset.example_captions, cells, strict=True)
    joined = bytearray(b"".join(known[prompt] for prompt in ["", *prompts]))
    return torch.frombuffer(joined, dtype=torch.float16).view(-1, encoder.max_tokens, encoder.dim).float()


def _embeddings(store: RunStore, encoder: Encoder, dataset: Dataset | None, prompts: list[str]) -> Tensor:
    """Kept in the store, so that only a run's first preview loads the encoder, and never on the device."""
    if not encoder.source:
        return example_embeddings(store, encoder, dataset, prompts)
    prompts = ["", *prompts]
    key = digest([encoder.revision, encoder.max_tokens, prompts])
    if stored := store.prepared.prompt_embeddings(key):
        found: Tensor = safetensors.torch.load(stored)["embeddings"]
        return found
    embeddings = TextEncoder(encoder, torch.device("cpu")).encode(prompts)
    store.prepared.add_prompt_embeddings(key, safetensors.torch.save({"embeddings": embeddings}))
    return embeddings
