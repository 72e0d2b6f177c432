"""Counts the characters that an encoder's tokenizer does not know, and refuses captions that lose too many."""

import functools
from collections.abc import Callable, Iterable, Sequence

from schemas.config.text import TextConfig
from schemas.errors import UsageError
from schemas.records.prepared import UnknownText
from schemas.records.run import Encoder

MULTILINGUAL_ENCODER = "google/mt5-small"


class UnknownTextCounter:
    """Counts unknown characters in captions. The tokenizer is loaded only when a caption is not ASCII."""

    def __init__(self, encoder: Encoder | None) -> None:
        self._encoder = encoder if encoder and encoder.source else None
        self._examples = self._captions = 0
        self._shares = 0.0
        self._worst = (0.0, "", "")

    @functools.cached_property
    def _lost_characters(self) -> Callable[[Sequence[str]], list[str]]:
        from workers.encoders.base import Tokenizer

        assert self._encoder is not None
        return Tokenizer(self._encoder).lost_characters

    def add(self, examples: Iterable[Sequence[str]]) -> None:
        """Counts some examples, each given as the list of its captions."""
        captioned = [captions for captions in examples if captions]
        self._examples += len(captioned)
        doubtful = list(dict.fromkeys(text for captions in captioned for text in captions if not text.isascii()))
        if not (doubtful and self._encoder):
            return
        lost = dict(zip(doubtful, self._lost_characters(doubtful), strict=True))
        for captions in captioned:
            for text in filter(lost.get, captions):
                share = min(len(lost[text]) / len("".join(text.split())), 1)
                self._shares += share / len(captions)
                self._captions += 1
                self._worst = max(self._worst, (share, text, lost[text]))

    def total(self) -> UnknownText | None:
        if not self._captions:
            return None
        _, example, lost = self._worst
        return UnknownText(share=self._shares / self._examples, captions=self._captions, example=example, lost=lost)


def unknown_text_in(captions: Iterable[str], encoder: Encoder | None) -> UnknownText | None:
    counter = UnknownTextCounter(encoder)
    counter.add([caption] for caption in captions)
    return counter.total()


def describe_unknown(unknown: UnknownText, encoder: str | None, where: str) -> str:
    share = f"{unknown.share:.1%}" if unknown.share >= 0.001 else "under 0.1%"
    return (
        f"{encoder} cannot read {share} of the characters in {where}, and gives them all the same token: "
        f'"{unknown.example[:80]}" loses "{"".join(dict.fromkeys(unknown.lost))[:20]}".'
    )


def check_readable(unknown: UnknownText | None, text: TextConfig | None, where: str) -> None:
    if unknown and text and unknown.share > text.max_unknown:
        raise UsageError(
            f"text.encoder: {describe_unknown(unknown, text.encoder, f'the captions of {where}')} Use a multilingual "
            f"encoder, such as {MULTILINGUAL_ENCODER}, or raise `text.max_unknown` to accept the loss."
        )
