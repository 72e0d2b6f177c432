"""Decides what runs next, and where, without reading a clock, a store or a cluster.

Start with `policy.schedule`, a pure function from the `State` of a run to actions. The names here serve to plan a run.
"""

from orchestrator.scheduler.policy import current_round
from orchestrator.scheduler.resources import FreeResources, GroupShape, Pool
from orchestrator.scheduler.state import EarlyStopGate, Stage

__all__ = ["EarlyStopGate", "FreeResources", "GroupShape", "Pool", "Stage", "current_round"]
