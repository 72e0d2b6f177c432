"""Shows progress, previews and pages in a Jupyter notebook."""

import base64
import html
import io
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from orchestrator.console.text import printable

_UPDATE_SECONDS = 0.5
_FRAME_HEIGHT = 720
_MAX_SHOWN_IMAGES = 64


def in_notebook() -> bool:
    """IPython in a terminal has no kernel, and shows no HTML."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def hide_widget_advice() -> None:
    """tqdm, which diffusers imports, asks for ipywidgets in every notebook. Our output needs none."""
    warnings.filterwarnings("ignore", "IProgress not found")


class Bar(NamedTuple):
    label: str
    done: int
    total: int
    figures: Sequence[str]


class NotebookOutput:
    """Keeps one table of progress bars and one preview up to date in the running cell."""

    def __init__(self) -> None:
        self._handles: dict[str, Any] = {}
        self._updated = -_UPDATE_SECONDS
        self._waiting: Sequence[Bar] | None = None

    def show_bars(self, bars: Sequence[Bar]) -> None:
        self._waiting = bars
        if time.monotonic() - self._updated >= _UPDATE_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._waiting is None:
            return
        rows = (
            [
                _as_html(bar.label),
                f'<progress value="{bar.done}" max="{bar.total}"></progress>',
                *map(_as_html, bar.figures),
            ]
            for bar in self._waiting
        )
        table = "".join(f"<tr><td>{'</td><td>'.join(cells)}</td></tr>" for cells in rows)
        text = "\n".join("  ".join([bar.label, *bar.figures]) for bar in self._waiting)
        self._show("bars", {"text/html": f"<table>{table}</table>", "text/plain": printable(text)})
        self._updated = time.monotonic()
        self._waiting = None

    def show_preview(self, title: str, png: bytes) -> None:
        self._show("preview", {"image/png": png, "text/plain": title})

    def _show(self, name: str, formats: dict[str, Any]) -> None:
        from IPython.display import display

        if name in self._handles:
            self._handles[name].update(formats, raw=True)
        else:
            self._handles[name] = display(formats, raw=True, display_id=True)


def _as_html(text: str) -> str:
    return html.escape(printable(text))


class ImageList(list[Any]):
    """A list of Pillow images, which a notebook shows."""

    def _repr_html_(self) -> str:
        tags = []
        for image in self[:_MAX_SHOWN_IMAGES]:
            image.save(file := io.BytesIO(), "PNG")
            style = "margin: 2px; min-width: 64px; image-rendering: pixelated"
            tags.append(
                f'<img style="{style}" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'
            )
        more = f"<p>and {len(self) - len(tags):,} more</p>" if len(self) > len(tags) else ""
        return "".join(tags) + more


def framed_page(caption: str, page: str) -> str:
    """Embeds a page in a frame, which keeps its styles and scripts apart from the notebook's."""
    style = f"width: 100%; height: {_FRAME_HEIGHT}px; border: 0; resize: vertical"
    frame = f'<iframe title="{_as_html(caption)}" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}">'
    return f"<p>{_as_html(caption)}</p>{frame}</iframe>"
