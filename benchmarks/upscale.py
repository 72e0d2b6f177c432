"""Enlarges parts of a photo with a run's upsamplers, and reports the time, the memory and the PSNR.

python -m benchmarks.upscale RUN PHOTO
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

_SIZES = ((250, 175), (500, 350), (1000, 700))


def upscale(run: str, photo: Path, out: Path) -> tuple[float, float]:
    """Returns the command's seconds, and its peak resident memory in MB."""
    began = time.monotonic()
    command = [sys.executable, "-m", "orchestrator", "upscale", run, str(photo), "--out", str(out), "--force"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6


def psnr(picture: Image.Image, truth: Image.Image) -> float:
    return float(10 * np.log10(255**2 / np.square(np.subtract(picture, truth, dtype=float)).mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("photo", type=Path)
    parser.add_argument("--out", type=Path, default=Path("upscaled"))
    arguments = parser.parse_args()
    whole = ImageOps.fit(Image.open(arguments.photo).convert("RGB"), _SIZES[-1])

    print("| Photo | Result | Time | Peak memory |")
    with tempfile.TemporaryDirectory() as folder:
        for width, height in _SIZES:
            file = Path(folder, f"{width}x{height}.png")
            whole.crop((0, 0, width, height)).save(file)
            seconds, memory = upscale(arguments.run, file, arguments.out)
            result = Image.open(arguments.out / file.name)
            sizes = f"{width:,} x {height:,} | {result.width:,} x {result.height:,}"
            print(f"| {sizes} | {seconds:.0f} s | {memory:.0f} MB |", flush=True)

        factor = result.width // whole.width
        truth = whole.crop((0, 0, whole.width // factor * factor, whole.height // factor * factor))
        small = truth.resize((truth.width // factor, truth.height // factor), Image.Resampling.BICUBIC)
        small.save(file := Path(folder, "reduced.png"))
        upscale(arguments.run, file, arguments.out)
    ours, plain = Image.open(arguments.out / file.name), small.resize(truth.size, Image.Resampling.BICUBIC)
    print(f"Reduced and enlarged again: {psnr(ours, truth):.1f} dB, where bicubic has {psnr(plain, truth):.1f} dB.")


if __name__ == "__main__":
    main()
