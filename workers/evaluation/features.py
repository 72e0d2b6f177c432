"""Loads the networks whose features FID and KID compare, and those that tell how well a picture fits a caption."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from schemas.config.evaluation import INCEPTION, EvaluationConfig
from schemas.errors import UsageError
from workers.encoders.base import quiet_transformers
from workers.encoders.hub import folder_digest
from workers.io.object_store import scratch_folder, sha256_of

_BATCH_SIZE = 16
_REMEDY = f"Give `{INCEPTION}`, or a vision model: a name on the Hugging Face Hub or a folder."

_DEFAULT_JUDGE = "google/siglip-base-patch16-224"

Extract = Callable[[Tensor], Tensor]


class FeatureNetwork:
    """Inception or a vision model of transformers, which stays in host memory while it is not in use."""

    def __init__(self, source: str) -> None:
        self.source = source
        is_inception = source == INCEPTION or Path(source).is_file()
        with torch.random.fork_rng(devices=[]):  # building a model draws from the caller's generator
            self._module, self._extract, self.revision = (_inception if is_inception else _vision_model)(source)
        self._module.eval()

    @contextlib.contextmanager
    def on_device(self, device: torch.device, before_forward: Callable[[], None]) -> Iterator[Extract]:
        """Moves the network to a device, and yields a function from uint8 `[B, H, W, C]` to features on the host."""

        @torch.no_grad()
        def features(images: Tensor) -> Tensor:
            rows = []
            for part in images.split(_BATCH_SIZE):
                before_forward()
                rows.append(self._extract(part.to(device).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)).float().cpu())
            return torch.cat(rows)

        try:
            self._module.to(device)
            yield features
        finally:
            self._module.cpu()

    @property
    def reads_text(self) -> bool:
        return hasattr(self._module, "get_text_features")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        with quiet_transformers():
            return transformers.AutoTokenizer.from_pretrained(self.source, trust_remote_code=False)

    @torch.no_grad()
    def similarities(self, image_features: Tensor, captions: Sequence[str]) -> Tensor:
        """Returns the cosine between each image's features and its caption's, as in CLIPScore (Hessel et al. 2021)."""
        model: Any = self._module
        length = model.config.text_config.max_position_embeddings  # SigLIP reads the last token, also if it is padding
        tokens = self._tokenizer(list(captions), padding="max_length", max_length=length, truncation=True)
        text = model.get_text_features(input_ids=torch.tensor(tokens.input_ids, device=model.device)).pooler_output
        return functional.cosine_similarity(image_features, text.float().cpu())


def text_and_image_network(source: str, networks: Callable[[str], FeatureNetwork]) -> FeatureNetwork:
    """Returns the network `source` if it is like CLIP, and otherwise SigLIP."""
    is_default = source in (INCEPTION, EvaluationConfig().network)
    return networks(source) if not is_default and networks(source).reads_text else networks(_DEFAULT_JUDGE)


def _inception(source: str) -> tuple[nn.Module, Extract, str]:
    """Loads the port of the original TensorFlow graph, with its way of resizing, which published figures use."""
    try:
        from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
    except (ImportError, RuntimeError) as error:  # a torchvision that does not match torch raises the latter
        raise UsageError(
            f"evaluation.network: Inception needs torch-fidelity and torchvision ({error}). Install the extra: "
            "pip install '.[inception]'."
        ) from None
    file = None if source == INCEPTION else source
    try:
        with scratch_folder() as scratch:
            if file:  # the library would run any code in it, and a stored run can name it
                torch.save(torch.load(file, "cpu", weights_only=True), scratch / "weights")
            checked = str(scratch / "weights") if file else None
            module = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], checked)
    except Exception as error:  # from urllib, pickle or torch
        raise UsageError(
            f"evaluation.network: cannot load Inception's weights ({type(error).__name__}). "
            "Give the path of torch-fidelity's weights-inception-2015-12-05 file."
        ) from None
    return module, lambda images: module(images)[0], sha256_of(Path(file)) if file else INCEPTION


def _vision_model(source: str) -> tuple[nn.Module, Extract, str]:
    try:
        with quiet_transformers():
            settings_file = Path(transformers.utils.cached_file(source, "preprocessor_config.json"))
            settings = json.loads(settings_file.read_bytes())
            model, report = transformers.AutoModel.from_pretrained(
                source, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
            )
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"evaluation.network: cannot load {source}: {cause} {_REMEDY}") from None
    # transformers fills missing weights in at random. A classifier's checkpoint often lacks just the pooler.
    missing = report["missing_keys"]
    if any("pooler" not in key for key in missing):
        raise UsageError(f"evaluation.network: {source} lacks some of its weights. {_REMEDY}")
    size = _input_size(settings)
    mean, deviation = (torch.tensor(settings.get(key, 0.5)).view(-1, 1, 1) for key in ("image_mean", "image_std"))

    def extract(images: Tensor) -> Tensor:
        # MPS lacks this kind of resizing, so the host does it.
        pixels = images.float().cpu() if images.device.type == "mps" else images.float()
        pixels = functional.interpolate(pixels / 255, size, mode="bicubic", antialias=True).clamp(0, 1)
        pixels = ((pixels - mean.to(pixels.device)) / deviation.to(pixels.device)).to(images.device)
        output = getattr(model, "get_image_features", model)(pixel_values=pixels)
        pooled = output if isinstance(output, Tensor) else None if missing else output.get("pooler_output")
        if pooled is None:
            hidden = output.last_hidden_state
            pooled = hidden.mean(dim=1 if hidden.ndim == 3 else (2, 3))
        features: Tensor = pooled.flatten(1)
        return features

    return model, extract, folder_digest(Path(source)) if Path(source).is_dir() else settings_file.parent.name


def _input_size(settings: dict[str, Any]) -> int:
    """Returns the size to which the whole image is resized. It is not cropped, so that its borders count too."""
    size = (settings.get("crop_size") if settings.get("do_center_crop") else None) or settings.get("size") or 224
    return int(size.get("height") or size.get("shortest_edge") or 224) if isinstance(size, dict) else int(size)
