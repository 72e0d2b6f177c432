"""Sizes the recipe that `init` writes to the data and the hardware, in pure functions.

The GPU sizes are reasoned from published recipes and from traced memory. They were not tuned on GPUs.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from schemas.config.run import DeviceKind
from schemas.footprint import MIXED_ACTIVATION_RATIO, USABLE_MEMORY, Footprint
from schemas.gpus import GIB

_CPU_SIZES = [(16, 32), (8, 16), (8,)]
_GPU_SIZES = [(64, 256, 1024), (64, 256, 512), (64, 256), (64, 128), (32, 64), (16, 32), (8, 16), (8,)]
_CROP_SIZE = 256

# Below this many images, a model can learn them by heart in the time that it needs to learn to draw.
_SMALL_DATA = 50_000
# The base stage's and the upsamplers' presets, with the images, the GB of a GPU and the GB of all GPUs that they need.
_PRESETS = [
    ("xl", "medium", 100_000_000, 16, 1000),
    ("large", "medium", 5_000_000, 16, 160),
    ("medium", "small", _SMALL_DATA, 16, 20),
    ("small", "small", 0, 0, 0),
]
_CPU_BATCH = 64
_CPU_JOB_STEPS = 250
_PATIENCE_EPOCHS = 25  # overfitting takes many epochs to show, and a shorter flat stretch is the scores' noise
_MAX_BATCH = 2048
_MAX_LOCAL_BATCH = 256  # more examples on a GPU no longer make each one cheaper
_MAX_STATE_FRACTION = 2 / 3  # of a GPU's usable memory, which leaves the rest to activations
_MIN_STEPS = 3000

_CAPTIONS_KEPT_WHOLE = 0.95
_MIN_TOKENS = 16
_MAX_TOKENS = 77
# T5 has a token for most short words and pairs of digits, and two for the word "a".
_TOKEN = re.compile(r"\b(?=a\b)|[a-z]{1,7}|\d{1,2}|[^\W\d]{1,2}|\S")
_HAS_A_DIRECTION = re.compile(
    r"\d|\b(left|right|east|west|\w*clockwise|(letter|digit|number|word|text|sign|logo|arrow|clock|map|flag)s?"
    r"|written|writing|says|reads)\b|^\w$|\"",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Hardware:
    device: DeviceKind
    gpus: int = 0
    gpu_memory: int = 0
    """The bytes of each CUDA GPU."""


@dataclass(frozen=True)
class StageRecipe:
    name: str
    image_size: int
    crop_size: int | None
    preset: str
    batch_size: int
    shard_optimizer: bool = False
    shard_model: bool = False
    gradient_checkpointing: bool = False


@dataclass(frozen=True)
class Recipe:
    """The settings that depend on the size of the data or of the hardware. All stages have the same length."""

    stages: list[StageRecipe]
    steps: int
    steps_per_job: int
    warmup_steps: int
    validation: float
    patience: int | None
    """The patience of early stopping, if there is any."""
    dropout: float = 0
    compile: bool = False
    wants_flips: bool = False


Footprints = Callable[[Sequence[StageRecipe], float], Sequence[Footprint]]
"""Takes a cascade's stages and their dropout, and returns the footprint of each."""


