"""All views of a run."""

from collections.abc import Collection

from orchestrator.report.page import ReportPage
from orchestrator.views.chronicle import Chronicle
from orchestrator.views.metric_files import MetricFiles
from schemas.records import Start
from workers.store import RunStore


class RunViews:
    def __init__(self, store: RunStore, start: Start, own: Collection[str] | None = None) -> None:
        """Another command may keep the files of the stages that are not its `own`."""
        self._views = store.views
        self.chronicles = {stage.name: Chronicle(store, stage.name) for stage in start.config.stages}
        self._files = {n: MetricFiles(store.views, c) for n, c in self.chronicles.items() if own is None or n in own}
        self._page = ReportPage(store, start, self.chronicles)
        self._written: bytes | None = None

    def page(self) -> bytes:
        for chronicle in self.chronicles.values():
            chronicle.update()
        return self._page.render()

    def refresh(self) -> None:
        """Writes nothing if nothing has changed."""
        if (page := self.page()) != (self._written or self._views.report()):
            self._views.write_report(page)
        self._written = page
        for name, files in self._files.items():
            files.update()
            self.chronicles[name].save()  # last, so that what a kill interrupts is done again
