"""Finds the weights that `init_from` names, and checks that they fit the stage. This needs no torch."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from schemas.config.run import Cascade
from schemas.config.stage import InitFrom
from schemas.errors import UsageError, suggest
from schemas.log import logger
from schemas.records.exports import Conventions, Manifest
from schemas.records.run import Encoder, Encoders, example_spec
from workers.store import RunStore, StageStore

_IN_IF_PIPELINE = "unet/diffusion_pytorch_model.safetensors"
_IN_PIPELINES = (_IN_IF_PIPELINE, "denoiser/diffusion_pytorch_model.safetensors")


class InitialWeights:
    """A stage's `init_from` source. One with the protocol of the stage's `run` uses that run's `storage_options`."""

    def __init__(self, stage: str, source: InitFrom, run: RunStore) -> None:
        self.key = f"stages.{stage}.init_from"
        self._stage = stage
        self._source = source.stage or stage
        self.file = None
        self._run = run
        if source.path:
            path = Path(source.path)
            name = self._source
            files = [path, *(path / inner for inner in _IN_PIPELINES), path / f"{name}.safetensors"]
            files += [path / name / inner for inner in _IN_PIPELINES]
            self.file = next((file for file in files if file.is_file()), None)
            same_protocol = source.path.partition("://")[0] == run.location.partition("://")[0]
            self._run = RunStore.at(source.path, run.options if same_protocol else {})
        self._in_this_run = source.path is None
        self._from_pipeline = self.file is not None and any(map(self.file.match, _IN_PIPELINES))
        self.from_if_pipeline = self.file is not None and self.file.match(_IN_IF_PIPELINE)
        self.location = str(self.file or self._run.location)

    def check(self, config: Cascade, encoders: Encoders) -> None:
        """Refuses weights that are known not to fit. Loading them checks every tensor once more."""
        encoder = encoders.of(config.stage(self._stage))
        wanted = _shape(config, encoder, self._stage)
        if self.file:
            found, theirs = self._exported_shape(wanted), self._exported_conventions(self.file)
        else:
            own = config, encoders.of(config.stage(self._source if self._in_this_run else self._stage))
            source = own if self._in_this_run else self._source_config()
            found, theirs = _shape(*source, self._source), Conventions.of(*source, self._source)
        differing = [key for key in found | wanted if key != "sample_size" and found.get(key) != wanted.get(key)]
        if found and wanted and _kind(found) != _kind(wanted):
            raise UsageError(
                f"{self.key}: {self.location} holds a {_kind(found)}, and this stage's model is a {_kind(wanted)}. "
                f"Give it the same `model`, with `kind: {_kind(found)}`."
            )
        if found and wanted and differing:
            argument = differing[0]
            raise UsageError(
                f"{self.key}: the model in {self.location} has {argument} {found.get(argument)}, and this "
                f"stage's has {wanted.get(argument)}. Give it the same `model`, `data.channels` and text encoder."
            )
        self._compare_conventions(config, encoder, theirs)

    def _exported_shape(self, wanted: Mapping[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            if self._from_pipeline:
                config = json.loads(Path(self.location).with_name("config.json").read_bytes())
                if self.from_if_pipeline:
                    config["out_channels"] //= 2
                return {key: config[key] for key in wanted} if _kind(config) == _kind(wanted) else dict(config)
            arguments = dict(json.loads(Path(self.location).with_suffix(".json").read_bytes()))
            return arguments if _kind(arguments) else {}
        return {}

    def _exported_conventions(self, file: Path) -> Conventions | None:
        """Returns None for a file that is no export of this release, or that has been taken out of its folder."""
        home = file.parents[1] if self._from_pipeline else file.parent
        listed = Manifest.read(home).files.get(file.relative_to(home).as_posix())
        return listed.conventions if listed else None

    def _compare_conventions(self, config: Cascade, encoder: Encoder | None, theirs: Conventions | None) -> None:
        """Warns of weights that were trained with other settings. They load, but training has to adapt them."""
        ours = Conventions.of(config, encoder, self._stage)
        if theirs is None and config.stage(self._stage).model.backbone:
            logger.warning(
                f"{self.key} does not say how it was trained. Check that it had this text encoder, and "
                f"`diffusion: {{{ours.diffusion_keys}}}`."
            )
        elif theirs and theirs != ours:
            was = theirs.diffusion_keys
            if theirs.encoder != ours.encoder:
                was += ", another encoder"
            logger.warning(
                f"{self.key} was trained with another text encoder or `diffusion` ({was}), "
                "and has to adapt to this one."
            )

    def _source_config(self) -> tuple[Cascade, Encoder | None]:
        start = self._run.latest_start() if self._run.exists() else None
        if start is None:
            raise UsageError(
                f"{self.key}: {self.location} is not a run, and holds no export of '{self._source}'. "
                "Give a run's store, an export's folder, or an exported file."
            )
        trained = [stage.name for stage in start.config.stages if self._run.stage(stage.name).latest()]
        if self._source not in trained:
            remedy = "Train it first."
            if trained:
                remedy = f"Name one in `init_from.stage`. {suggest(self._source, trained)}"
            raise UsageError(f"{self.key}: {self.location} has no trained stage '{self._source}'. {remedy}")
        if (latest := self._run.stage(self._source).latest()) and latest.blow_up:
            raise UsageError(
                f"{self.key}: the loss of '{self._source}' in {self.location} has blown up, which ruined its latest "
                "weights. Export it with `--at best`, and start from that."
            )
        return start.config, start.encoders.of(start.config.stage(self._source))

    @property
    def stage_store(self) -> StageStore:
        """The store that holds the weights, unless they are a `file`."""
        return self._run.stage(self._source)


def _kind(arguments: Mapping[str, Any]) -> str | None:
    """Tells a network's kind from its arguments, which are all that an export of weights records."""
    return "unet" if "block_out_channels" in arguments else "transformer" if "patch_size" in arguments else None


def _shape(config: Cascade, encoder: Encoder | None, stage: str) -> dict[str, Any]:
    return config.stage(stage).model.network_arguments(example_spec(config, stage, encoder).denoised)
