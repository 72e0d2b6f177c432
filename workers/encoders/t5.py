"""The frozen T5 encoder."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from torch import Tensor

from schemas.errors import RunError, UsageError
from schemas.records.run import Encoder
from workers.encoders.resolve import T5_CLASSES
from workers.encoders.tokenizer import Tokenizer, loading
from workers.runtime.cpus import available_cores
from workers.runtime.devices import DTYPES, cpu_threads, resolve_precision

_BATCH = 16


def encoder_dtype(device: torch.device) -> torch.dtype:
    """bf16 wherever it runs, as the larger T5s overflow in fp16."""
    return DTYPES[resolve_precision("auto", device)] if device.type == "cuda" else torch.bfloat16


class TextEncoder:
    def __init__(self, encoder: Encoder, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self._encoder, self._device, self._dtype = encoder, device, dtype
        self._tokenizer = Tokenizer(encoder)
        self.are_truncated = self._tokenizer.are_truncated

    @functools.cached_property
    def _model(self) -> Any:
        source = self._encoder.source
        with loading(self._encoder) as options:
            config = transformers.AutoConfig.from_pretrained(source, **options)
            model, report = getattr(transformers, T5_CLASSES[config.model_type]).from_pretrained(
                source, dtype=self._dtype, output_loading_info=True, **options
            )
        if report["missing_keys"]:  # transformers fills them in at random
            raise UsageError(f"text.encoder: {source} lacks its weights. Give a complete T5 model.")
        return model.to(self._device).eval()

    def parts(self) -> tuple[Any, Any]:
        """transformers' own tokenizer and model."""
        return self._tokenizer.stock, self._model

    def batches(self, prompts: Sequence[str]) -> Iterator[Tensor]:
        """The embeddings, on the CPU, a batch at a time.

        Each is computed in a full batch on one thread, so that its bits depend on no neighbour and no number of cores.
        """
        at_once = available_cores() if self._device.type == "cpu" else 1
        for wave in range(0, len(prompts), at_once * _BATCH):
            model, some = self._model, prompts[wave : wave + at_once * _BATCH]
            filled = [*some, *[""] * (-len(some) % _BATCH)]
            tokens = [self._tokenizer.padded(filled[i : i + _BATCH]) for i in range(0, len(filled), _BATCH)]
            with cpu_threads(1), ThreadPoolExecutor(at_once, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                embeddings = torch.cat(list(pool.map(functools.partial(self._embed, model), tokens))).cpu()
            if not embeddings.half().isfinite().all():
                raise RunError(
                    f"{self._encoder.source} gave embeddings that are not finite. Use another `text.encoder`."
                )
            yield embeddings[: len(some)]

    def encode(self, prompts: Sequence[str]) -> Tensor:
        return torch.cat(list(self.batches(prompts)))

    def encode_on_device(self, prompts: Sequence[str]) -> Tensor:
        """In one pass, with the caller's threads."""
        return self._embed(self._model, self._tokenizer.padded(prompts))

    def _embed(self, model: Any, tokens: Any) -> Tensor:
        with torch.no_grad():
            inputs = {key: tokens[key].to(self._device) for key in ("input_ids", "attention_mask")}
            hidden: Tensor = model(**inputs).last_hidden_state
        return hidden
