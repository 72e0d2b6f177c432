"""Compares a LoRA run with the model that it began from, and with its merged export in stock diffusers."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image

import orchestrator

HERE = Path(__file__).parent
STEPS = 25


def sample(run: str, at: str, count: int, folder: Path) -> tuple[list[np.ndarray], list[int]]:
    """Returns the pictures of `cascade sample`, and the seeds with which a pipeline draws the same."""
    options = ["--at", at, "-n", str(count), "--steps", str(STEPS), "--out", str(folder)]
    subprocess.run([sys.executable, "-m", "orchestrator", "sample", run, *options], check=True)
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    pictures = [np.asarray(Image.open(folder / row["file_name"]).copy()) for row in rows]
    return pictures, [row["noise_seeds"]["base"] for row in rows]


def size_of_weights(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", nargs="?", default=str(HERE / "runs/stamps"))
    parser.add_argument("--out", type=Path, default=HERE / "runs/samples.png")
    parser.add_argument("-n", type=int, default=16, help="how many pictures to draw")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        before, _ = sample(arguments.store, "0", arguments.n, folder / "before")
        after, seeds = sample(arguments.store, "latest", arguments.n, folder / "after")
        (merged,) = orchestrator.load(arguments.store).export(folder / "merged", format="diffusers")
        base_bytes = size_of_weights(merged)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        stock = DiffusionPipeline.from_pretrained(merged)(len(seeds), generators, num_inference_steps=STEPS).images

    checkpoint_bytes = size_of_weights(max(Path(arguments.store, "stages/base/blobs").iterdir()))
    print(
        f"A checkpoint has {checkpoint_bytes / 1e6:.2f} MB, or {checkpoint_bytes / base_bytes:.1%} of the base model."
    )
    print(
        f"Training moved a pixel by {np.abs(np.subtract(after, before, dtype=int)).mean():.1f} grey levels on average."
    )
    print(f"Stock diffusers differs by at most {np.abs(np.subtract(after, stock, dtype=int)).max()} grey levels.")
    sheet = Image.fromarray(np.vstack([np.hstack(before), np.hstack(after)]))
    sheet.resize((2 * sheet.width, 2 * sheet.height), Image.Resampling.NEAREST).save(arguments.out)


if __name__ == "__main__":
    main()
