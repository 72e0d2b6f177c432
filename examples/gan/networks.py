"""The generator, the discriminators and the captioner."""

import torch
from shapes import PAD, SIZE, START, WORDS
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

RESOLUTIONS = (8, 16, SIZE)
NOISE = 8


def bag_of_words(words: Tensor) -> Tensor:
    return nn.functional.one_hot(words, len(WORDS)).amax(dim=1).float()[:, PAD + 1 :]


class Generator(nn.Module):
    """Gives an image at each resolution, as in StackGAN++ (Zhang et al. 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(len(WORDS) - 1 + NOISE, 128), nn.SiLU(), nn.Linear(128, 4 * width * 16))
        self.levels, self.heads = nn.ModuleList(), nn.ModuleList()
        for before, after in ((4 * width, 2 * width), (2 * width, width), (width, width)):
            grow = nn.Upsample(scale_factor=2)
            self.levels.append(
                nn.Sequential(grow, nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.SiLU())
            )
            self.heads.append(nn.Conv2d(after, 3, 1))

    def forward(self, words: Tensor) -> list[Tensor]:
        noise = 0.3 * torch.randn(len(words), NOISE, device=words.device)
        hidden, images = self.first(torch.cat([bag_of_words(words), noise], dim=1)).view(len(words), -1, 4, 4), []
        for level, head in zip(self.levels, self.heads, strict=True):
            hidden = level(hidden)
            images.append(head(hidden).tanh())
        return images


def encoder(size: int, width: int, features: int) -> nn.Sequential:
    layers, channels = nn.Sequential(), 3
    while size > 4:
        layers.extend([spectral_norm(nn.Conv2d(channels, width, 4, 2, 1)), nn.LeakyReLU(0.2)])
        size, channels, width = size // 2, width, 2 * width
    return layers.extend([nn.Flatten(), spectral_norm(nn.Linear(16 * channels, features)), nn.LeakyReLU(0.2)])


class Discriminator(nn.Module):
    """Conditioned by projection (Miyato and Koyama 2018)."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.image, self.text = encoder(size, width, 64), nn.Linear(len(WORDS) - 1, 64, bias=False)

    def forward(self, images: Tensor, words: Tensor) -> Tensor:
        return (self.image(images) * self.text(bag_of_words(words))).sum(dim=1)


class Captioner(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.image, self.embed = encoder(SIZE, width, 64), nn.Embedding(len(WORDS), 16)
        self.cell, self.head = nn.GRUCell(16 + 64, 64), nn.Linear(64, len(WORDS))

    def forward(self, images: Tensor, words: Tensor) -> Tensor:
        """The logits of each word, given those before it: example, vocabulary, place."""
        seen, state, logits = self.image(images), None, []
        for word in nn.functional.pad(words[:, :-1], (1, 0), value=START).unbind(dim=1):
            state = self.cell(torch.cat([self.embed(word), seen], dim=1), state)
            logits.append(self.head(state))
        return torch.stack(logits, dim=2)
