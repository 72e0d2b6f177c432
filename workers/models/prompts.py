"""Prompts as diffusers' IF pipelines give them to T5. Importable without torch."""

import unicodedata


def normal_prompt(prompt: str) -> str:
    return unicodedata.normalize("NFC", prompt.encode(errors="replace").decode()).lower().strip()
