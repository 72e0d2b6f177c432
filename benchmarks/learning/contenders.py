"""The trainers, behind one interface. Each trains a 16 -> 32 px cascade, with equal steps for its two stages."""

import os
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from PIL import Image
from torch import Tensor

import orchestrator
from benchmarks.learning.tasks import SIZE, Task, as_tensor
from benchmarks.speed.bench import release_source, timed
from tests.support import REPOSITORY, changed, stored_scores
from workers.runtime.process import claim_process, keep_freed_memory
from workers.stages.adapters.imagen import imagen_pytorch

_FIRST_STEPS = 100
_TOLERANCE = 0.03
_TOKENS = 16
# These settings of imagen-pytorch did best in short trials on Fashion-MNIST.
_UNET = {
    "dim_mults": (1, 2),
    "layer_cross_attns": (False, True),
    "attn_heads": 2,
    "attn_dim_head": 16,
    "max_text_len": _TOKENS,
    "attn_pool_text": False,
    "memory_efficient": True,
    "init_conv_to_final_conv_residual": True,
}
_UNETS = (_UNET | {"dim": 32, "layer_attns": (False, True)}, _UNET | {"dim": 16, "layer_attns": False})
_DIFFUSION = {"pred_objectives": "x_start", "min_snr_gamma": (0.5, 0.05), "lowres_sample_noise_level": 0.05}
_TRAINER = {"lr": (5e-3, 3e-3), "max_grad_norm": 1.0, "warmup_steps": 30, "ema_beta": 0.95, "ema_update_every": 4}


class Contender(ABC):
    steps = 0
    seconds = 0.0
    """The time of all training steps so far, without starting, saving, validating or sampling."""

    def train_for(self, seconds: float) -> None:
        """Trains until its steps have taken just under this long, or until it stops early."""
        while self.seconds < (1 - _TOLERANCE) * seconds:
            before = self.seconds
            # The speed so far is a poor guide to a much longer turn, which might overshoot.
            aim = (0.99 if 2 * before > seconds else 0.8) * seconds
            self.train_to(int(aim * self.steps / before) if self.steps else _FIRST_STEPS)
            if self.seconds == before:
                return

    @abstractmethod
    def train_to(self, step: int) -> None:
        """Trains each stage up to this step, and updates `steps` and `seconds`."""

    @abstractmethod
    def samples(self) -> Tensor:
        """Returns an image in [0, 1] for each of the task's prompts."""


class Cascade(Contender):
    """Trains what `cascade init` writes through the command line, with `changes` to its keys. It can resume."""

    def __init__(
        self, task: Task, folder: Path, seed: int, *, release: bool = False, stages: int = 2, **changes: Any
    ) -> None:
        self._task = task
        self._folder = folder
        self._source = release_source(folder.parent) if release else REPOSITORY
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "init.yaml").exists():
            self._command("init", str(task.folder), "--out", "init.yaml")
        config = yaml.safe_load((folder / "init.yaml").read_text())
        config["stages"] = config["stages"][:stages]
        prepared = str(folder.parent / f"prepared-{self._source.name}")
        self._config = changed(config, store="run", seed=seed, preview=None, data__prepared=prepared, **changes)
        if (folder / "run").exists():
            self._read_history()

    def _command(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "orchestrator", *arguments]
        environment = os.environ | {"PYTHONPATH": str(self._source)}
        done = subprocess.run(command, cwd=self._folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)

    def _read_history(self) -> None:
        history = orchestrator.load(self._folder / "run").history()
        self.steps = max((version.step for version in history), default=0)
        self.seconds = sum(version.train_seconds for version in history)

    def train_to(self, step: int) -> None:
        config = self._config | {"stages": [stage | {"steps": step} for stage in self._config["stages"]]}
        (self._folder / "cascade.yaml").write_text(yaml.safe_dump(config))
        self._command("train", "cascade.yaml", "--backend", "sequential")
        self._read_history()

    def validation_loss(self) -> float:
        """Returns the base stage's last loss on the held-out images."""
        return stored_scores(self._folder / "run")[self.steps]["validation_loss/validation"]

    def samples(self, options: Sequence[str] = ()) -> Tensor:
        with tempfile.TemporaryDirectory() as out:
            self._command("sample", "cascade.yaml", "--out", out, *options, "--", *self._task.prompts)
            return as_tensor([Image.open(path).copy() for path in sorted(Path(out).glob("*.png"))])


class ImagenPytorch(Contender):
    """imagen-pytorch in its own trainer, on images in memory and with the batch sizes of release 0.1.0."""

    def __init__(self, task: Task, folder: Path, seed: int) -> None:
        library = imagen_pytorch()
        claim_process()
        keep_freed_memory()  # as our own workers do
        self._text = _embeddings(task.captions)
        self._asked = task.asked
        self._trainers = []
        torch.manual_seed(seed)
        for batch_size in (32, 8):  # a trainer takes one UNet for good
            model = library.Imagen(
                [library.Unet(**unet) for unet in _UNETS],
                image_sizes=(SIZE // 2, SIZE),
                channels=task.images.shape[1],
                text_embed_dim=self._text.shape[-1],
                timesteps=25,  # it trains in continuous time
                **_DIFFUSION,
            )
            trainer = library.ImagenTrainer(model, verbose=False, **_TRAINER)
            data = torch.utils.data.TensorDataset(task.images, self._text)
            trainer.add_train_dataset(data, batch_size=batch_size, shuffle=True, drop_last=True)
            self._trainers.append(trainer)

    def train_to(self, step: int) -> None:
        def train() -> None:
            for number, trainer in enumerate(self._trainers, start=1):
                for _ in range(self.steps, step):
                    trainer.train_step(unet_number=number)

        self.seconds += timed(train)
        self.steps = step

    def samples(self) -> Tensor:
        base, upsampler = self._trainers
        images = []
        for text in self._text[self._asked].split(100):
            shared = {"text_embeds": text, "use_tqdm": False}
            small = base.sample(**shared, cond_scale=3.0, stop_at_unet_number=1)
            images.append(upsampler.sample(**shared, start_at_unet_number=2, start_image_or_video=small))
        return torch.cat(images).cpu()


@torch.no_grad()
def _embeddings(captions: list[str]) -> Tensor:
    """Returns t5-small's embeddings with zeros for padding, as the library's own encoder gives them."""
    name = "google-t5/t5-small"
    distinct = sorted(set(captions))
    options = {"padding": "longest", "truncation": True, "max_length": _TOKENS, "return_tensors": "pt"}
    tokens = transformers.AutoTokenizer.from_pretrained(name)(distinct, **options)
    hidden = transformers.T5EncoderModel.from_pretrained(name)(**tokens).last_hidden_state
    return (hidden * tokens["attention_mask"][..., None])[[distinct.index(caption) for caption in captions]]
