"""Words messages for a caller in Python, who knows arguments and methods where a shell has flags and commands.

Messages are written once, for the command line. Many come from workers, which cannot know who started the run.
"""

import functools
import logging
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Literal, ParamSpec, TypeVar

from schemas.errors import CascadeError
from schemas.log import logger

P = ParamSpec("P")
R = TypeVar("R")

_SWITCHES = ("force", "raw", "measure", "repair", "trust-code")
_RENAMED = {
    "stage": "stages",
    "set": "overrides",
    "from": "from_stage",
    "metric": "metrics",
    "noise-level": "noise_levels",
}
_UNCHANGED = (
    *("address", "at", "autoguidance", "average", "backend", "data", "device", "embeddings", "format", "gpu-memory"),
    *("gpu-type", "gpus", "guidance", "image", "init", "mask", "max-time", "negative", "network", "on", "out"),
    *("sampler", "samples", "size", "step", "steps", "strength", "to", "version"),
)
_ARGUMENTS = {flag: flag.replace("-", "_") for flag in (*_UNCHANGED, *_SWITCHES)} | _RENAMED

# The first pattern that matches at a place is replaced.
_PHRASES = {
    r"`cascade train --debug`": "`orchestrator.debug(config)`",
    r"`cascade train( CONFIG)?`": "`orchestrator.train(config)`",
    r"`cascade prepare CONFIG --repair`": "`orchestrator.prepare(config, repair=True)`",
    r"`cascade plan`": "`orchestrator.plan(config)`",
    r"`cascade rollback RUN --stage (\S+) --step (\d+)`": r'`run.rollback("\1", step=\2)`',
    r"`cascade export --format (\w+)`": r'`run.export(out, format="\1")`',
    r"`cascade eval`": "`run.evaluate()`",
    r"`cascade (export|gc|rollback|status|upscale)`": r"`run.\1()`",
    r"`cascade [^`]*`": r"\g<0>",  # it has no counterpart in Python
    r"Stopping for SIGINT: (.*) Ctrl-C again": r"Stopping for an interrupt: \1 A second one",
    r"The same command continues": "The same call continues",
    r"--set ([\w.]+)=true\b": r'`overrides={"\1": True}`',
    r"--set ([\w.]+):": r'overrides["\1"]:',
    r"--at ([\w.-]+)=(STEP|best:METRIC)": r'`at={"\1": \2}`',
    r"`?--at (best(:METRIC)?)`?": r'`at="\1"`',
    r"--(backend|device) (ray|sequential|cpu)\b": r'`\1="\2"`',
    r"--metric fid\b": '`metrics="fid"`',
    r"--gpus N\b": "`gpus`",
    r"(?<=Add )--stage (\w[\w.-]*\w|\w)": r'"\1" to `stages`',
    r"--stage NAME\b": "`stages`",
    r"(?<=earlier stage with )--to\b": "`to_stage`",
}
_FLAG = rf"(?<![\w/'\"-])--({'|'.join(sorted(_ARGUMENTS, key=len, reverse=True))})(?![\w=/-])"
_ANY = re.compile("|".join([*_PHRASES, _FLAG]))

caller: ContextVar[Literal["shell", "python"] | None] = ContextVar("caller", default=None)


def for_python(message: str) -> str:
    def reworded(found: re.Match[str]) -> str:
        for pattern, replacement in _PHRASES.items():
            if phrase := re.compile(pattern).match(message, found.start()):
                return phrase.expand(replacement)
        flag = found[0].removeprefix("--")
        if message.startswith(":", found.end()):  # it stands where a config's key would
            return _ARGUMENTS[flag]
        return f"`{_ARGUMENTS[flag]}=True`" if flag in _SWITCHES else f"`{_ARGUMENTS[flag]}`"

    return _ANY.sub(reworded, message)


def python_api(function: Callable[P, R]) -> Callable[P, R]:
    """Rewords the errors and the log of a public function, unless the command line has called it."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        if caller.get():
            return function(*arguments, **options)
        token = caller.set("python")
        try:
            return function(*arguments, **options)
        except CascadeError as error:
            error.args = (for_python(str(error)),)
            raise
        finally:
            caller.reset(token)

    return call


def _reword_record(record: logging.LogRecord) -> bool:
    if caller.get() == "python":
        record.msg, record.args = for_python(record.getMessage()), ()
    return True


logger.addFilter(_reword_record)
