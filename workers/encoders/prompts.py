"""Normalises prompts as diffusers' IF pipelines do. Importing this needs no torch."""

import unicodedata

from schemas.records.run import Encoder


def normal_prompt(prompt: str, encoder: Encoder | None) -> str:
    text = unicodedata.normalize("NFC", prompt.encode(errors="replace").decode()).strip()
    return text.lower() if encoder is None or encoder.lowercase else text
