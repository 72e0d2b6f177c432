"""How much fine grain survives sampling, with an exact denoiser and with a trained upsampler.

python -m benchmarks.detail
"""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import orchestrator
from tests.workers.stages.test_diffusion import surviving_grain
from workers.standalone.sampling import sampling_timesteps

GRAIN = 0.03  # its deviation, for pixels in [-1, 1]
SAMPLERS = ("dpm++", "dpm++sde", "ddim", "ddpm")


def evenly_spaced(steps: int) -> list[int]:
    return np.linspace(995, 0, steps + 1)[:-1].round().astype(int).tolist()


def grain_of(picture: Image.Image) -> float:
    """The deviation of the differences between neighbours, as that of single pixels."""
    return float(np.diff(np.asarray(picture) / 127.5, axis=1).std() / 2**0.5)


def train_upsampler(folder: Path) -> orchestrator.Run:
    """On flat grey images with grain, which a smaller image does not show."""
    (folder / "data").mkdir()
    rng = np.random.default_rng(0)
    for number in range(512):
        pixels = rng.uniform(-0.5, 0.5) + rng.normal(0, GRAIN, (16, 16))
        Image.fromarray(((pixels + 1) * 127.5).round().astype(np.uint8)).save(folder / f"data/{number}.png")
    config = {
        "store": folder / "run",
        "data": {"path": folder / "data", "channels": 1},
        "text": None,
        "defaults": {"model": {"preset": "tiny"}, "steps": 1500, "batch_size": 16},
        "stages": [{"name": "base", "image_size": 4}, {"name": "sr", "image_size": 16}],
        "preview": None,
    }
    return orchestrator.train(config, stages=["sr"], quiet=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = train_upsampler(Path(folder))
        for spacing in (evenly_spaced, sampling_timesteps):
            with mock.patch("workers.diffusion.samplers.sampling_timesteps", spacing):
                for sampler in SAMPLERS:
                    pictures = run.sample(n=32, sampler=sampler, from_stage="sr", image=Image.new("L", (4, 4), 128))
                    shares = [*surviving_grain(sampler).tolist(), np.mean(list(map(grain_of, pictures))) / GRAIN]
                    print(spacing.__name__, sampler, *(f"{share:.0%}" for share in shares))


if __name__ == "__main__":
    main()
