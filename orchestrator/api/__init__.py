"""The Python API. Each module implements one operation, and the commands in `cli` call these."""

from orchestrator.backends import BackendChoice
from orchestrator.status.scores import StageScore, headlines

__all__ = ["BackendChoice", "StageScore", "headlines"]
