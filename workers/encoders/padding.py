"""Tells which tokens of a text's embedding are padding."""

import functools
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from schemas.records.run import Encoder
from workers.encoders import normal_prompt
from workers.runtime.transfer import copy_to


class TextMask:
    """Finds the tokens that are not padding. Any thread may call it."""

    def __init__(self, encoder: Encoder | None) -> None:
        self._encoder = encoder
        self._lock = threading.Lock()
        self._tokenizer = None
        if encoder and encoder.source:
            from workers.encoders.base import Tokenizer

            self._tokenizer = Tokenizer(encoder)

    def of_captions(self, captions: Sequence[str]) -> Tensor | None:
        """Returns `[B, tokens]` on the CPU, or None without a tokenizer.

        An empty caption keeps all of its tokens, since it also stands for an embedding that came with the data.
        """
        if self._encoder is None or self._tokenizer is None:
            return None
        with self._lock:
            lengths = self._tokenizer.lengths(captions)
        tokens = self._encoder.max_tokens
        kept = [n if normal_prompt(text, self._encoder) else tokens for n, text in zip(lengths, captions, strict=True)]
        return torch.arange(tokens, device="cpu") < torch.tensor(kept, device="cpu")[:, None]


def lazy_text_mask(encoder: Encoder | None) -> Callable[[Sequence[str], Tensor], Tensor]:
    """Returns a function from captions and their embeddings to the mask, which loads the tokenizer on first use."""
    text_mask = functools.cache(lambda: TextMask(encoder))
    return lambda captions, text: without_zeros(text_mask().of_captions(captions), text)


def without_zeros(mask: Tensor | None, text: Tensor) -> Tensor:
    """Also masks the tokens that are all zeros, with which precomputed embeddings are padded."""
    nonzero = text.ne(0).any(-1)
    return nonzero if mask is None else nonzero & copy_to(mask, text.device)
