"""Bounds on a config, far above real use, so that a wrong or hostile file is refused at once."""

from collections.abc import Iterable
from typing import Any

import yaml

MOST_BYTES = 2**20
_MOST_DEPTH = 32
_MOST_VALUES = 100_000

TOO_DEEP = f"it nests deeper than the limit of {_MOST_DEPTH} levels, or an alias contains itself"


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, yaml.MappingNode):
        return [node for pair in value.value for node in pair]
    if isinstance(value, yaml.SequenceNode):
        return list(value.value)
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def check_extent(root: Any) -> None:
    """For values, or for YAML nodes before their aliases are expanded. Raises `ValueError`."""
    pending, seen = [(root, 0)], 0
    while pending:
        value, depth = pending.pop()
        if depth > _MOST_DEPTH:
            raise ValueError(TOO_DEEP)
        if (seen := seen + 1) + len(pending) > _MOST_VALUES:
            raise ValueError(f"it holds more than the limit of {_MOST_VALUES:,} values, counting what aliases repeat")
        pending += [(child, depth + 1) for child in _children(value)]
