"""Parses `--at`, `--raw` and `--average`, which choose the weights of each stage."""

import re
from collections.abc import Mapping, Sequence

from schemas.config.evaluation import TRAINING_LOSS, unknown_metric
from schemas.config.run import Cascade
from schemas.errors import UsageError
from workers.store.selection import CheckpointChoice

At = str | int | Sequence[str] | Mapping[str, str | int]
Choices = Mapping[str, CheckpointChoice]


def checkpoint_choices(config: Cascade, at: At, *, raw: bool, average: int) -> Choices:
    if average < 1:
        raise UsageError(f"--average: should be 1 or more, not {average}.")
    if isinstance(at, Mapping):
        at = [f"{stage}={value}" for stage, value in at.items()]
    named = {}
    for item in [str(at)] if isinstance(at, str | int) else at:
        stage, value = match.groups() if (match := re.fullmatch(r"([\w.-]+)=(.*)", item)) else ("", item)
        # A custom stage may define metrics of its own, so their names cannot be checked here.
        checked = not any(s.model.runs_user_code for s in ([config.stage(stage)] if stage else config.stages))
        named[stage and config.stage(stage).name] = _parsed(value, raw, average, checked=checked)
    usual = named.get("") or CheckpointChoice(raw=raw, average=average)
    return {stage.name: named.get(stage.name, usual) for stage in config.stages}


def _parsed(value: str, raw: bool, average: int, *, checked: bool) -> CheckpointChoice:
    kind, _, metric = value.partition(":")
    if re.fullmatch(r"[0-9][0-9,_]{0,20}", value):
        return CheckpointChoice(step=int(re.sub("[,_]", "", value)), raw=raw, average=average)
    if value == "latest":
        return CheckpointChoice(raw=raw, average=average)
    if kind != "best":
        raise UsageError(
            f"--at: '{value}' is not understood. Write latest, best, best:METRIC or a step, after STAGE= or not."
        )
    if metric and checked and (problem := unknown_metric(metric, [TRAINING_LOSS])):
        raise UsageError(f"--at: {problem}")
    return CheckpointChoice(best=metric, raw=raw, average=average)
