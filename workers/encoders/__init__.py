"""Opens frozen text encoders, and normalises their prompts. Importing this needs neither torch nor transformers."""

import unicodedata
from typing import TYPE_CHECKING

from schemas.records.run import Encoder

if TYPE_CHECKING:
    import torch

    from workers.encoders.base import TextEncoder


def open_text_encoder(encoder: Encoder, device: "torch.device", *, half: bool = False) -> "TextEncoder":
    """Returns the encoder that a run's record names, in fp32 or in the half precision that suits the device."""
    from workers.encoders.base import TextEncoder

    return TextEncoder(encoder, device, half=half)


def normal_prompt(prompt: str, encoder: Encoder | None) -> str:
    text = unicodedata.normalize("NFC", prompt.encode(errors="replace").decode()).strip()
    return text.lower() if encoder is None or encoder.lowercase else text
