"""Reads a diffusers pipeline's config files, and says which stage keys follow from them."""

import math
import posixpath
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import ValidationError

from schemas.config.diffusion import TIMESTEPS, DiffusionConfig
from schemas.config.pretrained import Family, Pipeline, PretrainedConfig
from schemas.config.shapes import Shape
from schemas.errors import UsageError
from schemas.records.exports import MANIFEST_FILE, ExportedStage, Manifest
from workers.encoders.hub import PIPELINE_INDEX, ModelFiles

_OWN_PIPELINE = "CascadeStagePipeline"
_FAMILIES: dict[str, Family] = {
    "DDPMPipeline": "unconditional",
    "DDIMPipeline": "unconditional",
    "IFPipeline": "if",
    "IFSuperResolutionPipeline": "if-upscaler",
    "StableDiffusionPipeline": "stable-diffusion",
    "StableDiffusionImg2ImgPipeline": "stable-diffusion",
    "StableDiffusionUpscalePipeline": "x4-upscaler",
    _OWN_PIPELINE: "export",
}
_SUPPORTED = (
    "`pretrained` takes DDPM, DeepFloyd IF, Stable Diffusion 1 and 2, the x4 upscaler, and this package's exports. "
    "For another family, write a custom stage: see docs/guides/your-own-model.md."
)
_SCHEDULERS = (
    "DDPM DDIM PNDM LMSDiscrete EulerDiscrete EulerAncestralDiscrete HeunDiscrete KDPM2Discrete KDPM2AncestralDiscrete "
    "DPMSolverMultistep DPMSolverSinglestep DEISMultistep UniPCMultistep"
)
_PREDICTIONS = {"epsilon": "epsilon", "v_prediction": "v"}
_UPSCALER_FACTOR = 4


class _Conventions(NamedTuple):
    """How a family's pipeline samples by default. DDPM's takes 1,000 steps, which is too slow for previews."""

    sampling: dict[str, Any]
    noising_scheduler: str | None = None
    has_vae: bool = False


_CONVENTIONS: dict[Family, _Conventions] = {
    "unconditional": _Conventions({"steps": 100}),
    "if": _Conventions({"steps": 100, "guidance": 7.0}),
    "if-upscaler": _Conventions({"steps": 50, "guidance": 4.0, "noise_level": 250}, "image_noising_scheduler"),
    "stable-diffusion": _Conventions({"steps": 50, "guidance": 7.5}, has_vae=True),
    "x4-upscaler": _Conventions({"steps": 75, "guidance": 9.0, "noise_level": 20}, "low_res_scheduler", has_vae=True),
}


@dataclass
class PipelineKeys:
    """What a pipeline says about the stage that starts from it."""

    pipeline: Pipeline
    channels: int
    shape: Shape
    input_shape: Shape | None
    """This and `shape` are the sizes at which it was trained."""
    settled: dict[str, Any] = field(default_factory=dict)
    """The stage keys that the weights depend on, and which a config therefore cannot change."""
    defaults: dict[str, Any] = field(default_factory=dict)
    export: ExportedStage | None = None
    """It is set if the pipeline is one of our own exports."""

    @property
    def reads_text(self) -> bool:
        return "text" not in self.settled or self.settled["text"] is not None


