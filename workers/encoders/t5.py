"""Encodes text with T5, mT5 or UMT5."""

from typing import Any, cast

import transformers
from torch import Tensor

from workers.encoders.base import TextEncoder
from workers.encoders.resolve import T5_CLASSES


class T5Encoder(TextEncoder):
    """The encoder half of a T5 model, whose last hidden states are the embeddings."""

    def _model_class(self, model_type: str) -> Any:
        return getattr(transformers, T5_CLASSES[model_type])

    def _forward(self, model: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return cast(Tensor, model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state)