def size_recipe(examples: int, typical_size: int, hardware: Hardware, footprints: Footprints) -> Recipe:
    """Returns the recipe for this many images. `footprints` is only called for CUDA."""
    is_small = examples < _SMALL_DATA
    if hardware.device == "cpu":
        stages = _stages(_CPU_SIZES, typical_size, ("tiny", "tiny"))
        stages[0] = replace(stages[0], batch_size=_CPU_BATCH)
        validation = held_out_share(examples, at_least=10)
        patience = max(math.ceil(_PATIENCE_EPOCHS * examples / (_CPU_BATCH * _CPU_JOB_STEPS)), 3)
        return Recipe(stages, 2000, _CPU_JOB_STEPS, 30, validation, patience if is_small and validation else None)

    dropout = 0.1 if is_small else 0
    stages = _stages(_GPU_SIZES, typical_size, _presets(examples, typical_size, hardware))
    if hardware.device == "cuda":
        traced = zip(stages, footprints(stages, dropout), strict=True)
        base, *upsamplers = (_fitted(stage, footprint, examples, hardware, len(stages)) for stage, footprint in traced)
        # An upsampler learns from every pixel and so needs fewer images, but it must still see all of them.
        stages = [base, *(replace(s, batch_size=max(s.batch_size, base.batch_size // 8)) for s in upsamplers)]
    steps = max(int(float(f"{_epochs(examples) * examples / stages[0].batch_size:.2g}")), _MIN_STEPS)
    validation = held_out_share(examples, at_least=40)
    return Recipe(
        stages,
        steps,
        steps_per_job=next((length for length in (1000, 500, 250) if steps >= 40 * length), 100),
        warmup_steps=min(steps // 20, 1000),
        validation=validation,
        patience=5 if is_small and validation else None,
        dropout=dropout,
        compile=hardware.device == "cuda",
        wants_flips=is_small,
    )


def _stages(cascades: Sequence[Sequence[int]], typical_size: int, presets: tuple[str, str]) -> list[StageRecipe]:
    """Returns the largest cascade that hardly enlarges the images, with the smallest batches."""
    first, *later = next((sizes for sizes in cascades if sizes[-1] <= typical_size * 1.15), cascades[-1])
    stages = [StageRecipe("base", first, None, presets[0], 32)]
    for size in later:
        crop_size = _CROP_SIZE if size > _CROP_SIZE else None
        stages.append(StageRecipe("sr" if len(later) == 1 else f"sr{size}", size, crop_size, presets[1], 8))
    return stages


def _presets(examples: int, typical_size: int, hardware: Hardware) -> tuple[str, str]:
    """Returns the largest presets that the data can feed, and that the GPUs can train in reasonable time."""
    gigabytes = round(hardware.gpu_memory / GIB * 1.05)  # a GPU reports a little less than it is sold with
    return next(
        (base, upsampler)
        for base, upsampler, min_examples, min_each, min_total in _PRESETS
        if examples >= min_examples and gigabytes >= min_each and gigabytes * hardware.gpus >= min_total
        if base != "xl" or typical_size >= 128  # smaller images get a base stage below 64 px
    )


def _fitted(stage: StageRecipe, footprint: Footprint, examples: int, hardware: Hardware, stages: int) -> StageRecipe:
    """Returns the stage with the memory savings that it needs, and a batch that fills its share of the GPUs."""
    usable = USABLE_MEMORY * hardware.gpu_memory
    gpus = max(hardware.gpus // stages, 1)
    for shard_optimizer, shard_model in ((False, False), (True, False), (False, True)):
        state = footprint.state_memory(gpus, shard_optimizer=shard_optimizer, shard_model=shard_model)
        if state <= _MAX_STATE_FRACTION * usable or hardware.gpus == 1:
            break
    left = usable - state - (0 if shard_model else footprint.weights / 2)  # autocast keeps a 16-bit copy
    local_batch = left / (MIXED_ACTIVATION_RATIO * (footprint.activations or 1))
    # Beyond about the root of the data's size, a larger batch only costs steps. Upsamplers need half of that.
    useful = min(2 ** round(math.log2(max(examples, 1)) / 2), _MAX_BATCH) // (1 if stage.name == "base" else 2)
    filling = 2 ** math.floor(math.log2(max(min(local_batch, _MAX_LOCAL_BATCH), 1) * gpus))
    return replace(
        stage,
        batch_size=max(min(filling, useful), useful // 8, stage.batch_size),  # small GPUs take several passes
        shard_optimizer=shard_optimizer,
        shard_model=shard_model,
        gradient_checkpointing=local_batch < 2,
    )


def _epochs(examples: int) -> float:
    """Returns 400 epochs for a thousand images and 50 for a million, so that more data always train for longer."""
    return float(400 * (max(examples, 1) / 1000) ** -0.3)


def describe_epochs(epochs: float) -> str:
    return f"{epochs:,.0f}" if epochs >= 10 else f"{epochs:.2g}"


def held_out_share(examples: int, at_least: int) -> float:
    """Holds out 2% and at most a few thousand, or more of a small dataset, which needs them to find its best."""
    if examples < 30:
        return 0
    share = min(max(at_least / examples, 0.02), 0.1)
    return round(share, 2) if share * examples <= 5000 else max(float(f"{5000 / examples:.1g}"), 0.0001)


def max_tokens(captions: Sequence[str]) -> tuple[int, float]:
    """Returns a `text.max_tokens` that keeps nearly all captions whole, and the share that it cuts.

    The tokens are estimated, so that `init` downloads no tokenizer.
    """
    lengths = sorted(len(_TOKEN.findall(caption.lower())) + 1 for caption in captions)  # the 1 ends the text
    if not lengths:
        return _MIN_TOKENS, 0
    usual = lengths[math.floor(_CAPTIONS_KEPT_WHOLE * (len(lengths) - 1) + 0.5)]
    # A quarter more allows for rare words, and for prompts that are longer than the captions.
    limit = min(max(8 * math.ceil(1.25 * usual / 8), _MIN_TOKENS), _MAX_TOKENS)
    return limit, sum(length > limit for length in lengths) / len(lengths)


def flips_seem_harmless(captions: Sequence[str], *, is_grey: bool) -> bool:
    """Returns whether the captions suggest that a mirrored image is as true as the original.

    Grey images are often scans, digits or documents. Without captions in English there is no evidence either way.
    """
    if is_grey or not captions or 10 * sum(not caption.isascii() for caption in captions) > len(captions):
        return False
    return not any(_HAS_A_DIRECTION.search(caption) for caption in captions)
