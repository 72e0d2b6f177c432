"""Works out what a config needs prepared: each source once, in the framings of the stages that use it."""

from dataclasses import dataclass, field

from schemas.config.data import Source
from schemas.config.pretrained import AutoencoderConfig
from schemas.config.run import Cascade
from schemas.config.shapes import Framing
from schemas.config.stage import StageConfig
from workers.data.pixels import MAX_RAW_SIZE


@dataclass(frozen=True)
class LatentUse:
    """One encoding of a source's images. The latents of a mirrored image are not the mirrored latents."""

    framing: Framing
    autoencoder: AutoencoderConfig
    flipped: bool

    @property
    def name(self) -> str:
        assert self.autoencoder.latents is not None
        return f"{self.framing.name} {self.autoencoder.latents.revision}{' flipped' if self.flipped else ''}"

    @property
    def cell_bytes(self) -> int:
        """The size of a square image's means and standard deviations, in half precision."""
        assert self.autoencoder.latents is not None
        return 4 * self.autoencoder.latents.channels * self.framing.pixels // self.autoencoder.latents.factor**2


@dataclass
class SourceRequirement:
    """One source to prepare, without the config keys that only select among its examples."""

    source: Source
    for_validation: bool
    sizes: dict[Framing, int] = field(default_factory=dict)
    """Each framing maps to the shortest side that an image must have to be stored in it."""
    latents: dict[str, LatentUse] = field(default_factory=dict)


@dataclass(frozen=True)
class SourceUse:
    """One stage's use of one source. `share` is the fraction of it that is held out for validation."""

    part: int
    framing: Framing
    min_size: int
    share: float


def framings_read(config: Cascade, stage: str) -> list[Framing]:
    """Returns the framing of an upsampler's input, if it is one, and then the stage's own."""
    return [framing for framing in (config.input_framing(stage), config.framing(stage)) if framing]


class DataRequirements:
    """The sources that a config needs prepared, and how each stage uses them for training and validation."""

    def __init__(self, config: Cascade) -> None:
        self._config = config
        self.channels = config.data.channels
        self.parts: list[SourceRequirement] = []
        self.training: dict[str, list[SourceUse]] = {}
        self.validation: dict[str, dict[str, SourceUse]] = {}
        for stage in config.stages_on_data:
            sources_of = config.sources_of(stage.name)
            self.training[stage.name] = [self._use(source, stage, sources_of.share) for source in sources_of.training]
            self.validation[stage.name] = {name: self._use(s, stage, None) for name, s in sources_of.validation.items()}

    def _use(self, source: Source, stage: StageConfig, share: float | None) -> SourceUse:
        read = Source(**source.model_dump(exclude={"min_size", "flip", "weight"}))
        wanted = (read.model_dump(), share is None)
        known = [(need.source.model_dump(), need.for_validation) for need in self.parts]
        number = known.index(wanted) if wanted in known else len(known)
        if number == len(known):
            self.parts.append(SourceRequirement(read, for_validation=share is None))
        need = self.parts[number]
        min_size = source.min_size or 0
        for framing in framings_read(self._config, stage.name):
            is_large = framing.pixels > MAX_RAW_SIZE**2
            need.sizes[framing] = min(need.sizes.get(framing, min_size), min_size) if is_large else 0
        if stage.autoencoder:
            flips = [False, True] if source.flip and share is not None else [False]
            uses = (LatentUse(framing, stage.autoencoder, flipped) for flipped in flips)
            need.latents |= {use.name: use for use in uses}
        return SourceUse(number, framing, min_size, share or 0)
