"""`--at`, `--raw` and `--average`: which weights of each stage the user means."""

import re
from collections.abc import Mapping, Sequence

from schemas.config import Cascade
from schemas.errors import UsageError
from schemas.evaluation import TRAINING_LOSS, check_metric
from workers.store.choice import WeightChoice

At = str | int | Sequence[str] | Mapping[str, str | int]


def weight_choices(config: Cascade, at: At, *, raw: bool, average: int) -> dict[str, WeightChoice]:
    if average < 1:
        raise UsageError(f"--average: should be 1 or more, not {average}.")
    if isinstance(at, Mapping):
        at = [f"{stage}={value}" for stage, value in at.items()]
    named = {}
    for item in [str(at)] if isinstance(at, str | int) else at:
        stage, value = match.groups() if (match := re.fullmatch(r"([\w.-]+)=(.*)", item)) else ("", item)
        named[stage and config.stage(stage).name] = _parsed(value, raw, average)
    usual = named.get("") or _parsed("latest", raw, average)
    return {stage.name: named.get(stage.name, usual) for stage in config.stages}


def _parsed(value: str, raw: bool, average: int) -> WeightChoice:
    kind, _, metric = value.partition(":")
    if re.fullmatch(r"[0-9][0-9,_]{0,20}", value):
        return WeightChoice(step=int(re.sub("[,_]", "", value)), raw=raw, average=average)
    if value == "latest":
        return WeightChoice(raw=raw, average=average)
    if kind != "best":
        raise UsageError(
            f"--at: '{value}' is not understood. Write latest, best, best:METRIC or a step, after STAGE= or not."
        )
    try:
        return WeightChoice(best=metric and check_metric(metric, (TRAINING_LOSS,)), raw=raw, average=average)
    except ValueError as error:
        raise UsageError(f"--at: {error}") from None
