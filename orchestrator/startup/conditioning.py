"""Decides what a run on the user's own datasets is conditioned on, if its config leaves `text` out."""

from typing import Literal

from pydantic import ValidationError

from schemas.config.code import Code
from schemas.config.fields import given_keys
from schemas.config.messages import explain
from schemas.config.run import Config
from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from workers.store import RunStore


def with_text_of_datasets(config: Config, code: Code, store: RunStore) -> Config:
    """Sets `text.classes` for items with integer labels, and `text: null` for bare images."""
    readers = [stage for stage in config.stages if stage.may_use_text_encoder]
    has_an_encoder = any(stage.has_own_text or stage.model.pretrained_model or not stage.dataset for stage in readers)
    if "text" in config.model_fields_set or not readers or has_an_encoder:
        return config
    if store.trained_stages(config):  # the run keeps what it has
        recorded = store.current_start().config.text
        if recorded and not recorded.classes:
            return config
        classes = recorded.classes if recorded else None
    else:
        found = [_classes_of(stage, code) for stage in readers]
        if False in found:
            return config
        classes = max((names for names in found if names), key=len, default=None)
    raw = given_keys(config) | {"text": classes and {"classes": classes}}
    try:
        return Config.model_validate(raw)
    except ValidationError as error:
        cause = "has classes" if classes else "has neither captions nor classes"
        raise UsageError(f"{explain(error, raw)}\nThe dataset {cause}, from which `text` follows.") from None


def _classes_of(stage: StageConfig, code: Code) -> list[str] | Literal[False] | None:
    """Returns None for a dataset of bare images, and False for one with captions or embeddings."""
    from workers.data.items import as_label, count_classes, image_and_text, stated_classes
    from workers.data.user_dataset import create_dataset
    from workers.runtime.global_rng import fork_global_rng

    dataset = create_dataset(stage, code)
    with fork_global_rng():
        _, text = image_and_text(dataset[0])
        if as_label(text) is None:
            return None if text is None else False
        return stated_classes(dataset) or list(map(str, range(count_classes(dataset, f"stages.{stage.name}.dataset"))))
