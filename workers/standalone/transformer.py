"""A diffusion transformer on patches of pixels, as a diffusers model.

The blocks are those of DiT (Peebles and Xie 2023) with SwiGLU, QK-norm and rotary positions. They share one layer
that modulates them, as in PixArt (Chen et al. 2024), and read the text as further keys and values.
"""

import math
from typing import NamedTuple

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.loaders import PeftAdapterMixin
from diffusers.models.embeddings import get_timestep_embedding
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn
from torch.nn import functional

_TIME_FEATURES = 64
_POSITION_FREQUENCIES = 8
_ROTARY_BASE = 100


class Rotation(NamedTuple):
    """The rotary embedding of each token's row and column. Both tensors are `[tokens, 1, head_dim]`."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, head_dim: int) -> "Rotation":
        rates = _ROTARY_BASE ** -(torch.arange(head_dim // 4, device=positions.device) / (head_dim // 4))
        angles = (positions[..., None] * rates).flatten(1)[:, None]
        return cls(torch.cat([angles, angles], -1).cos(), torch.cat([-angles, angles], -1).sin())

    def turn(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cos, heads.roll(heads.shape[-1] // 2, -1), self.sin).to(heads.dtype)


def _normalised(values: Tensor) -> Tensor:
    return functional.layer_norm(values, values.shape[-1:], eps=1e-6)


def _modulated(tokens: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, _normalised(tokens), 1 + scale)


def _zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Block(nn.Module):
    """Attention to the image and the text, and then a SwiGLU layer. It starts as the identity."""

    def __init__(self, width: int, head_dim: int, dropout: float, *, has_text: bool) -> None:
        super().__init__()
        hidden = 8 * round(width / 3)
        self.modulation = nn.Parameter(torch.zeros(6 * width))
        self.query_gain = nn.Parameter(torch.ones(head_dim))
        self.to_qkv = nn.Linear(width, 3 * width, bias=False)
        self.text_to_kv = nn.Linear(width, 2 * width, bias=False) if has_text else None
        self.to_out = _zeroed(nn.Linear(width, width))
        self.up = nn.Linear(width, 2 * hidden)
        self.dropout = nn.Dropout(dropout)
        self.down = _zeroed(nn.Linear(hidden, width))

    def forward(
        self, tokens: Tensor, modulation: Tensor, text: Tensor | None, mask: Tensor | None, rotation: Rotation
    ) -> Tensor:
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = (modulation + self.modulation)[:, None].chunk(6, -1)
        attended = self._attend(_modulated(tokens, scale, shift), text, mask, rotation)
        tokens = torch.addcmul(tokens, 1 + gate, self.to_out(attended))
        switch, value = self.up(_modulated(tokens, mlp_scale, mlp_shift)).chunk(2, -1)
        return torch.addcmul(tokens, 1 + mlp_gate, self.down(self.dropout(functional.silu(switch) * value)))

    def _attend(self, tokens: Tensor, text: Tensor | None, mask: Tensor | None, rotation: Rotation) -> Tensor:
        head_dim = len(self.query_gain)
        query, key, value = self.to_qkv(tokens).unflatten(2, (3, -1, head_dim)).unbind(2)
        query = rotation.turn(_normalised(query) * self.query_gain)
        key = rotation.turn(_normalised(key))
        if self.text_to_kv is not None:
            text_key, text_value = self.text_to_kv(text).unflatten(2, (2, -1, head_dim)).unbind(2)
            key = torch.cat([key, _normalised(text_key)], 1)
            value = torch.cat([value, text_value], 1)
        query, key, value = (heads.transpose(1, 2).to(value.dtype) for heads in (query, key, value))
        return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


class PixelDecoder(nn.Module):
    """A few convolutions at full resolution, which join the patches and restore what is too fine for a token."""

    def __init__(self, width: int, in_channels: int, channels: int, out_channels: int) -> None:
        super().__init__()
        self.modulation = _zeroed(nn.Linear(width, 2 * channels))
        self.conv_in = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.conv_out = _zeroed(nn.Conv2d(channels, out_channels, 3, padding=1))

    def forward(self, features: Tensor, inputs: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.modulation(condition)[..., None, None].chunk(2, 1)
        hidden = torch.addcmul(shift, self.conv_in(inputs), 1 + scale) + features
        hidden = hidden + self.conv(functional.silu(hidden))
        output: Tensor = self.conv_out(functional.silu(hidden))
        return output


class PixelTransformer(ModelMixin, ConfigMixin, PeftAdapterMixin):  # type: ignore[misc]
    """Takes images of any height and width, and is called like diffusers' `UNet2DConditionModel`."""

    _supports_gradient_checkpointing = True

    @register_to_config  # type: ignore[untyped-decorator]
    def __init__(
        self,
        channels: int,
        width: int,
        depth: int,
        head_dim: int,
        patch_size: int,
        decoder_channels: int,
        upsamples: bool,
        text_dim: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.gradient_checkpointing = False
        in_channels = 2 * channels if upsamples else channels
        # The layers are in the order of their use, since DDP all-reduces in the reverse order of the parameters.
        times = 2 if upsamples else 1
        self.time_in = nn.Sequential(nn.Linear(times * _TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))
        self.pooled_text_in = nn.Linear(text_dim, width) if text_dim else None
        self.text_in = nn.Linear(text_dim, width) if text_dim else None
        self.modulation = _zeroed(nn.Linear(width, 6 * width))
        self.patch_in = nn.Linear(in_channels * patch_size**2, width)
        # A base stage has to know where in the picture it draws. An upsampler sees that, and may train on crops.
        self.position_in = None if upsamples else nn.Linear(4 * _POSITION_FREQUENCIES, width)
        self.blocks = nn.ModuleList(Block(width, head_dim, dropout, has_text=bool(text_dim)) for _ in range(depth))
        self.modulation_out = _zeroed(nn.Linear(width, 2 * width))
        self.patch_out = nn.Linear(width, decoder_channels * patch_size**2)
        self.decoder = PixelDecoder(width, in_channels, decoder_channels, channels)
        self.skip_gain = _zeroed(nn.Linear(width, in_channels))

    def forward(
        self,
        sample: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor | None = None,
        class_labels: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
    ) -> Transformer2DModelOutput:
        """Returns the prediction, `[B, C, H, W]`, as `.sample`.

        `sample` holds the noisy images, and for an upsampler its enlarged input in further channels. `timestep` and
        `class_labels` are the noise in these two, `[B]` from 0 to 1,000. `encoder_hidden_states` is the text,
        `[B, tokens, dim]`, and `encoder_attention_mask` is false for its padding.
        """
        height, width = sample.shape[2:]
        size = self.config.patch_size
        inputs = functional.pad(sample, (0, -width % size, 0, -height % size))
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        rows, columns = inputs.shape[2] // size, inputs.shape[3] // size
        positions = torch.cartesian_prod(*(torch.arange(count, device=sample.device) for count in (rows, columns)))

        timesteps = [timestep] if class_labels is None else [timestep, class_labels]
        times = torch.cat([get_timestep_embedding(each, _TIME_FEATURES) for each in timesteps], 1)
        condition = self.time_in(times.to(sample.dtype))
        text = mask = None
        if self.text_in is not None and self.pooled_text_in is not None:
            assert encoder_hidden_states is not None
            if encoder_attention_mask is None:
                encoder_attention_mask = encoder_hidden_states.ne(0).any(-1)
            total = (encoder_attention_mask[:, None].to(sample.dtype) @ encoder_hidden_states)[:, 0]
            condition = condition + self.pooled_text_in(_normalised(total))
            text = _normalised(self.text_in(encoder_hidden_states))
            mask = functional.pad(encoder_attention_mask, (len(positions), 0), value=True)[:, None, None]
        condition = functional.silu(condition)
        modulation = self.modulation(condition)

        # Under autocast, the tokens keep the inputs' 32 bits from block to block.
        tokens = self.patch_in(_as_patches(inputs, size)).to(sample.dtype)
        if self.position_in is not None:
            tokens = tokens + self.position_in(_position_features(positions).to(sample.dtype))
        rotation = Rotation.at(positions, self.config.head_dim)
        for block in self.blocks:
            if self.gradient_checkpointing and torch.is_grad_enabled():
                tokens = self._gradient_checkpointing_func(block, tokens, modulation, text, mask, rotation)
            else:
                tokens = block(tokens, modulation, text, mask, rotation)

        patches = self.patch_out(_modulated(tokens, *self.modulation_out(condition)[:, None].chunk(2, -1)))
        output = self.decoder(_as_images(patches, rows, size), inputs, condition)
        # A token may be narrower than its patch, and could then not carry the input's fine detail to the output.
        skipped = self.skip_gain(condition)[..., None, None] * inputs
        output = sum(skipped.split(self.config.channels, 1), output)
        return Transformer2DModelOutput(sample=output[..., :height, :width])


def _position_features(positions: Tensor) -> Tensor:
    """Returns waves of each token's place in the picture, which do not depend on the picture's size."""
    places = (positions + 0.5) / (positions[-1] + 1)
    angles = (places[..., None] * torch.arange(1, _POSITION_FREQUENCIES + 1, device=places.device) * math.pi).flatten(1)
    return torch.cat([angles.cos(), angles.sin()], 1)


def _as_patches(images: Tensor, size: int) -> Tensor:
    """Cuts `[B, C, H, W]` into `[B, tokens, size * size * C]`."""
    grid: Tensor = images.unflatten(3, (-1, size)).unflatten(2, (-1, size))
    return grid.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def _as_images(patches: Tensor, rows: int, size: int) -> Tensor:
    """Reverses `_as_patches`. The images have their channels last in memory."""
    grid: Tensor = patches.unflatten(2, (size, size, -1)).unflatten(1, (rows, -1))
    return grid.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
