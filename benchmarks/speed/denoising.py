"""denoising-diffusion-pytorch's model, against its `Trainer`."""

import contextlib
import io
from collections.abc import Iterator

import denoising_diffusion_pytorch as library
import torch

from benchmarks.speed.bench import Bench, Row, timed

_BATCH = 32
# The UNet, the image size, and the steps between saves.
_SIZES = {
    "cpu": ({"dim": 32, "dim_mults": (1, 2, 4)}, 32, 20),
    "cuda": ({"dim": 64, "dim_mults": (1, 2, 4, 8)}, 128, 200),
}


def measure(bench: Bench) -> Iterator[Row]:
    unet, size, steps = _SIZES[bench.device]
    torch.set_num_threads(bench.threads)
    model = library.GaussianDiffusion(library.Unet(**unet), image_size=size)
    place = {"results_folder": bench.root / "theirs", "save_and_sample_every": 10**9, "calculate_fid": False}
    trainer = library.Trainer(model, bench.data, train_batch_size=_BATCH, train_num_steps=0, **place)

    def theirs() -> None:
        trainer.train_num_steps += steps
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            trainer.train()
        trainer.save(1)

    settings = {"image_size": size, "batch_size": _BATCH, "steps_per_job": steps, "threads": bench.threads}
    settings |= {
        "model": {"kind": "denoising-diffusion-pytorch", "unet": unet},
        "ema": {"every": 10},
        "precision": "fp32",
    }

    def ours(compiled: bool) -> float:
        return bench.images_a_second(
            bench.config(text=None, data__flip=True, defaults=settings | {"compile": compiled})
        )

    name = "denoising-diffusion-pytorch's model, against its `Trainer`"
    sides = {name: lambda: ours(False), f"{name}, with `compile`": lambda: ours(True)}
    yield from bench.throughput(sides, lambda: steps * _BATCH / timed(theirs), "≥ 1.2", bench.repeats)
