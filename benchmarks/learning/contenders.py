"""The two trainers, behind one interface."""

import uuid
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

import orchestrator
from benchmarks.learning.tasks import ENCODER, SIZE, TOKENS, Task, as_tensor
from benchmarks.speed.bench import timed
from benchmarks.speed.imagen import LEVELS, UNET
from tests.support import changed
from workers.stages.adapters.imagen import imagen_pytorch

_BATCH, _GUIDANCE, _SAMPLING_STEPS = 32, 3, 20


class Contender(Protocol):
    def train_to(self, step: int) -> float:
        """The seconds of all its steps so far."""

    def samples(self) -> list[Tensor]:
        """For `task.asked`, from each set of weights that it offers."""


class Ours:
    def __init__(self, task: Task, root: Path, seed: int, **stage: Any) -> None:
        self._task = task
        self._config = {
            "store": str(root / uuid.uuid4().hex),
            "seed": seed,
            "data": {"path": str(task.folder), "channels": task.channels, "validation": 0, "prepared": f"{root}/ready"},
            "text": {"encoder": ENCODER, "max_tokens": TOKENS},
            "defaults": {"image_size": SIZE, "batch_size": _BATCH, "model": {"preset": "tiny"}} | stage,
            "stages": [{"name": "base"}],
            "preview": None,
            "evaluation": None,
        }

    def train_to(self, step: int) -> float:
        self._run = orchestrator.train(changed(self._config, defaults__steps=step), backend="sequential", quiet=True)
        return sum(version.train_seconds for version in self._run.history())

    def samples(self) -> list[Tensor]:
        prompts = [self._task.captions[label] for label in self._task.asked]
        return [as_tensor(self._run.sample(prompts, steps=_SAMPLING_STEPS, guidance=_GUIDANCE))]


class ImagenPytorch:
    def __init__(self, task: Task, root: Path, seed: int, dim: int, objective: str, **trainer: Any) -> None:
        library, self._task, self._step, self._seconds = imagen_pytorch(), task, 0, 0.0
        self._text = _embeddings(task.captions)
        torch.manual_seed(seed)
        model = library.Imagen(
            library.Unet(**UNET | LEVELS[0] | {"dim": dim, "max_text_len": TOKENS}),
            image_sizes=(SIZE,),
            channels=task.channels,
            text_embed_dim=self._text.shape[-1],
            pred_objectives=objective,
            timesteps=_SAMPLING_STEPS,  # it trains in continuous time
        )
        self._trainer = library.ImagenTrainer(model, verbose=False, **trainer)
        data = torch.utils.data.TensorDataset(task.images, self._text[task.labels])
        self._trainer.add_train_dataset(data, batch_size=_BATCH, shuffle=True, drop_last=True)

    def train_to(self, step: int) -> float:
        steps, self._step = step - self._step, step
        self._seconds += timed(lambda: [self._trainer.train_step(unet_number=1) for _ in range(steps)])
        return self._seconds

    def samples(self) -> list[Tensor]:
        text = {"text_embeds": self._text[self._task.asked], "cond_scale": float(_GUIDANCE), "use_tqdm": False}
        return [self._trainer.sample(**text, use_non_ema=raw).cpu() for raw in (False, True)]


@torch.no_grad()
def _embeddings(captions: list[str]) -> Tensor:
    """With zeros for padding, as the library's own encoder gives them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    tokens = tokenizer(captions, padding="longest", return_tensors="pt")
    hidden = transformers.T5EncoderModel.from_pretrained(ENCODER)(**tokens).last_hidden_state
    return hidden * tokens["attention_mask"][..., None]
