"""Defines the record that is stored beside a preview's picture."""

from schemas.records.checkpoints import VersionId
from schemas.records.run import Record


class PlacedImage(Record):
    """Says where a sample grid shows one image."""

    box: tuple[int, int, int, int]
    """Its left, top, right and bottom."""
    size: tuple[int, int]
    """Its own width and height. The grid enlarges small images."""

    def lowered(self, pixels: int) -> "PlacedImage":
        left, top, right, bottom = self.box
        return PlacedImage(box=(left, top + pixels, right, bottom + pixels), size=self.size)


class PreviewRow(Record):
    """One prompt's images in a sample grid, by the titles of the panels."""

    prompt: str
    panels: dict[str, list[PlacedImage]]
    from_real_image: bool = False


class Preview(Record):
    """Says which checkpoints and prompts a sample grid shows."""

    round: int
    versions: dict[str, VersionId]
    steps: dict[str, int]
    prompts: list[str]
    started: float | None = None
    finished: float | None = None
    seed: int = 0
    rows: list[PreviewRow] = []
    """The grid's layout, by which the report shows the images apart from their prompts. Release 0.1.0 has none."""
