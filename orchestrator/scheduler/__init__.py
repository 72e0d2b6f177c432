"""What runs next, and where: a pure function from the state of a run to actions.

`schedule` is that function. Nothing here reads a clock, a store or a cluster.
"""

from orchestrator.scheduler.policy import current_round, due_preview, schedule
from orchestrator.scheduler.resources import NewGroup, Pool, Room, Seats, Shape
from orchestrator.scheduler.state import (
    Action,
    Evaluate,
    Group,
    MakePreview,
    Resize,
    Stage,
    State,
    StopGroup,
    Train,
    Watch,
)

__all__ = [
    "Action",
    "Evaluate",
    "Group",
    "MakePreview",
    "NewGroup",
    "Pool",
    "Resize",
    "Room",
    "Seats",
    "Shape",
    "Stage",
    "State",
    "StopGroup",
    "Train",
    "Watch",
    "current_round",
    "due_preview",
    "schedule",
]
