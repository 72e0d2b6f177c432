"""Defines the config's `cluster` section: what `submit` asks for, and how training treats a cluster."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, field_validator

from schemas.config.fields import Count, Natural, Seconds, Section, one_or_many

Via = Literal["ray", "kuberay", "slurm"]


def _one_line(text: str) -> str:
    if not text.strip() or re.search(r"[\x00-\x1f\x7f]", text):
        raise ValueError(f"{text!r} should be one line of text, without control characters.")
    return text


def _number_as_text(value: Any) -> Any:
    """Converts only whole numbers, since 1.10 would come out as 1.1."""
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _memory(text: str) -> str:
    if not (match := re.fullmatch(r"([1-9]\d*) ?([MGT])i?B?", text, re.IGNORECASE)):
        raise ValueError(f"{text!r} is not an amount of memory. Write it as 512M, 64G or 1T.")
    return match[1] + match[2].upper()


Text = Annotated[str, BeforeValidator(_number_as_text)]
Line = Annotated[Text, AfterValidator(_one_line)]


class RawAdditions(Section):
    """Settings that are passed as they are to Slurm, Kubernetes or Ray."""

    slurm: Annotated[list[Line], one_or_many] = []
    kuberay: dict[str, Any] = {}
    pod: dict[str, Any] = {}
    head_pod: dict[str, Any] = {}
    worker_pod: dict[str, Any] = {}
    ray: dict[str, Any] = {}

    @field_validator("slurm")
    @classmethod
    def _are_options(cls, options: list[str]) -> list[str]:
        for option in options:
            if not option.startswith("-"):
                raise ValueError(f"{option!r} is not an option of sbatch. Write it as --qos=high.")
        return options


class ClusterConfig(Section):
    via: Via | None = None
    name: Line | None = None
    address: Line | None = None
    nodes: Count = 1
    gpus_per_node: Natural | None = None
    cpus_per_node: Count | None = None
    memory_per_node: Annotated[Text, AfterValidator(_memory)] | None = None
    gpu_type: Line | None = None
    partition: Line | None = None
    account: Line | None = None
    time: Seconds | None = None
    """The length of one Slurm allocation. The run is requeued until it is done."""
    setup: Annotated[list[str], one_or_many] = []
    image: Line | None = None
    namespace: Line | None = None
    volumes: dict[Line, Line] = {}
    """Maps each mount path in the pods to a Kubernetes volume claim."""
    secrets: Annotated[list[Line], one_or_many] = []
    env: dict[str, Text] = {}
    time_to_save: Seconds = 300
    wait_for_nodes: Seconds = 600
    """On a cluster that does not autoscale, a stage waits this long for nodes that have left."""
    autoscaling: bool | Literal["auto"] = "auto"
    raw: RawAdditions = RawAdditions()

    @field_validator("time", mode="before")
    @classmethod
    def _as_slurm_users_write_it(cls, value: Any) -> Any:
        if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()):
            raise ValueError(f"{value} could be seconds, or minutes as in Slurm. Write it as 90m, 12h or 12:00:00.")
        if isinstance(value, str) and (parts := re.fullmatch(r"(\d+)-(\d+)(?::(\d\d))?(?::(\d\d))?", value)):
            return "{}d{}h{}m{}s".format(*parts.groups("0"))
        return value

    @field_validator("env")
    @classmethod
    def _are_variables(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in value:
                raise ValueError(f"{name!r} cannot be an environment variable. Name it with letters, digits and '_'.")
        return env
