"""A text-to-image GAN and a captioner, each of which trains on the other, as in MirrorGAN (Qiao et al. 2019)."""

import functools

from networks import RESOLUTIONS, Captioner, Discriminator, Generator
from shapes import PAD, padded, tokenize
from torch import Tensor, nn
from torch.nn import functional

from orchestrator import SampleInputs, Stage, Update

Batch = dict[str, Tensor]


class Gan(Stage):
    ema_modules = ("generator",)
    goals = {"pixel_error": "min"}

    def __init__(self, width: int = 16, reading_weight: float = 0.1) -> None:
        self.width, self.reading_weight = width, reading_weight

    def build(self) -> dict[str, nn.Module]:
        critics = {f"d{size}": Discriminator(size, self.width) for size in RESOLUTIONS}
        return {"generator": Generator(self.width), **critics}

    def updates(self, model: nn.ModuleDict) -> list[Update]:
        critics = [
            Update(f"d{size}", model[f"d{size}"], functools.partial(self.critic_loss, level), settings={"lr": 2e-3})
            for level, size in enumerate(RESOLUTIONS)
        ]
        return [*critics, Update("generator", model.generator, self.generator_loss)]

    def critic_loss(self, level: int, model: nn.ModuleDict, batch: Batch) -> Tensor:
        size, words = RESOLUTIONS[level], batch["words"]
        critic, real = model[f"d{size}"], functional.adaptive_avg_pool2d(batch["images"], size)
        fake = model.generator(words)[level]
        return (1 - critic(real, words)).relu() + (1 + critic(fake, words)).relu()

    def generator_loss(self, model: nn.ModuleDict, batch: Batch) -> dict[str, Tensor]:
        words = batch["words"]
        images = model.generator(words)
        fooling = -sum(model[f"d{size}"](image, words).mean() for size, image in zip(RESOLUTIONS, images, strict=True))
        logits = self.context.needs["captioner"].model(images[-1], words)
        reading = functional.cross_entropy(logits, words, ignore_index=PAD)
        return {"loss": fooling + self.reading_weight * reading, "reading": reading}

    def validate(self, model: nn.ModuleDict, batch: Batch) -> dict[str, Tensor]:
        """A caption all but decides its picture here, so the distance from the real one means something."""
        return {"pixel_error": (model.generator(batch["words"])[-1] - batch["images"]).abs().mean(dim=(1, 2, 3))}

    def sample(self, model: nn.ModuleDict, inputs: SampleInputs) -> Tensor:
        return model.generator(padded(list(map(tokenize, inputs.prompts))).to(inputs.device))[-1]


class Captioning(Stage):
    """It never trains on a real image, and is validated on nothing else."""

    goals = {"accuracy": "max"}

    def __init__(self, width: int = 16) -> None:
        self.width = width

    def build(self) -> nn.Module:
        return Captioner(self.width)

    def loss(self, model: Captioner, batch: Batch) -> Tensor:
        drawn = self.context.needs["gan"].model.generator(batch["words"])[-1]
        return functional.cross_entropy(model(drawn, batch["words"]), batch["words"], ignore_index=PAD)

    def validate(self, model: Captioner, batch: Batch) -> dict[str, Tensor]:
        words = batch["words"]
        right = (model(batch["images"], words).argmax(dim=1) == words) | (words == PAD)
        return {"accuracy": right.all(dim=1)}
