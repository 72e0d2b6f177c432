"""Tells which tokens of a text's embedding are padding."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from schemas.records.run import Encoder
from workers.encoders import normal_prompt
from workers.runtime.transfer import copy_to


class TextMask:
    """Finds the tokens that are not padding. It loads the tokenizer on first use, and any thread may call it."""

    def __init__(self, encoder: Encoder | None) -> None:
        self._encoder = encoder
        self._lock = threading.Lock()

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from workers.encoders.base import Tokenizer

        return Tokenizer(self._encoder) if self._encoder and self._encoder.source else None

    def of_captions(self, captions: Sequence[str]) -> Tensor | None:
        """Returns `[B, tokens]` on the CPU, or None without a tokenizer.

        An empty caption keeps all of its tokens, since it also stands for an embedding that came with the data.
        """
        with self._lock:
            if self._encoder is None or self._tokenizer is None:
                return None
            lengths = self._tokenizer.lengths(captions)
        tokens = self._encoder.max_tokens
        kept = [n if normal_prompt(text, self._encoder) else tokens for n, text in zip(lengths, captions, strict=True)]
        return torch.arange(tokens, device="cpu") < torch.tensor(kept, device="cpu")[:, None]

    def __call__(self, captions: Sequence[str], text: Tensor) -> Tensor:
        return without_zeros(self.of_captions(captions), text)


def without_zeros(mask: Tensor | None, text: Tensor) -> Tensor:
    """Also masks the tokens that are all zeros, with which precomputed embeddings are padded."""
    nonzero = text.ne(0).any(-1)
    return nonzero if mask is None else nonzero & copy_to(mask, text.device)