def read_pipeline(model: PretrainedConfig, revision: str | None, given: DiffusionConfig, key: str) -> PipelineKeys:
    """`given` is the stage's own `diffusion`, which must stand in for the scheduler of a network that has none."""
    reader = _Reader(ModelFiles(model.pretrained, revision, key), model.subfolder or "")
    try:
        return reader.keys(given)
    except (KeyError, TypeError, IndexError, ValidationError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a value is not what diffusers writes"
        raise UsageError(f"{key}: cannot read the configs of {model.pretrained}: {cause}. Give a whole one.") from None


class _Reader:
    def __init__(self, files: ModelFiles, subfolder: str) -> None:
        """`subfolder` holds the pipeline, or the network of the pipeline above it."""
        self._files = files
        self._folder = subfolder = subfolder.strip("/")
        self._network_folder: str | None = None
        self._index = files.read_json(subfolder, PIPELINE_INDEX)
        if self._index is None:
            self._network_folder = subfolder
            if subfolder and (index := files.read_json(posixpath.dirname(subfolder), PIPELINE_INDEX)):
                self._index, self._folder = index, posixpath.dirname(subfolder)

    def _refuse(self, problem: str, remedy: str = _SUPPORTED) -> UsageError:
        return UsageError(f"{self._files.key}: {self._files.source} {problem}. {remedy}")

    def _class_name(self) -> str:
        if self._index is None:
            return "DDPMPipeline"  # a network alone, which must then be an unconditional one
        name = self._index["_class_name"]
        return str(name[-1] if isinstance(name, list) else name)

    def _has(self, component: str) -> bool:
        return bool(self._index and self._index.get(component) and self._index[component][0])

    def _component(self, name: str, file: str) -> tuple[str, dict[str, Any] | None]:
        """Returns a component's folder and config. The oldest pipelines keep all of their files in one folder."""
        folder = posixpath.join(self._folder, name)
        if config := self._files.read_json(folder, file):
            return folder, config
        return self._folder, self._files.read_json(self._folder, file)

    def keys(self, given: DiffusionConfig) -> PipelineKeys:
        if (family := _FAMILIES.get(name := self._class_name())) is None:
            raise self._refuse(f"is a {name}")
        if self._network_folder is None:
            folder, network = self._component("denoiser" if family == "export" else "unet", "config.json")
        else:
            folder, network = self._network_folder, self._files.read_json(self._network_folder, "config.json")
        if network is None:
            remedy = (
                "Give a diffusers pipeline, such as google/ddpm-cifar10-32. For a run of your own, give a stage's "
                "folder from `cascade export --format diffusers`."
            )
            raise self._refuse("holds no network of diffusers", remedy)
        manifest = Manifest.model_validate(self._files.read_json(self._folder, MANIFEST_FILE) or {})
        export = next(iter(manifest.stages.values()), None)
        place = {"source": self._files.source, "folder": self._folder, "network_folder": folder}
        pipeline = Pipeline(family=family, revision=self._files.revision_of(folder), **place)
        if export and "model" in export.keys:
            keys = _keys_of_built_in(pipeline, export)
        elif family == "export":
            raise self._refuse(f"lacks the file {MANIFEST_FILE}", "Copy the whole export, with its hidden files.")
        else:
            keys = self._stock_keys(pipeline, network, given)
        if export:
            keys.export, keys.shape, keys.input_shape = export, export.shape, export.input_shape
            keys.defaults |= {key: export.keys[key] for key in ("diffusion", "sampling", "crop_size")}
        self._add_frozen_parts(keys)
        return keys

    def _add_frozen_parts(self, keys: PipelineKeys) -> None:
        source, encoder = self._files.source, keys.export and keys.export.encoder
        pinned = {} if self._files.is_folder else {"revision": keys.pipeline.revision}
        if self._has("text_encoder"):
            own = encoder.model_dump(include={"max_tokens", "lowercase"}) if encoder else {}
            keys.settled["text"] = {"encoder": source, "pipeline_folder": self._folder} | pinned | own
        elif not encoder:  # an export of a run whose data bring embeddings takes the run's `text`
            keys.settled["text"] = None
        vae = {"pretrained": source, "subfolder": self._folder} | pinned
        keys.settled["autoencoder"] = vae if self._has("vae") else None

    def _stock_keys(self, pipeline: Pipeline, network: dict[str, Any], given: DiffusionConfig) -> PipelineKeys:
        conventions = _CONVENTIONS[pipeline.family]
        vae = (self._component("vae", "config.json")[1] or {}) if conventions.has_vae else None
        self._check_network(pipeline.family, network, vae)
        factor = 1 if vae is None else 2 ** (len(vae["block_out_channels"]) - 1)
        size = network["sample_size"]
        height, width = (side * factor for side in (size if isinstance(size, list) else [size, size]))
        scheduler = self._scheduler("scheduler") or self._scheduler_of(given)
        if self._class_name() == "DDIMPipeline":  # these pipelines change the scheduler that they are given
            scheduler["_class_name"] = "DDIMScheduler"
        if pipeline.family == "stable-diffusion":
            scheduler |= {"steps_offset": 1, "clip_sample": False}
        pipeline.scheduler = scheduler
        pipeline.size_multiple = 2 ** (len(network["block_out_channels"]) - 1)

        keys = PipelineKeys(pipeline, 3 if vae else network["in_channels"], (height, width), None)
        keys.settled["diffusion"] = {
            "objective": "ddpm",
            "prediction": _PREDICTIONS[scheduler.get("prediction_type", "epsilon")],
            "schedule": "cosine" if scheduler.get("beta_schedule") == "squaredcos_cap_v2" else "linear",
            "residual_scale": 0,
        }
        thresholding = scheduler.get("thresholding", False) and not vae
        keys.defaults["sampling"] = conventions.sampling | {"sampler": "pipeline", "thresholding": thresholding}
        if conventions.noising_scheduler:
            pipeline.noising_scheduler = self._scheduler(conventions.noising_scheduler)
            if not pipeline.noising_scheduler:
                raise KeyError(conventions.noising_scheduler)
            scale = factor if vae else _UPSCALER_FACTOR
            keys.input_shape = (height // scale, width // scale)
            keys.channels = 3 if vae else network["in_channels"] // 2
            highest = (self._index or {}).get("max_noise_level", 350) if vae else TIMESTEPS - 1
            keys.defaults["diffusion"] = {"max_noise_level": min(highest, TIMESTEPS - 1)}
        if keys.channels not in (1, 3):
            raise self._refuse(f"draws {keys.channels} channels")
        return keys

    def _check_network(self, family: Family, network: dict[str, Any], vae: dict[str, Any] | None) -> None:
        name = network.get("_class_name", network.get("model_type"))
        if name != ("UNet2DModel" if family == "unconditional" else "UNet2DConditionModel"):
            raise self._refuse(f"holds the network {name}" + (" without a pipeline" if self._index is None else ""))
        is_upscaler = _CONVENTIONS[family].noising_scheduler is not None
        if not is_upscaler and (network.get("num_class_embeds") or network.get("class_embed_type")):
            raise self._refuse("takes class labels")
        if network.get("time_cond_proj_dim"):
            raise self._refuse("is a distilled model, which takes the guidance as an input")
        if vae is not None and network["in_channels"] != vae.get("latent_channels", 4) + 3 * is_upscaler:
            raise self._refuse(f"takes {network['in_channels']} channels, as a model for inpainting or depth does")

    def _scheduler(self, component: str) -> dict[str, Any]:
        config = self._component(component, "scheduler_config.json")[1]
        if config is None:
            return {}
        if self._index and self._has(component):  # the index decides which class reads the config
            config["_class_name"] = self._index[component][1]
        if config["_class_name"].removesuffix("Scheduler") not in _SCHEDULERS.split():
            raise self._refuse(f"has a {config['_class_name']}")
        if (steps := config.get("num_train_timesteps", TIMESTEPS)) != TIMESTEPS:
            raise self._refuse(f"was trained with {steps:,} timesteps, and not {TIMESTEPS:,}")
        if (prediction := config.get("prediction_type", "epsilon")) not in _PREDICTIONS:
            raise self._refuse(f"has the prediction type '{prediction}'")
        # JSON has no infinities, which are only defaults anyway.
        return {key: value for key, value in config.items() if not (isinstance(value, float) and math.isinf(value))}

    def _scheduler_of(self, given: DiffusionConfig) -> dict[str, Any]:
        if self._index or not {"prediction", "schedule"} <= given.model_fields_set or given.prediction == "x":
            remedy = (
                "Give a whole pipeline or, for a network alone, say how it was trained: diffusers' default is "
                "`diffusion: {prediction: epsilon, schedule: linear}`."
            )
            raise self._refuse("has no scheduler", remedy)
        return {
            "_class_name": "DDPMScheduler",
            "prediction_type": "v_prediction" if given.prediction == "v" else "epsilon",
            "beta_schedule": "squaredcos_cap_v2" if given.schedule == "cosine" else "linear",
        }


def _keys_of_built_in(pipeline: Pipeline, export: ExportedStage) -> PipelineKeys:
    pipeline = Pipeline.model_validate(pipeline.model_dump() | {"family": "export", "built_in": export.keys["model"]})
    diffusion = export.keys["diffusion"]
    settled = {key: diffusion[key] for key in ("objective", "prediction", "schedule", "shift", "residual_scale")}
    return PipelineKeys(pipeline, export.channels, export.shape, export.input_shape, {"diffusion": settled})
