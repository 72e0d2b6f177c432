"""Whether a command may build on a version that another has published since it began."""

from schemas.records import Start, Version


def describe_writer(version: Version) -> str:
    return f"process {version.workers[0].pid} on {version.workers[0].host}"


def objection_to(version: Version, start: Start) -> str | None:
    writer = describe_writer(version)
    if version.kind == "rollback":
        return f"it was rolled back to step {version.step:,} by {writer}. Train again to go on from there."
    if version.recipe != start.recipe(version.stage):
        return (
            f"another writer ({writer}) is training it with different settings, and has published "
            f"version {version.number}. Stop that command, or give this one a store of its own."
        )
    return None
