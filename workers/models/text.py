"""The frozen T5, used as diffusers' IF pipelines use it: lower-cased prompts, padded to a fixed length."""

import contextlib
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from torch import Tensor

from schemas.errors import UsageError
from schemas.records import Encoder
from workers.devices import available_cores, cpu_threads
from workers.models.encoder_lookup import ENCODER_CLASSES

_BATCH = 32


def normal_prompt(prompt: str) -> str:
    return unicodedata.normalize("NFC", prompt.encode(errors="replace").decode()).lower().strip()


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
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


class TextEncoder:
    def __init__(self, encoder: Encoder, device: torch.device) -> None:
        self._max_tokens = encoder.max_tokens
        self._device = device
        revision = None if Path(encoder.source).is_absolute() else encoder.revision
        options = {"revision": revision, "trust_remote_code": False}
        try:
            with _quiet_transformers():
                config = transformers.AutoConfig.from_pretrained(encoder.source, **options)
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(encoder.source, **options)
                model, loading = getattr(transformers, ENCODER_CLASSES[config.model_type]).from_pretrained(
                    encoder.source, dtype=torch.float32, output_loading_info=True, **options
                )
        except (OSError, ValueError, KeyError) as error:
            raise UsageError(
                f"text.encoder: cannot load {encoder.source}: {str(error).splitlines()[0]} "
                "Check that the model is complete, and that this machine can reach it."
            ) from None
        # transformers fills in for absent weights at random, and for an absent vocabulary with a stub.
        pieces = len(self._tokenizer) - len(self._tokenizer.all_special_ids)
        if loading["missing_keys"] or pieces < 2:
            lacks = "weights" if loading["missing_keys"] else "tokenizer"
            raise UsageError(f"text.encoder: {encoder.source} lacks its {lacks}. Give a complete T5 model.")
        self._model = model.to(device).eval()

    def batches(self, prompts: Sequence[str]) -> Iterator[Tensor]:
        """The embeddings, on the CPU, a batch at a time.

        Each batch is computed on one thread, so that its bits do not depend on the number of cores.
        """
        at_once = available_cores() if self._device.type == "cpu" else 1
        starts = range(0, len(prompts), _BATCH)
        with (
            cpu_threads(1),
            ThreadPoolExecutor(at_once, initializer=torch.set_num_threads, initargs=(1,)) as pool,
        ):
            for wave in range(0, len(starts), at_once):
                tokens = [self._tokenize(prompts[i : i + _BATCH]) for i in starts[wave : wave + at_once]]
                yield from pool.map(self._embed, tokens)

    def encode(self, prompts: Sequence[str]) -> Tensor:
        return torch.cat(list(self.batches(prompts)))

    def count_truncated(self, prompts: Sequence[str]) -> int:
        def length(prompt: str) -> int:
            tokens = self._tokenizer(normal_prompt(prompt), max_length=self._max_tokens + 1, truncation=True)
            return len(tokens["input_ids"])

        return sum(length(prompt) > self._max_tokens for prompt in prompts)

    def _tokenize(self, prompts: Sequence[str]) -> dict[str, Tensor]:
        tokens = self._tokenizer(
            [normal_prompt(prompt) for prompt in prompts],
            padding="max_length",
            max_length=self._max_tokens,
            truncation=True,
            return_tensors="pt",
        )
        return {key: tokens[key].to(self._device) for key in ("input_ids", "attention_mask")}

    def _embed(self, tokens: dict[str, Tensor]) -> Tensor:
        with torch.no_grad():
            hidden: Tensor = self._model(**tokens).last_hidden_state
        return hidden.cpu()
