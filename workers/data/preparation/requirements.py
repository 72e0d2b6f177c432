"""What a config needs prepared: each source once, at the sizes of the stages that use it."""

from dataclasses import dataclass, field

from schemas.config.data import Source
from schemas.config.run import Cascade
from workers.data.pixels import LARGEST_RAW_SIZE


@dataclass
class SourceRequirement:
    source: Source
    """Without the keys that only choose among its examples."""
    for_validation: bool
    sizes: dict[int, int] = field(default_factory=dict)
    """For each size, the shortest side that an image must have to be wanted at it."""


@dataclass(frozen=True)
class Use:
    part: int
    size: int
    min_size: int
    share: float


class DataRequirements:
    def __init__(self, config: Cascade) -> None:
        self.channels = config.data.channels
        self.parts: list[SourceRequirement] = []
        self.training: dict[str, list[Use]] = {}
        self.validation: dict[str, dict[str, Use]] = {}
        for stage in config.stages_on_data:
            sources_of, sizes = (
                config.sources_of(stage.name),
                [other.image_size for other in config.chain(stage.name)[-2:]],
            )
            self.training[stage.name] = [self._use(source, sizes, sources_of.share) for source in sources_of.training]
            self.validation[stage.name] = {name: self._use(s, sizes, None) for name, s in sources_of.validation.items()}

    def _use(self, source: Source, sizes: list[int], share: float | None) -> Use:
        read = Source(**source.model_dump(exclude={"min_size", "flip", "weight"}))
        same = (
            need.source.model_dump() == read.model_dump() and need.for_validation == (share is None)
            for need in self.parts
        )
        number = next((number for number, is_same in enumerate(same) if is_same), len(self.parts))
        if number == len(self.parts):
            self.parts.append(SourceRequirement(read, for_validation=share is None))
        wanted, min_size = self.parts[number].sizes, source.min_size or 0
        for size in sizes:
            wanted[size] = min(wanted.get(size, min_size), min_size) if size > LARGEST_RAW_SIZE else 0
        return Use(number, sizes[-1], min_size, share or 0)
