"""From a stage's config to its `Stage` and its callbacks."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from schemas.config.adapters import DenoisingModel, ImagenModel
from schemas.config.code import CustomModel
from schemas.errors import UsageError
from schemas.records.run import Encoder, Start
from workers.runtime.global_rng import fork_global_rng, seed_global_rng
from workers.runtime.keyed_random import derive
from workers.runtime.process import gc_paused
from workers.stages.base import Callback, Context, Stage
from workers.user_code import create


def make_stage(start: Start, name: str) -> Stage:
    config = start.config.stage(name)
    with fork_global_rng(), gc_paused():
        seed_global_rng(derive(start.config.seed, name, "stage"))
        stage = _of_its_kind(start, name)
    text_dim = start.encoder.dim if start.encoder else None
    stage.context = Context(config, start.config, text_dim, start.plans[name].steps, _TextMask(start.encoder))
    return stage


def _of_its_kind(start: Start, name: str) -> Stage:
    model, key = start.config.stage(name).model, f"stages.{name}.model"
    if isinstance(model, ImagenModel):
        from workers.stages.adapters.imagen import ImagenStage

        return ImagenStage(model, key)
    if isinstance(model, DenoisingModel):
        from workers.stages.adapters.denoising import DenoisingStage

        return DenoisingStage(model, key)
    if not isinstance(model, CustomModel):
        from workers.stages.diffusion import DiffusionStage

        return DiffusionStage(**model.model_dump())

    stage = create(start.code, key, model)
    if not isinstance(stage, Stage):
        raise UsageError(f"{key}: {model.target} gave a {type(stage).__name__}. Subclass `orchestrator.Stage`.")
    if not stage.defines("build") or not (stage.defines("loss") or stage.defines("updates")):
        raise UsageError(f"{key}: {model.target} is not complete. Define `build`, and `loss` or `updates`.")
    if not isinstance(stage.goals, Mapping) or any(goal not in ("min", "max") for goal in stage.goals.values()):
        raise UsageError(f"{key}: its `goals` are {stage.goals!r}. Give each score 'min' or 'max'.")
    return stage


def make_callbacks(start: Start, name: str) -> list[Callback]:
    callbacks = []
    for number, plugin in enumerate(start.config.stage(name).callbacks):
        key = f"stages.{name}.callbacks[{number}]"
        callbacks.append(create(start.code, key, plugin))
        if not isinstance(callbacks[-1], Callback):
            raise UsageError(f"{key}: {plugin.target} is no callback. Subclass `orchestrator.Callback`.")
    return callbacks


class _TextMask:
    def __init__(self, encoder: Encoder | None) -> None:
        self._encoder = encoder

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from workers.encoders.tokenizer import Tokenizer

        return Tokenizer(self._encoder) if self._encoder and self._encoder.source else None

    def __call__(self, captions: Sequence[str], text: Tensor) -> Tensor:
        """Embeddings that were made elsewhere come with the empty caption, and are taken to be padded with zeros."""
        mask = text.ne(0).any(-1)
        if self._tokenizer:
            tokens = self._tokenizer.padded(captions)["attention_mask"].bool()
            mask &= (tokens | torch.tensor([not caption for caption in captions])[:, None]).to(mask.device)
        return mask
