"""Reads the text embeddings that a dataset provides in place of captions."""

import io
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schemas.errors import UsageError
from schemas.records.run import Encoder
from workers.data.limits import UnusableExample

_UNREADABLE = "its embeddings are not an array of numbers, a .npy file or a .safetensors file of one tensor"


def fit_embeddings(value: Any, encoder: Encoder, where: str) -> tuple[NDArray[np.float16], bool]:
    """Returns the embeddings as `[alternatives, max_tokens, dim]`, and whether any tokens were truncated."""
    array = _array(value)
    if not 1 <= array.ndim <= 3 or not array.size:
        raise UnusableExample(_UNREADABLE)
    tokens, dim = (1, *array.shape)[-2:]
    if dim != encoder.dim:
        remedy = "Name the encoder that made them, or write" if encoder.source else "Write"
        raise UsageError(
            f"data.embeddings: those of {where} are {dim} wide, and the run's {encoder.dim}. "
            f"{remedy} `text: {{encoder: null, dim: {dim}}}`."
        )
    if encoder.source and tokens < encoder.max_tokens:  # prompts would be padded in another way
        raise UsageError(
            f"data.embeddings: those of {where} have {tokens} tokens, and `text.max_tokens` is {encoder.max_tokens}. "
            "Encode every caption padded to that length, or write `text.encoder: null` to pad with zeros."
        )
    array = array.reshape(-1, tokens, dim)[:, : encoder.max_tokens]
    if not np.all(np.abs(array) <= np.finfo(np.float16).max):
        raise UnusableExample("its embeddings are not finite in half precision")
    padded = np.pad(array.astype(np.float16), ((0, 0), (0, encoder.max_tokens - array.shape[1]), (0, 0)))
    return padded, tokens > encoder.max_tokens


def _array(value: Any) -> NDArray[np.float32]:
    if isinstance(value, str):
        raise UnusableExample("the file of its embeddings was not found")
    try:
        with warnings.catch_warnings(action="ignore"):
            return np.asarray(_from_file(value) if isinstance(value, bytes) else value, np.float32)
    except Exception:  # the errors that numpy and safetensors raise share no base class
        raise UnusableExample(_UNREADABLE) from None


def _from_file(data: bytes) -> Any:
    if data.startswith(b"\x93NUMPY"):
        return np.load(io.BytesIO(data), allow_pickle=False)
    import safetensors

    ((_, tensor),) = safetensors.deserialize(data)
    if tensor["dtype"] == "BF16":  # the upper half of a float32, which numpy has no type for
        values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(tensor["data"], {"F16": "<f2", "F32": "<f4", "F64": "<f8"}[tensor["dtype"]])
    return values.reshape(tensor["shape"])
