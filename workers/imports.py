"""Keeps the cycle collector away from the large libraries: a million objects, and next to no garbage."""

import contextlib
import gc
import sys
from collections.abc import Iterator

from workers.process import process_is_ours

_MODULES_OF_A_LARGE_LIBRARY = 100


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For imports. Later collections skip them too, which would each stop training for a fifth of a second."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # In a caller's own program, freezing would also keep its objects from ever being collected.
        if process_is_ours() and len(sys.modules) - modules >= _MODULES_OF_A_LARGE_LIBRARY:
            gc.freeze()
        if was_enabled:
            gc.enable()
