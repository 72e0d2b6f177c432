"""Implements `upscale`, which enlarges photos of any size with a cascade's upsamplers."""

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from orchestrator.api.models import Models
from orchestrator.api.outputs import (
    check_file,
    check_folder,
    check_outside_data,
    is_in_use,
    save_picture,
    was_made_from,
)
from orchestrator.api.pictures import ImageSource, read_picture
from orchestrator.api.sample import SampleOptions, check_options, choose_stages, device_for, encode_for_stages
from orchestrator.console.progress import Display
from orchestrator.console.text import counted
from schemas.errors import UsageError
from schemas.log import logger
from workers.data.limits import MAX_PIXELS
from workers.data.sources import files
from workers.io.object_store import sha256_of


@dataclass(frozen=True)
class _Photo:
    source: Path
    result: Path


class Upscaler:
    """A cascade's upsamplers, loaded once for any number of photos."""

    def __init__(self, models: Models, prompt: str, options: SampleOptions) -> None:
        config = models.start.config
        check_options(models.start, [prompt], options)
        names = _upsamplers(models, options)
        models.choose(names, options.at, raw=options.raw, average=options.average, autoguidance=None)
        self._data = config.data
        self._prompt, self._seed = prompt, options.seed
        # Without a prompt, guidance would compute the same prediction twice.
        self._overrides = options.overrides if prompt else options.overrides | {"guidance": 1}
        self._device = device_for(models, options)
        self._embeddings = encode_for_stages(models, names, "", [prompt] if prompt else [], self._device)
        self.stages = list(map(models.load, names))
        self.factor = math.prod(map(config.scale_of, names))

    def enlarge(self, photo: ImageSource, progress: Callable[[int, int], None] = lambda *_: None) -> Image.Image:
        from workers.sampling.tiles import upscale_in_tiles

        picture = read_picture(photo, self._data)
        if picture.width * picture.height * self.factor**2 > MAX_PIXELS:
            raise UsageError(
                f"Enlarged {float(self.factor):g} times, {photo} would have more than {MAX_PIXELS:,} pixels, which few "
                "programs open. Cut it into parts, or end at an earlier stage with --to."
            )
        for stage in self.stages:
            text = self._embeddings.get(stage.config.name)
            with stage.on_device(self._device):
                picture = upscale_in_tiles(stage, picture, self._prompt, text, self._seed, self._overrides, progress)
        return picture


def _upsamplers(models: Models, options: SampleOptions) -> list[str]:
    """Returns the upsamplers to pass through. The base stage before them need not be trained."""
    config = models.start.config
    last = options.to_stage or next((stage.name for stage in reversed(config.stages) if stage.is_upsampler), None)
    if last is None or not config.stage(options.from_stage or last).is_upsampler or not config.stage(last).is_upsampler:
        subject = f"Stage '{options.from_stage or last}' is not an" if last else "This model has no"
        raise UsageError(f"{subject} upsampler. Train a stage with `upsamples` or `scale`, and name that one.")
    first = options.from_stage or next(stage.name for stage in config.chain(last) if stage.is_upsampler)
    return choose_stages(models, first, options.to_stage)


def upscale_to_folder(
    models: Models, sources: Sequence[Path], out: Path, prompt: str, options: SampleOptions, *, force: bool
) -> None:
    """Saves a PNG for each photo. One that cannot be read does not keep the others from being enlarged."""
    check_folder(out)
    photos = _list_photos(sources, out)
    originals = {photo.source.resolve() for photo in photos}
    for photo in photos:
        if photo.result.resolve() in originals:
            raise UsageError(f"--out: the result would replace the photo {photo.result}. Choose another folder.")
        check_file(photo.result, "--out", "picture", force=force)
        if not force and photo.result.exists() and not was_made_from(photo.result, sha256_of(photo.source)):
            remedy = "Choose another folder, or add --force to replace it."
            raise UsageError(f"--out: {photo.result} was made from another photo than {photo.source}. {remedy}")
    is_new = not is_in_use(out)
    if not is_new:
        check_outside_data(out / "result.png", "--out", [models.start.config if models.store else None, models.config])
    upscaler = Upscaler(models, prompt, options)
    out.mkdir(parents=True, exist_ok=True)
    if is_new:  # the results are not to be read as data, or enlarged again
        (out / files.SAMPLES_MARKER).touch()

    failures = []
    with Display() as display:
        for photo in photos:
            try:
                result = upscaler.enlarge(photo.source, display.upscaling)
            except UsageError as error:
                failures.append(str(error))
                continue
            save_picture(result, photo.result, sha256_of(photo.source))
            display.clear()
            logger.info(f"Wrote {photo.result} ({result.width:,} x {result.height:,} px).")
    if done := len(photos) - len(failures):
        stages = " -> ".join(f"{stage.config.name} (step {stage.step:,})" for stage in upscaler.stages)
        logger.info(f"Enlarged {counted(done, 'photo')} by a factor of {float(upscaler.factor):g}, with {stages}.")
    if failures:
        raise UsageError("\n".join(failures))


def _list_photos(sources: Sequence[Path], out: Path) -> list[_Photo]:
    """Lists the files and the folders' pictures. A result is named after its photo, below the same subfolders."""
    names: dict[Path, Path] = {}
    for source in sources:
        if not source.exists():
            raise UsageError(f"There is no file or folder {source}. Correct the path.")
        found = _pictures_in(source) if source.is_dir() else [source]
        if not found:
            raise UsageError(f"{source} holds no pictures. Give a folder of PNG, JPEG or WebP files.")
        names |= {path: path.relative_to(source if source.is_dir() else source.parent) for path in found}

    def result_name(name: Path, *, with_ending: bool) -> Path:
        return name.with_name(f"{name.name}.png") if with_ending else name.with_suffix(".png")

    # Some file systems ignore case.
    stems = Counter(str(name.with_suffix("")).casefold() for name in names.values())
    results: dict[str, _Photo] = {}
    for path, name in names.items():
        photo = _Photo(path, out / result_name(name, with_ending=stems[str(name.with_suffix("")).casefold()] > 1))
        if (other := results.setdefault(str(photo.result).casefold(), photo)) is not photo:
            raise UsageError(f"{other.source} and {path} would both become {photo.result}. Give each its own --out.")
    return list(results.values())


def _pictures_in(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        # Earlier results and samples are left out, unless their own folder was given.
        folders[:] = [
            f for f in folders if not files.is_clutter(f) and not Path(parent, f, files.SAMPLES_MARKER).exists()
        ]
        pictures = (name for name in names if files.suffix_of(name) in files.IMAGE_SUFFIXES)
        found += [Path(parent, name) for name in pictures if not files.is_clutter(name)]
    return sorted(found)
