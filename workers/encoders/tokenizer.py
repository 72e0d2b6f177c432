"""T5's tokenizer, as diffusers' IF pipelines use it: lower-cased prompts, padded to a fixed length."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers

from schemas.errors import UsageError
from schemas.records.run import Encoder
from workers.encoders.prompts import normal_prompt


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
def loading(encoder: Encoder) -> Iterator[dict[str, Any]]:
    """Yields the options for `from_pretrained`, keeps it quiet, and explains its failures."""
    revision = None if Path(encoder.source).is_absolute() else encoder.revision
    try:
        with quiet_transformers():
            yield {"revision": revision, "trust_remote_code": False}
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(
            f"text.encoder: cannot load {encoder.source}: {str(error).splitlines()[0]} "
            "Check that the model is complete, and that this machine can reach it."
        ) from None


class Tokenizer:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._max_tokens = encoder, encoder.max_tokens
        with loading(encoder) as options:
            self.stock = transformers.AutoTokenizer.from_pretrained(encoder.source, **options)
        if len(self.stock) - len(self.stock.all_special_ids) < 2:  # transformers' stub for an absent one
            raise UsageError(f"text.encoder: {encoder.source} lacks its tokenizer. Give a complete T5 model.")

    def padded(self, prompts: Sequence[str]) -> Any:
        texts = [normal_prompt(prompt, self._encoder) for prompt in prompts]
        return self.stock(
            texts, padding="max_length", max_length=self._max_tokens, truncation=True, return_tensors="pt"
        )

    def are_truncated(self, prompts: Sequence[str]) -> list[bool]:
        texts = [normal_prompt(prompt, self._encoder) for prompt in prompts]
        tokens = self.stock(texts, max_length=self._max_tokens + 1, truncation=True)["input_ids"] if texts else []
        return [len(ids) > self._max_tokens for ids in tokens]

    def lost_characters(self, prompts: Sequence[str]) -> list[str]:
        """Returns the characters of each that become the unknown token. Those of ASCII, such as `<`, are no words."""
        texts = [normal_prompt(prompt, self._encoder) for prompt in prompts]
        tokens = self.stock(texts, return_offsets_mapping=True, verbose=False) if texts else {}
        if "offset_mapping" not in tokens:  # a tokenizer of bytes, which loses nothing
            return [""] * len(texts)
        lost, unknown = [], self.stock.unk_token_id
        for text, ids, spans in zip(texts, tokens["input_ids"], tokens["offset_mapping"], strict=True):
            unread = "".join(
                text[start:end] for token, (start, end) in zip(ids, spans, strict=True) if token == unknown
            )
            lost.append("".join(character for character in unread if not character.isascii()))
        return lost
