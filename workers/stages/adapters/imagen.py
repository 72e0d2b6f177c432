"""Trains one UNet of imagen-pytorch's `Imagen` or `ElucidatedImagen`, with the weight names of its `Unet`."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from schemas.config.models import ImagenModel
from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from workers.data.batches import Batch
from workers.stages.adapters.common import check_arguments, construct, import_library
from workers.stages.base import SampleInputs, Stage

_DEFAULT_TEXT_DIM = 768


@functools.cache
def imagen_pytorch() -> Any:
    if "imagen_pytorch" in sys.modules:
        return sys.modules["imagen_pytorch"]
    import transformers

    # On import, the library asks the Hub for the width of its default encoder, which a node may not reach.
    known = transformers.T5Config(d_model=_DEFAULT_TEXT_DIM)
    with mock.patch.object(transformers.T5Config, "from_pretrained", return_value=known):
        library = import_library("imagen-pytorch")
    library.t5.T5_CONFIGS.clear()
    library.imagen_pytorch.print_once = lambda _: None  # its advice would land in --json output
    return library


class ImagenStage(Stage):
    """Trains one UNet through the library's own loss and sampler."""

    def __init__(self, model: ImagenModel, key: str, given: Callable[[], Any] | None = None) -> None:
        """`given` returns the user's own `Imagen`, from which the UNet and all settings are copied."""
        self._model = model
        self._library = imagen_pytorch()
        self._given: Any = given() if given else None
        check_arguments(self._library, self._model, key)
        self._cached: tuple[nn.Module, Any] | None = None

    @functools.cached_property
    def _number(self) -> int:
        return len(self.context.cascade.chain(self.context.config.name))

    @functools.cached_property
    def _cascade(self) -> list[StageConfig]:
        """The whole cascade is needed, since arguments such as `timesteps` may list a value for each UNet."""
        stages = self.context.cascade.chain(self.context.config.name)
        for stage in self.context.cascade.stages:
            if stage.upsamples == stages[-1].name and stage.model.library == self._model.library:
                stages.append(stage)
        return stages

    def build(self) -> nn.Module:
        unet = self._construct_unet() if self._given is None else self._copy_unet()
        self._imagen(unet.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
        return unet

    def _copy_unet(self) -> nn.Module:
        width = self._given.text_embed_dim if self._given.condition_on_text else None
        if width != self.context.text_dim:
            raise UsageError(
                f"text: gives embeddings of the width {self.context.text_dim}, and the Imagen takes {width}. Name its "
                "encoder in `text.encoder`, or for embeddings of your own write `text: {encoder: null, dim: N}`."
            )
        unet: nn.Module = copy.deepcopy(self._given.unets[self._number - 1])
        return unet

    def _construct_unet(self) -> nn.Module:
        context = self.context
        unet: nn.Module = construct(
            getattr(self._library, self._model.unet_class),
            f"stages.{context.config.name}.model.unet",
            self._model.unet,
            # With other values, `Imagen` would replace it by a new one.
            lowres_cond=self._number > 1,
            cond_on_text=context.text_dim is not None,
            text_embed_dim=context.text_dim,
            channels=context.cascade.data.channels,
            channels_out=context.cascade.data.channels,
        )
        return unet

    def _imagen(self, unet: nn.Module) -> Any:
        """Returns the library's model around this UNet, with placeholders for the other UNets."""
        device = next(unet.parameters()).device
        if self._cached is None or self._cached[0] is not unet or self._cached[1].device != device:
            count = len(self._cascade if self._given is None else self._given.unets)
            unets = [self._library.NullUnet().to(device) for _ in range(count)]
            for placeholder in unets[1:]:
                placeholder.lowres_cond = True
            unets[self._number - 1] = unet
            if self._given is None:
                imagen = self._construct_imagen(unets)
            else:  # the memo puts these UNets in the place of its own
                imagen = copy.deepcopy(self._given, dict(zip(map(id, self._given.unets), unets, strict=True))).to(
                    device
                )
                imagen.only_train_unet_number = None
            self._cached = unet, imagen
        self._cached[1].training = unet.training  # the library restores this mode everywhere after sampling
        return self._cached[1]

    def _construct_imagen(self, unets: list[nn.Module]) -> Any:
        context = self.context
        return construct(
            getattr(self._library, self._model.variant),
            f"stages.{context.config.name}.model.options",
            self._model.options,
            tuple(unets),
            image_sizes=tuple(stage.image_size for stage in self._cascade),
            random_crop_sizes=tuple(stage.crop_size for stage in self._cascade),
            channels=context.cascade.data.channels,
            condition_on_text=context.text_dim is not None,
            text_embed_dim=context.text_dim or _DEFAULT_TEXT_DIM,
        )

    def _text(self, captions: Any, text: Tensor | None) -> dict[str, Tensor]:
        if text is None:
            return {}
        mask = self.context.text_mask(captions, text)
        return {"text_embeds": text.float() * mask[..., None], "text_masks": mask}

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        imagen = self._imagen(model)
        text = self._text(batch.captions, batch.text)
        loss: Tensor = imagen(imagen.unnormalize_img(batch.images), unet=model, unet_number=self._number, **text)
        return loss

    def sample(self, model: nn.Module, inputs: SampleInputs) -> Tensor:
        imagen = self._imagen(model)
        low = inputs.low_resolution
        guided = inputs.text is not None and imagen.can_classifier_guidance
        images = imagen.sample(
            **self._text(inputs.prompts, inputs.text),
            batch_size=len(inputs.seeds),
            cond_scale=inputs.settings.guidance if guided else 1.0,
            start_at_unet_number=self._number,
            stop_at_unet_number=self._number,
            start_image_or_video=None if low is None else imagen.unnormalize_img(low),
            use_tqdm=False,
            use_one_unet_in_gpu=False,
        )
        scaled: Tensor = imagen.normalize_img(images)
        return scaled
