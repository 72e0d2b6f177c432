"""Checks a run's starts and checkpoints against their records and checksums."""

from dataclasses import dataclass, field

from schemas.config.stage import KeepConfig
from schemas.records.checkpoints import Version
from schemas.records.run import Start
from workers.store.checkpoints import DamagedCheckpoint, MissingBlob, StageStore
from workers.store.copies import DamagedCopy
from workers.store.retention import is_milestone, recent_checkpoints
from workers.store.run_store import RunStore


@dataclass
class Verification:
    """The findings of `cascade verify`, and the numbers of checkpoints and files that it checked."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # damage to files that training no longer depends on
    unchecked: list[str] = field(default_factory=list)  # what lies outside the store, and was not found
    versions: int = 0
    files: int = 0

    @property
    def ok(self) -> bool:
        return not self.problems


def verify_run(store: RunStore) -> Verification:
    result = Verification()
    starts = []
    numbers = store.start_numbers()
    for number in range(1, max(numbers, default=0) + 1):
        if start := store.start(number):
            starts.append(start)
        else:
            findings = result.problems if number == max(numbers) else result.notes
            findings.append(f"start {number} cannot be read")
    _verify_copies(store, starts[-1:], result)
    origin = store.origin()
    configured = {stage.name for start in starts for stage in start.config.stages}
    for name in sorted({*store.stage_names(), *configured}):
        policies = [stage.keep for start in starts for stage in start.config.stages if stage.name == name]
        forked_at = origin.numbers.get(name, 0) if origin else 0
        _verify_stage(store.stage(name), policies or [KeepConfig(last=2)], forked_at, result)
    return result


def _verify_copies(store: RunStore, starts: list[Start], result: Verification) -> None:
    for key in store.copies.model_keys():
        try:
            result.files += store.copies.check_model(key)
        except DamagedCopy as damage:
            result.problems.append(str(damage))
    if any(start.code_copy and store.copies.code(start.code_copy) is None for start in starts):
        result.problems.append(
            "the copy of the run's code is missing or altered. `cascade train CONFIG` makes it again."
        )


def _verify_stage(stage: StageStore, policies: list[KeepConfig], forked_at: int, result: Verification) -> None:
    head = stage.head()
    if head.problem:
        result.problems.append(f"{stage.name}: {head.problem}")
    if head.version is None:
        return
    lineage = {version.number: version for version in stage.lineage(head.version)}
    parents = {version.parent.number for version in lineage.values() if version.parent}
    with_blobs = set(stage.with_blobs())
    required = {
        number for number in _required(stage, head.version, list(lineage.values()), policies) if number >= forked_at
    }
    if head.version.frozen_in:
        required.add(head.version.frozen_in.number)

    for number in range(1, head.version.number + 1):
        findings = result.problems if number in lineage or number in parents else result.notes
        version = lineage.get(number) or stage.version(number)
        if version is None:
            findings.append(f"{stage.name}: the record of checkpoint {number} is missing or damaged")
            continue
        result.versions += 1
        try:
            if len(stage.metrics(version)) != version.step - version.from_step:
                raise DamagedCheckpoint("some of its steps' metrics are missing")
        except DamagedCheckpoint as damage:
            findings.append(f"{stage.name}, checkpoint {number}: {damage}")
        if version.id not in with_blobs and number not in required:
            continue
        for name in version.files:
            try:
                with stage.blob(version, name):
                    result.files += 1
            except DamagedCheckpoint as damage:
                # Training may have moved on since the head was read, and retention with it.
                if not isinstance(damage, MissingBlob) or (number in required and stage.head().number == head.number):
                    findings.append(f"{stage.name}, checkpoint {number}: {damage}")


def _required(stage: StageStore, newest: Version, lineage: list[Version], policies: list[KeepConfig]) -> set[int]:
    """Returns the numbers of the checkpoints that the `keep` settings of all starts have spared."""
    distinct = list({keep.model_dump_json(): keep for keep in policies}.values())
    required = {version.number for version in lineage if all(is_milestone(version, keep) for keep in distinct)}
    for version in min((recent_checkpoints(stage, newest, keep) for keep in distinct), key=len):
        required.add(version.number)
        if version.parent and version.parent.number != version.number - 1:
            break  # what lies before a rollback or a fallback was not recent until then
    return required
