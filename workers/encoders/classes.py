"""Encodes class labels as one-hot embeddings, so that a network's first text layer learns a vector for each class."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from schemas.config.text import class_number
from schemas.records.run import Encoder

_WIDTH_MULTIPLE = 64  # a UNet divides the width among its attention heads


def class_encoder(names: Sequence[str]) -> Encoder:
    width = math.ceil(len(names) / _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
    return Encoder(source="", revision=f"classes-{width}", dim=width, max_tokens=1, classes=tuple(names))


def one_hot(encoder: Encoder, number: int | None) -> NDArray[np.float16]:
    """Returns `[1, dim]`, with a root mean square of 1. No class gives zeros, as a dropped caption does."""
    embedding = np.zeros((1, encoder.dim), np.float16)
    if number is not None:
        embedding[0, number] = math.sqrt(encoder.dim)
    return embedding


def class_embeddings(encoder: Encoder, prompts: Sequence[str]) -> NDArray[np.float16]:
    """Returns `[prompts, 1, dim]` for the names or numbers of classes."""
    return np.stack([one_hot(encoder, class_number(encoder.classes, prompt) if prompt else None) for prompt in prompts])
