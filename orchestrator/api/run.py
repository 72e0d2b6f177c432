"""Defines `Run`, through which users inspect, sample, export and maintain a stored run, and `load`."""

import abc
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.api.maintenance import Collected, collect, roll_back_stages, verify
from orchestrator.api.outputs import check_file, check_folder
from orchestrator.api.wording import python_api
from orchestrator.console.notebook import ImageList, framed_page
from orchestrator.startup.relocation import relocated_start
from orchestrator.startup.stored_run import At, checkpoint_choices
from orchestrator.startup.user_code import trusted_code
from orchestrator.status.run_status import StageStatus, run_status
from orchestrator.status.scores import StageScore
from schemas.config.diffusion import Sampler
from schemas.config.loading import CONFIG_SUFFIXES, ConfigSource, load_config, locate
from schemas.config.run import Config, DeviceChoice
from schemas.errors import UsageError
from schemas.jobs import StageSpec
from schemas.records.checkpoints import Version
from workers.store import RunStore
from workers.store.verification import Verification

if TYPE_CHECKING:
    from PIL import Image
    from torch import nn

    from orchestrator.api.models import Models
    from orchestrator.api.pictures import ImageSource


class Sampling(abc.ABC):
    """What a run and an export can both do: draw images, and enlarge photos."""

    @abc.abstractmethod
    def models(self) -> "Models": ...

    @python_api
    def sample(
        self,
        prompts: str | int | Sequence[str | int] = (),
        *,
        n: int = 1,
        seed: int = 0,
        steps: int | None = None,
        guidance: float | None = None,
        sampler: Sampler | None = None,
        from_stage: str | None = None,
        image: "ImageSource | None" = None,
        to_stage: str | None = None,
        device: DeviceChoice = "auto",
        embeddings: Any = None,
        at: At = "latest",
        raw: bool = False,
        average: int = 1,
        autoguidance: float | None = None,
        guidance_interval: tuple[int, int] | None = None,
        size: str | tuple[int, int] | None = None,
        negative: str = "",
        init: "ImageSource | None" = None,
        strength: float | None = None,
        mask: "ImageSource | None" = None,
    ) -> "list[Image.Image]":
        """Returns `n` images for each prompt, in the order of the prompts, drawn with the EMA weights.

        For a run that was trained on classes, a prompt is a class's name or number.
        `from_stage` is an upsampler that enlarges `image`, and `to_stage` is where to end. Without
        `to_stage`, sampling stops at the last trained stage, with a warning if others follow it.
        `embeddings` stand in for prompts: an array or a file, of shape `[tokens, dim]` or `[prompts, tokens, dim]`.
        `at` is `latest`, `best`, `best:METRIC` or a step, or a mapping from stages to those. `raw` takes the
        weights without the EMA, and `average` the mean of that many checkpoints.
        `size` is a width and a height, and `negative` a prompt to guide away from. `init` is a picture to redraw,
        the more so the nearer `strength` is to 1, and only where a `mask` is white.
        """
        from orchestrator.api.sample import SampleOptions, draw_samples

        options = SampleOptions(
            *(n, seed, steps, guidance, sampler, from_stage, image, to_stage, device, embeddings, at, raw, average),
            autoguidance=autoguidance,
            guidance_interval=guidance_interval,
            size=size,
            negative=negative,
            init=init,
            strength=strength,
            mask=mask,
        )
        samples = draw_samples(
            self.models(), [str(prompt) for each in _as_list(prompts) for prompt in _as_list(each)], options
        )
        return ImageList(picture for batch in samples.batches for picture in list(batch.values())[-1].pictures())

    @python_api
    def upscale(
        self,
        image: "ImageSource",
        *,
        prompt: str = "",
        seed: int = 0,
        steps: int | None = None,
        guidance: float | None = None,
        from_stage: str | None = None,
        to_stage: str | None = None,
        device: DeviceChoice = "auto",
        at: At = "latest",
    ) -> "Image.Image":
        """Returns a photo of any size, enlarged by all upsamplers or by those from `from_stage` to `to_stage`."""
        from orchestrator.api.sample import SampleOptions
        from orchestrator.api.upscale import Upscaler

        stages: dict[str, Any] = {"from_stage": from_stage, "to_stage": to_stage}
        options = SampleOptions(seed=seed, steps=steps, guidance=guidance, device=device, at=at, **stages)
        return Upscaler(self.models(), prompt, options).enlarge(image)


