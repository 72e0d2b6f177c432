"""Reads the image and the caption or class out of the items of a user's dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from schemas.config.text import MAX_CLASSES
from schemas.errors import UsageError
from schemas.log import logger

_SILENT_SCAN = 10_000


def image_and_text(item: Any) -> tuple[Any, Any]:
    """Returns None for the text of an item that is only an image."""
    if isinstance(item, Mapping):
        return item.get("image"), next((item[key] for key in ("text", "caption", "label") if key in item), None)
    image, text, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    return image, text


def as_label(text: Any) -> int | None:
    """Returns the class, if this is an integer of Python, NumPy or torch."""
    if isinstance(text, torch.Tensor | np.ndarray | np.generic) and text.ndim < 2 and np.prod(text.shape) == 1:
        text = text.item()
    return int(text) if isinstance(text, int) else None


def stated_classes(dataset: Any) -> list[str] | None:
    """Returns the names of the classes, where torchvision and Hugging Face datasets keep them."""
    if isinstance(dataset, Subset):
        return stated_classes(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(stated_classes, dataset.datasets)
        return first if all(other == first for other in others) else None
    features = getattr(dataset, "features", None)
    label = features.get("label") if isinstance(features, Mapping) else None
    names = getattr(dataset, "classes", None) if label is None else getattr(label, "names", None)
    return list(map(str, names)) if isinstance(names, Sequence | np.ndarray) and len(names) else None


def count_classes(dataset: Any, key: str) -> int:
    """Returns one more than the highest label. Unless the dataset lists its labels, that reads every item."""
    labels = next((getattr(dataset, name) for name in ("targets", "labels") if hasattr(dataset, name)), None)
    if labels is None:
        if len(dataset) > _SILENT_SCAN:
            logger.info(
                f"Reading all {len(dataset):,} examples to count their classes. `text.classes` would skip this."
            )
        labels = (image_and_text(dataset[index])[1] for index in range(len(dataset)))
    count = 1 + max(as_label(label) or 0 for label in labels)
    if not 0 < count <= MAX_CLASSES:
        raise UsageError(f"{key}: its labels reach {count - 1:,}. Number the classes from 0, or set `text: null`.")
    return count


def as_pil(image: Any, where: str) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if (
        isinstance(image, np.ndarray)
        and image.dtype == np.uint8
        and image.shape[2:] in ((), (3,), (4,))
        and image.ndim > 1
    ):
        return Image.fromarray(image)
    if isinstance(image, torch.Tensor) and image.ndim == 3 and len(image) in (1, 3, 4):
        if image.is_floating_point() and bool(((image >= 0) & (image <= 1)).all()):
            image = (image * 255).round().to(torch.uint8)
        if image.dtype == torch.uint8:
            return Image.fromarray(image.permute(1, 2, 0).squeeze(-1).cpu().numpy())
        raise UsageError(
            f"{where}: its image has values from {image.min():.3g} to {image.max():.3g}. Return floats in [0, 1] or "
            "uint8, without normalising them."
        )
    raise UsageError(
        f"{where}: its image is a {type(image).__name__}. Return a PIL image, a tensor with channels first, or an "
        "array of uint8 with channels last."
    )
