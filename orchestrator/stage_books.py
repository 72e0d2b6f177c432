"""The driver's account of each stage, kept from what the workers report."""

from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator import scheduler
from orchestrator.display import Display
from orchestrator.scheduler import Shape
from schemas.events import Failure, Progress
from schemas.records import Start, Version
from workers.training.rivals import describe_writer, objection_to

# Setbacks in a row, without a version of its own in between, after which a stage is given up.
_MOST_SETBACKS = 3


@dataclass(frozen=True)
class Standing:
    """Where a stage stood in the store when the command began."""

    highest: int
    version: Version | None

    @property
    def step(self) -> int:
        return self.version.step if self.version else 0


@dataclass
class StageBook(scheduler.Stage):
    highest: int = 0
    resumed_version: int = 0
    progress: Progress | None = None
    setbacks: int = 0
    failure: Failure | None = None


class StageBooks:
    def __init__(
        self, start: Start, shapes: Mapping[str, Shape], standings: Mapping[str, Standing], display: Display
    ) -> None:
        self._start = start
        self._display = display
        self.all = {
            name: StageBook(
                name,
                start.plans[name],
                shape,
                committed=standings[name].step,
                highest=standings[name].highest,
                resumed_version=standings[name].highest,
            )
            for name, shape in shapes.items()
        }

    def in_training(self) -> list[scheduler.Stage]:
        return [stage for stage in self.all.values() if stage.failure is None]

    def note(self, version: Version | None) -> None:
        if version and version.number > (stage := self.all[version.stage]).highest:
            stage.highest, stage.committed = version.number, version.step

    def committed(self, version: Version) -> None:
        stage = self.all[version.stage]
        stage.highest, stage.committed = version.number, version.step
        stage.uploading, stage.setbacks = None, 0

    def outrun(self, name: str, winner: Version | None) -> None:
        self.all[name].uploading = None
        self.note(winner)
        if winner and (objection := objection_to(winner, self._start)):
            self.fail(name, Failure(message=objection))
        else:
            writer = f" ({describe_writer(winner)})" if winner else ""
            remedy = "Stop one of the two commands, or give each its own --stage."
            self.setback(name, f"another writer{writer} published first", remedy)

    def setback(self, name: str, cause: str, remedy: str) -> None:
        stage = self.all[name]
        stage.setbacks += 1
        if stage.finished or stage.failure:
            return
        if stage.setbacks >= _MOST_SETBACKS:
            self.fail(name, Failure(message=f"{cause}, {stage.setbacks} times in a row. {remedy}"))
        else:
            self._display.warn(f"{name}: {cause}. Continuing from step {stage.committed:,}.")

    def fail(self, name: str, failure: Failure) -> None:
        if self.all[name].failure:
            return
        self.all[name].failure = failure
        if failure.kind != "store" and any(not other.finished for other in self.in_training()):
            self._display.warn(f"Stage '{name}' failed, and the others go on: {failure.message.splitlines()[-1]}")