class Export(Sampling):
    """The folder that `export` wrote, or a diffusers pipeline that `model.pretrained` takes."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        from orchestrator.api.models import is_export

        self._folder = Path(folder)
        if not is_export(self._folder):
            raise UsageError(f"There is no export in {folder}. Give the folder that `cascade export` wrote.")

    def models(self) -> "Models":
        from orchestrator.api.models import ExportedModels

        return ExportedModels(self._folder)


class Run(Sampling):
    """A stored run. Every method reads the store anew, so it can be used while the run is being trained."""

    def __init__(self, store: RunStore, config: Config | None = None, *, trust_code: bool = False) -> None:
        self.store = store
        self.trusts_code = trust_code
        self.config = config
        """The config that it was opened by, if any."""

    def __repr__(self) -> str:
        return f"Run({self.location!r})"

    def _repr_html_(self) -> str | None:
        """A notebook shows the report, with only the latest preview."""
        from orchestrator.reporting.reporter import Reporter

        if (start := self.store.latest_start()) is None:
            return None
        stages = (f"{s.name} is {s.state} at step {s.step:,} of {s.steps:,}" for s in run_status(self.store, start))
        page = Reporter(self.store, start).page(all_previews=False).decode()
        return framed_page(f"{self.location}: {', and '.join(stages)}.", page)

    @property
    def location(self) -> str:
        return self.store.location

    @python_api
    def status(self) -> list[StageStatus]:
        if start := self.store.latest_start():
            return run_status(self.store, start)
        stages = self.config.stages if self.config else []
        return [StageStatus(name=stage.name, step=0, steps=stage.steps, state="waiting") for stage in stages]

    def history(self, *, abandoned: bool = False) -> list[Version]:
        """Returns the checkpoints that led to each stage's latest one, oldest first.

        With `abandoned`, it also returns those that a rollback or damage has left behind.
        """
        if (start := self.store.latest_start()) is None:
            return []
        versions = []
        for stage in (self.store.stage(config.name) for config in start.config.stages):
            found = filter(None, map(stage.version, stage.numbers())) if abandoned else stage.lineage()
            versions += sorted(found, key=lambda version: version.number)
        return versions

    def models(self) -> "Models":
        from orchestrator.api.models import StoredModels

        return StoredModels(self.store, self.config, trust_code=self.trusts_code)

    @python_api
    def model(self, stage: str | None = None, *, at: At = "latest", raw: bool = False, average: int = 1) -> "nn.Module":
        """Returns a stage's model with its EMA weights, on the CPU and in evaluation mode.

        The name may be left out if the run has only one stage.
        """
        from workers.stages.build import BuiltStage
        from workers.weights.load import read_weights

        start = relocated_start(self.store, self.config)
        if stage is None and len(start.plans) > 1:
            raise UsageError(f"stage: the run has several. Name one of {', '.join(start.plans)}.")
        stage = stage or start.config.stages[0].name
        spec = StageSpec(start, stage, trusted_code(self.store, start, self.config, trust_code=self.trusts_code))
        choices = checkpoint_choices(start.config, at, raw=raw, average=average)
        _, weights = read_weights(self.store.stage(stage), spec.config, choices[stage])
        model: nn.Module = BuiltStage(spec, weights).model
        return model.eval()

    @python_api
    def export(
        self,
        out: str | os.PathLike[str],
        *,
        format: str = "safetensors",
        at: At = "latest",
        raw: bool = False,
        average: int = 1,
        force: bool = False,
    ) -> list[Path]:
        """Writes each trained stage's weights as a file, or with `format="diffusers"` as a pipeline's folder.

        Both have LoRA merged in. `format="lora"` writes the LoRA weights alone.
        It replaces only this run's earlier export, unless `force` is set.
        """
        from orchestrator.api.export import export_run

        check_folder(Path(out))
        choices = checkpoint_choices(self.store.current_start().config, at, raw=raw, average=average)
        return export_run(self.store, Path(out), format, choices, self.config, force, self.trusts_code)

    @python_api
    def evaluate(
        self,
        stages: str | Sequence[str] = (),
        *,
        on: str | None = None,
        data: str | os.PathLike[str] | None = None,
        metrics: str | Sequence[str] | None = None,
        samples: int | None = None,
        network: str | os.PathLike[str] | None = None,
        guidance: float | Sequence[float] = (),
        noise_levels: int | Sequence[int] = (),
        at: At = "latest",
        raw: bool = False,
        average: int = 1,
        device: DeviceChoice = "auto",
        quiet: bool = True,
    ) -> list[StageScore]:
        """Evaluates the run on this machine. It changes no checkpoint, and no score that training acts on.

        `on` is a validation set, `train` or `test`; `data` is a test set's path. Several values of `guidance`
        and `noise_levels` are swept.
        """
        from orchestrator.api.evaluate import EvalRequest, evaluate
        from orchestrator.console.progress import Display

        settings = {"metrics": metrics, "samples": samples, "network": network}
        request = EvalRequest(
            _as_list(stages), on, data, settings, _as_list(guidance), _as_list(noise_levels), device, self.trusts_code
        )
        choices = checkpoint_choices(self.store.current_start().config, at, raw=raw, average=average)
        with Display(quiet=quiet, stderr=True) as display:
            return list(evaluate(self.store, self.config, request, choices, display))

    @python_api
    def report(self, out: str | os.PathLike[str] | None = None, *, force: bool = False) -> str:
        """Refreshes the store's report and metrics files, or writes the report to `out`. Returns its location."""
        from orchestrator.reporting.reporter import Reporter

        reporter = Reporter(self.store, self.store.current_start())
        if out is None:
            reporter.refresh()
            return self.store.reports.report_location
        check_file(Path(out), "--out", "report", force=force)
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        Path(out).write_bytes(reporter.page())
        return os.fspath(out)

    @python_api
    def fork(
        self,
        to: str | os.PathLike[str],
        *,
        at: At = "latest",
        exist_ok: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Run":
        """Returns a new run in the store `to`, which goes on from the checkpoints that `at` chooses.

        It has their optimizer state, step and position in the data, and this run's settings and history.
        With `exist_ok`, such a fork that is there already is returned as it is.
        """
        from orchestrator.api.fork import fork_run

        store = fork_run(self.store, self.config, to, at, storage_options, exist_ok=exist_ok)
        moved = {"store": store.location, "storage_options": store.options}
        new = Run(store, self.config and self.config.model_copy(update=moved), trust_code=self.trusts_code)
        new.report()
        return new

    @python_api
    def verify(self) -> Verification:
        """Reads the whole run, and checks it against its checksums."""
        return verify(self.store, self.config)

    @python_api
    def rollback(
        self, stages: str | Sequence[str] = (), *, version: int | None = None, step: int | None = None
    ) -> list[Version]:
        """Makes an earlier checkpoint the latest, by default the previous one. Returns the new checkpoints.

        Without `stages`, every stage goes back to `version` or `step`.
        """
        return roll_back_stages(self.store, _as_list(stages), version, step)

    @python_api
    def gc(self, *, dry_run: bool = False) -> Collected:
        """Deletes the weights that `keep` does not spare. If the run was opened by a config, its `keep` applies."""
        return collect(self.store, self.config, dry_run=dry_run)


def _as_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value  # a label or a step from NumPy or torch
    return [value] if isinstance(value, str | int | float) else list(value)


@python_api
def load(run: ConfigSource, *, storage_options: Mapping[str, Any] | None = None, trust_code: bool = False) -> Run:
    """Opens a run, given its store (a folder or URL) or its config.

    With `trust_code`, sampling and evaluating may run the code that the store names, and not only the config's.
    """
    return Run(*open_store(run, storage_options), trust_code=trust_code)


def open_models(run: str, *, trust_code: bool) -> "Models":
    """Opens what `sample` and `upscale` are given: a run's store or config, or an export's folder."""
    from orchestrator.api.models import is_export

    return (Export(run) if is_export(Path(run)) else load(run, trust_code=trust_code)).models()


def open_store(run: ConfigSource, storage_options: Mapping[str, Any] | None = None) -> tuple[RunStore, Config | None]:
    if isinstance(run, str | os.PathLike) and not is_config_file(os.fspath(run)):
        store = RunStore.at(locate(os.fspath(run), Path.cwd()), storage_options)
        if not store.exists():
            raise UsageError(f"There is no run at {store.location}. Give a run's store, or its config file.")
        return store, None
    config = load_config(run)
    store = RunStore.at(config.store, config.storage_options | dict(storage_options or {}))
    store.check_usable()
    return store, config


def is_config_file(run: str) -> bool:
    path = Path(run)
    return "://" not in run and (path.is_file() or (path.suffix.lower() in CONFIG_SUFFIXES and not path.is_dir()))
