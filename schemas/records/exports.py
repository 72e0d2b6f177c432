"""Defines the manifest of an export, which lists its files and how their weights were trained."""

from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from schemas.config.run import Cascade
from schemas.config.shapes import Shape
from schemas.records.run import Encoder, Record

MANIFEST_FILE = ".cascade-export.json"


class Conventions(Record):
    """The settings that weights depend on, beside their shapes."""

    objective: str = "ddpm"
    """Manifests without it are from before there were others."""
    prediction: str
    schedule: str
    shift: float = 1.0
    residual_scale: float = 0.0
    encoder: str | None
    """The text encoder's revision."""

    @classmethod
    def of(cls, config: Cascade, encoder: Encoder | None, stage: str) -> Self:
        diffusion = config.stage(stage).diffusion
        settings = diffusion.model_dump(include={"objective", "prediction", "schedule", "shift", "residual_scale"})
        return cls(**settings, encoder=encoder and encoder.revision)

    @property
    def diffusion_keys(self) -> str:
        """The settings, as they are written in a `diffusion` section."""
        keys = ["objective", "prediction", "shift" if self.objective == "flow" else "schedule"]
        if self.residual_scale:
            keys.append("residual_scale")
        return ", ".join(f"{key}: {getattr(self, key)}" for key in keys)


class ExportedFile(Record):
    run: str
    sha256: list[str]
    """It includes the checksum of the file that this one replaced, in case the export was killed in between."""
    conventions: Conventions


class ExportedStage(Record):
    """What it takes to sample an exported stage, or to start from it."""

    keys: dict[str, Any]
    """Its stage keys. They have a `model` only if the weights need that section to be built."""
    channels: int
    shape: Shape
    input_shape: Shape | None
    encoder: Encoder | None
    step: int


class Manifest(Record):
    """The exported files, by their paths relative to the manifest's folder."""

    files: dict[str, ExportedFile] = {}
    stages: dict[str, ExportedStage] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / MANIFEST_FILE).read_bytes())
        except (OSError, ValidationError):
            return cls()
