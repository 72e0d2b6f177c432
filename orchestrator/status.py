"""Where each stage of a run stands, from the store alone."""

from pydantic import BaseModel

from orchestrator.heartbeat import is_alive
from schemas.records import StageState, Start
from workers.store import RunStore


class StageStatus(BaseModel):
    name: str
    step: int
    """The step of its latest published version."""
    steps: int | None
    """Unknown while a stage measured in epochs waits for its data to be prepared."""
    state: StageState
    loss: float | None = None
    error: str | None = None
    waiting_for: str | None = None
    """What a waiting stage lacks, if it is more than its turn."""


def stage_status(store: RunStore, start: Start, name: str) -> StageStatus:
    version, heartbeat = store.stage(name).latest(), store.stage(name).heartbeat()
    step, steps = version.step if version else 0, start.plans[name].steps
    state: StageState
    if step >= steps:
        state = "done"
    elif heartbeat is None:
        state = "stopped" if step else "waiting"
    elif heartbeat.state == "failed" or (heartbeat.state in ("running", "waiting") and is_alive(heartbeat)):
        state = heartbeat.state
    else:
        state = "stopped"
    return StageStatus(
        name=name,
        step=step,
        steps=steps,
        state=state,
        loss=version and version.loss,
        error=heartbeat.error if heartbeat and state == "failed" else None,
        waiting_for=heartbeat.waiting_for if heartbeat and state == "waiting" else None,
    )
