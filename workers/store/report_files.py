"""Stores the report, the metrics files and the logs. All but the logs can be rebuilt from the run's records."""

import re

from workers.io.object_store import Files

REPORT_FILE = "report.html"


class ReportFiles:
    """Reads and writes those files. Metrics are split into chunks, each named by its first step."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.report_location = files.location(REPORT_FILE)

    def report(self) -> bytes | None:
        return self._files.read(REPORT_FILE)

    def write_report(self, page: bytes) -> None:
        self._files.write(REPORT_FILE, page)

    def write_log(self, start: int, part: int, text: bytes) -> None:
        suffix = f".{part + 1}" if part else ""
        self._files.write(f"starts/{start:04d}{suffix}.log", text)

    def read_state(self, stage: str, name: str) -> bytes | None:
        """Returns what a reporter has cached, so that it need not read the whole history again."""
        return self._files.read(f"views/{stage}/{name}.json")

    def write_state(self, stage: str, name: str, data: bytes) -> None:
        self._files.write(f"views/{stage}/{name}.json", data)

    def read_steps(self, stage: str, chunk: int) -> bytes | None:
        return self._files.read(_metrics_paths(stage, chunk)[0])

    def write_metrics(self, stage: str, chunk: int, steps: bytes, scores: bytes) -> None:
        for path, lines in zip(_metrics_paths(stage, chunk), (steps, scores), strict=True):
            self._files.write(path, lines)

    def write_events(self, stage: str, chunk: int, steps: bytes, scores: bytes) -> None:
        for path, events in zip(_events_paths(stage, chunk), (steps, scores), strict=True):
            self._files.grow(path, events)

    def chunks(self, stage: str) -> list[set[int]]:
        """Returns, for each of the four files that make up a chunk, the chunks for which it exists."""
        found = []
        for path in [*_metrics_paths(stage, 0), *_events_paths(stage, 0)]:
            folder, _, name = path.rpartition("/")
            matches = (re.fullmatch(name.replace("0" * 9, r"(\d+)"), other) for other in self._files.names(folder))
            found.append({int(match[1]) for match in matches if match})
        return found

    def delete_chunk(self, stage: str, chunk: int) -> None:
        for path in reversed([*_metrics_paths(stage, chunk), *_events_paths(stage, chunk)]):
            self._files.delete(path)


def _metrics_paths(stage: str, chunk: int) -> list[str]:
    return [f"metrics/{stage}/{kind}-{chunk:09d}.jsonl" for kind in ("steps", "scores")]


def _events_paths(stage: str, chunk: int) -> list[str]:
    """Scores get their own folder: they arrive later than steps, and TensorBoard follows one file in each folder."""
    return [f"tensorboard/{folder}/events.out.tfevents.{chunk:09d}" for folder in (stage, f"{stage}/scores")]
