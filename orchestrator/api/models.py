"""Opens the trained models that `sample` and `upscale` draw with: those of a run's store, or of an export's folder."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.startup.data import resolve_encoders
from orchestrator.startup.pipeline_files import read_pipeline
from orchestrator.startup.pretrained import with_pretrained_models
from orchestrator.startup.relocation import relocated_start
from orchestrator.startup.stored_run import (
    At,
    check_guide,
    checkpoint_choices,
    warn_of_unrecorded_sampling,
)
from orchestrator.startup.user_code import trusted_code
from schemas.config.code import Code
from schemas.config.diffusion import DiffusionConfig
from schemas.config.loading import load_config
from schemas.config.pretrained import PretrainedConfig
from schemas.config.run import Config
from schemas.errors import UsageError
from schemas.jobs import StageSpec
from schemas.log import logger
from schemas.records.exports import ExportedStage, Manifest
from schemas.records.run import Encoders, Start
from workers.encoders.hub import PIPELINE_INDEX
from workers.store import RunStore
from workers.store.run_store import RUN_FILE

if TYPE_CHECKING:
    from workers.sampling.sample import LoadedStage


class Models(abc.ABC):
    """The stages of a cascade, with a way to load their weights."""

    start: Start
    code: Code
    config: Config | None = None
    """The user's own config, if they gave one."""
    store: RunStore | None = None

    def spec(self, name: str) -> StageSpec:
        return StageSpec(self.start, name, self.code)

    @abc.abstractmethod
    def is_trained(self, name: str) -> bool: ...

    @abc.abstractmethod
    def choose(self, names: Sequence[str], at: At, *, raw: bool, average: int, autoguidance: float | None) -> None:
        """Says which weights of these stages `load` takes. It refuses a bad choice before anything is loaded."""

    @abc.abstractmethod
    def load(self, name: str) -> "LoadedStage": ...


class StoredModels(Models):
    store: RunStore

    def __init__(self, store: RunStore, config: Config | None = None, *, trust_code: bool = False) -> None:
        self.store, self.config = store, config
        self.start = relocated_start(store, config)
        self.code = trusted_code(store, self.start, config, trust_code=trust_code)

    def is_trained(self, name: str) -> bool:
        return self.store.stage(name).latest() is not None

    def choose(self, names: Sequence[str], at: At, *, raw: bool, average: int, autoguidance: float | None) -> None:
        self._choices = checkpoint_choices(self.start.config, at, raw=raw, average=average)
        for stage in map(self.start.config.stage, names):
            chosen = self._choices[stage.name].versions(self.store.stage(stage.name), stage)
            check_guide(self.store, stage, chosen, autoguidance)
            warn_of_unrecorded_sampling(stage, self.config)

    def load(self, name: str) -> "LoadedStage":
        from workers.sampling.sample import TrainedStage

        return TrainedStage(self.store, self.spec(name), self._choices[name], lambda: None)


class ExportedModels(Models):
    """The stages of an export, or any one pipeline that `model.pretrained` takes. None of the folder's code is run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder = folder.resolve()
        self.code = Code()
        self._files: dict[str, Path] = {}
        self._exports: dict[str, ExportedStage] = {}
        pipelines = [folder] if (folder / PIPELINE_INDEX).is_file() else pipelines_in(folder)
        if pipelines:
            config = with_pretrained_models(self._config(list(map(self._pipeline_stage, pipelines))), {})
            own = resolve_encoders(config, None).own if any(stage.text for stage in config.stages) else {}
        else:
            self._exports = Manifest.read(folder).stages
            config = self._config([self._weights_stage(name, export) for name, export in self._exports.items()])
            own = {name: export.encoder for name, export in self._exports.items() if export.encoder}
        # What is left is the width of the embeddings that a run without an encoder was trained on.
        encoders = [*own.values(), *(export.encoder for export in self._exports.values())]
        self.start = Start.without_data(config.cascade(), Encoders(next(filter(None, encoders), None), own))

    def _pipeline_stage(self, folder: Path) -> dict[str, Any]:
        keys = read_pipeline(PretrainedConfig(pretrained=str(folder)), None, DiffusionConfig(), "The export")
        stage: dict[str, Any] = {"name": "upscaler" if keys.input_shape else "base", "upsamples": None}
        if keys.export:
            stage = {key: keys.export.keys[key] for key in ("name", "image_size", "upsamples", "scale", "precision")}
            self._exports[stage["name"]] = keys.export
        return stage | {"model": {"pretrained": str(folder)}}

    def _weights_stage(self, name: str, export: ExportedStage) -> dict[str, Any]:
        self._files[name] = file = self._folder / f"{name}.safetensors"
        if "model" not in export.keys:
            raise UsageError(f"{file} holds a custom stage, whose code an export lacks. Give the run's config instead.")
        if not file.is_file():
            raise UsageError(f"{file} is missing. Put it back, or export the run again.")
        if export.encoder and not export.encoder.source:
            return export.keys
        return export.keys | {"text": export.encoder and {"encoder": export.encoder.source}}

    def _config(self, stages: list[dict[str, Any]]) -> Config:
        """Returns a config of these stages. An upsampler whose input's stage is absent gets a `scale` instead."""
        stages = [stage | {"steps": 1} for stage in stages]
        stages.sort(key=lambda stage: self._exports[stage["name"]].shape if stage["name"] in self._exports else (0, 0))
        for stage in stages:
            if stage["upsamples"] and all(other["name"] != stage["upsamples"] for other in stages):
                export = self._exports[stage["name"]]
                assert export.input_shape is not None
                scale, rest = divmod(export.shape[0], export.input_shape[0])
                if rest:
                    raise UsageError(
                        f"'{stage['name']}' needs '{stage['upsamples']}' beside it. Give the whole export."
                    )
                stage |= {"upsamples": None, "scale": scale}
        data: dict[str, Any] = {"path": "."}
        if self._exports:
            data["channels"] = next(iter(self._exports.values())).channels
        return load_config({"store": ".", "data": data, "stages": stages, "evaluation": None})

    def is_trained(self, name: str) -> bool:
        return True

    def choose(self, names: Sequence[str], at: At, *, raw: bool, average: int, autoguidance: float | None) -> None:
        if raw or average != 1 or (at and at != "latest" and at != ["latest"]) or autoguidance not in (None, 1):
            remedy = "Leave out --at, --raw, --average and --autoguidance, or give the run's store."
            raise UsageError(f"{self._folder} is an export, which has one set of weights. {remedy}")
        for name in names:
            if self.start.config.stage(name).sampling.autoguidance != 1 and autoguidance is None:
                logger.warning(f"'{name}' goes without autoguidance, for which only a run's store has the weights.")

    def load(self, name: str) -> "LoadedStage":
        from workers.sampling.sample import exported_stage

        step = self._exports[name].step if name in self._exports else 0
        return exported_stage(self.spec(name), self._files.get(name), step)


def pipelines_in(folder: Path) -> list[Path]:
    return sorted(index.parent for index in folder.glob(f"*/{PIPELINE_INDEX}"))


def is_export(folder: Path) -> bool:
    if not folder.is_dir() or (folder / RUN_FILE).exists():
        return False
    return (folder / PIPELINE_INDEX).is_file() or bool(pipelines_in(folder) or Manifest.read(folder).stages)
