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
    """These are more options for sbatch, such as `--qos=high`."""
    kuberay: dict[str, Any] = {}
    """This is merged into the RayJob."""
    pod: dict[str, Any] = {}
    """This is merged into the spec of every pod of a RayJob."""
    head_pod: dict[str, Any] = {}
    worker_pod: dict[str, Any] = {}
    ray: dict[str, Any] = {}
    """This is merged into the Ray job's `runtime_env`."""

    @field_validator("slurm")
    @classmethod
    def _are_options(cls, options: list[str]) -> list[str]:
        for option in options:
            if not option.startswith("-"):
                raise ValueError(f"{option!r} is not an option of sbatch. Write it as --qos=high.")
        return options


class ClusterConfig(Section):
    """The `cluster` section of a config."""

    via: Via | None = None
    """This is the default of `--via`."""
    name: Line | None = None
    """This names the job. The default is the last folder of the store."""
    address: Line | None = None
    """This is the dashboard of a Ray cluster, as in http://127.0.0.1:8265."""
    nodes: Count = 1
    gpus_per_node: Natural | None = None
    """The default is 1, or 0 with `device: cpu`."""
    cpus_per_node: Count | None = None
    memory_per_node: Annotated[Text, AfterValidator(_memory)] | None = None
    gpu_type: Line | None = None
    """This is Slurm's name for the GPUs."""
    partition: Line | None = None
    account: Line | None = None
    time: Seconds | None = None
    """This is the length of one Slurm allocation. The run is requeued until it is done."""
    setup: Annotated[list[str], one_or_many] = []
    """A Slurm job first runs these shell lines, such as `module load cuda`."""
    image: Line | None = None
    namespace: Line | None = None
    volumes: dict[Line, Line] = {}
    """This maps the path at which every pod mounts a Kubernetes volume claim to that claim."""
    secrets: Annotated[list[Line], one_or_many] = []
    """These Kubernetes secrets become the pods' environment. Elsewhere, they name variables to pass on."""
    env: dict[str, Text] = {}
    time_to_save: Seconds = 300
    """A job gets this long between being told to stop and being killed."""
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
