"""What crosses a boundary: the config, jobs, events, stored records and errors."""

from schemas.config.run import Config
from schemas.errors import CascadeError, RunError, Stopped, UsageError

__all__ = ["CascadeError", "Config", "RunError", "Stopped", "UsageError"]
