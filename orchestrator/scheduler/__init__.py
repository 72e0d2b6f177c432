"""What runs next, and where: a pure function from the state of a run to actions.

`schedule` is that function. Nothing here reads a clock, a store or a cluster.
"""

from orchestrator.scheduler.policy import current_round, due_preview, schedule
from orchestrator.scheduler.resources import Allocation, FreeResources, GroupShape, NewGroup, Pool
from orchestrator.scheduler.state import (
    Action,
    EarlyStopGate,
    Evaluate,
    Group,
    MakePreview,
    Resize,
    Stage,
    State,
    StopGroup,
    Train,
)

__all__ = [
    "Action",
    "Allocation",
    "EarlyStopGate",
    "Evaluate",
    "FreeResources",
    "Group",
    "GroupShape",
    "MakePreview",
    "NewGroup",
    "Pool",
    "Resize",
    "Stage",
    "State",
    "StopGroup",
    "Train",
    "current_round",
    "due_preview",
    "schedule",
]
