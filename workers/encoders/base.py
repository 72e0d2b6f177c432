"""Loads a text encoder from transformers, tokenizes prompts, and encodes them in batches."""

import contextlib
import functools
import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import loky
import torch
import transformers
from torch import Tensor

from schemas.errors import RunError, UsageError
from schemas.records.run import Encoder
from workers.encoders import normal_prompt
from workers.encoders.hub import check_unchanged, loading
from workers.encoders.resolve import TEXT_MODELS
from workers.runtime.devices import DTYPES, cpu_threads, resolve_precision
from workers.runtime.transfer import copy_to

_BATCH_SIZE = 16


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def _loading(encoder: Encoder, component: str) -> Iterator[dict[str, Any]]:
    """Yields the options for `from_pretrained`. `component` is the folder to read if the source is a pipeline."""
    folder = "" if encoder.pipeline_folder is None else posixpath.join(encoder.pipeline_folder, component)
    key = "text.encoder" if encoder.pipeline_folder is None else "model.pretrained"
    with loading(encoder.source, encoder.revision, key) as options, quiet_transformers():
        yield options | {"subfolder": folder, "trust_remote_code": False}


class Tokenizer:
    """Tokenizes as diffusers' IF pipelines do: prompts are normalised, and padded to a fixed length."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._max_tokens = encoder, encoder.max_tokens
        with _loading(encoder, "tokenizer") as options:
            self.stock = transformers.AutoTokenizer.from_pretrained(encoder.source, **options)
        if len(self.stock) - len(self.stock.all_special_ids) < 2:  # transformers makes a stub for a missing one
            raise UsageError(f"text.encoder: {encoder.source} lacks its tokenizer. Give a complete model.")

    def padded(self, prompts: Sequence[str]) -> Any:
        texts = [normal_prompt(prompt, self._encoder) for prompt in prompts]
        options = {"padding": "max_length", "max_length": self._max_tokens, "truncation": True}
        return self.stock(texts, return_attention_mask=True, return_tensors="pt", **options)

    def lengths(self, prompts: Sequence[str]) -> list[int]:
        """Returns how many of each prompt's `padded` tokens are not padding."""
        texts = [normal_prompt(prompt, self._encoder) for prompt in prompts]
        return list(map(len, self.stock(texts, max_length=self._max_tokens, truncation=True)["input_ids"]))

    def are_truncated(self, prompts: Sequence[str]) -> list[bool]:
        texts = [normal_prompt(prompt, self._encoder) for prompt in prompts]
        tokens = self.stock(texts, max_length=self._max_tokens + 1, truncation=True)["input_ids"] if texts else []
        return [len(ids) > self._max_tokens for ids in tokens]

    def lost_characters(self, prompts: Sequence[str]) -> list[str]:
        """Returns each prompt's characters that become the unknown token, except for ASCII symbols such as `<`."""
        texts = [normal_prompt(prompt, self._encoder) for prompt in prompts]
        if not texts or not self.stock.is_fast:  # it cannot say where a token came from, so each character is tried
            return ["".join(filter(self._is_unknown, text)) for text in texts]
        tokens = self.stock(texts, return_offsets_mapping=True, add_special_tokens=False, verbose=False)
        lost = []
        unknown = self.stock.unk_token_id
        for text, ids, spans in zip(texts, tokens["input_ids"], tokens["offset_mapping"], strict=True):
            unread = (text[start:end] for token, (start, end) in zip(ids, spans, strict=True) if token == unknown)
            lost.append("".join(character for character in "".join(unread) if not character.isascii()))
        return lost

    def _is_unknown(self, character: str) -> bool:
        return not character.isascii() and self.stock.unk_token_id in self.stock.encode(character)


class TextEncoder:
    """A frozen model that turns prompts into embeddings `[B, max_tokens, dim]`. It is loaded on first use."""

    def __init__(self, encoder: Encoder, device: torch.device, *, half: bool = False) -> None:
        self._encoder, self._device = encoder, device
        self._dtype = torch.float32
        if half:  # bf16 wherever it runs, as large encoders overflow in fp16
            self._dtype = DTYPES[resolve_precision("auto", device)] if device.type == "cuda" else torch.bfloat16
        self._tokenizer = Tokenizer(encoder)
        self.are_truncated = self._tokenizer.are_truncated

    @functools.cached_property
    def _model(self) -> Any:
        source = self._encoder.source
        with _loading(self._encoder, "text_encoder") as options:
            check_unchanged(source, self._encoder.folder, self._encoder.revision, "text.encoder")
            model_type = transformers.AutoConfig.from_pretrained(source, **options).model_type
            model_class = getattr(transformers, TEXT_MODELS[model_type].class_name)
            model, report = model_class.from_pretrained(source, dtype=self._dtype, output_loading_info=True, **options)
        if report["missing_keys"]:  # transformers fills them in at random
            raise UsageError(f"text.encoder: {source} lacks its weights. Give a complete model.")
        return model.to(self._device).eval()

    def parts(self) -> tuple[Any, Any]:
        """Returns the tokenizer and the model of transformers, for an exported pipeline."""
        return self._tokenizer.stock, self._model

    def batches(self, prompts: Sequence[str]) -> Iterator[Tensor]:
        """Yields the embeddings in batches on the CPU.

        Each is computed in a full batch on one thread, so its bits depend neither on other prompts nor on the cores.
        """
        threads = loky.cpu_count() if self._device.type == "cpu" else 1
        for first in range(0, len(prompts), threads * _BATCH_SIZE):
            chunk = prompts[first : first + threads * _BATCH_SIZE]
            filled = [*chunk, *[""] * (-len(chunk) % _BATCH_SIZE)]
            tokens = [self._tokenizer.padded(filled[i : i + _BATCH_SIZE]) for i in range(0, len(filled), _BATCH_SIZE)]
            embed = functools.partial(self._embed, self._model)  # loads the model before the threads start
            with cpu_threads(1), ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                embeddings = torch.cat(list(pool.map(embed, tokens))).cpu()
            yield self._checked(embeddings)[: len(chunk)]

    def encode(self, prompts: Sequence[str]) -> Tensor:
        """Returns a few prompts' embeddings on the CPU. Each is computed alone, so no other changes its bits."""
        return self._checked(torch.cat([self.encode_on_device([prompt]).cpu() for prompt in prompts]))

    def _checked(self, embeddings: Tensor) -> Tensor:
        if not embeddings.half().isfinite().all():
            raise RunError(f"{self._encoder.source} gave non-finite embeddings. Use another `text.encoder`.")
        return embeddings

    def encode_on_device(self, prompts: Sequence[str]) -> Tensor:
        """Encodes all prompts in one forward pass, with the caller's threads."""
        return self._embed(self._model, self._tokenizer.padded(prompts))

    def _embed(self, model: Any, tokens: Any) -> Tensor:
        input_ids, attention_mask = (copy_to(tokens[name], self._device) for name in ("input_ids", "attention_mask"))
        with torch.no_grad():
            output = model(input_ids=input_ids, attention_mask=attention_mask if is_masked(model) else None)
        return cast(Tensor, output.last_hidden_state)


def is_masked(model: Any) -> bool:
    """Tells whether a text encoder of transformers is given the mask of the padding."""
    return TEXT_MODELS[model.config.model_type].is_masked
