"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence)."""

import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")

# In the order of the publisher's labels.
CAPTIONS = [
    "a t-shirt",
    "trousers",
    "a pullover",
    "a dress",
    "a coat",
    "a sandal",
    "a shirt",
    "a sneaker",
    "a bag",
    "an ankle boot",
]


def read_split(folder: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The images of `train` or `t10k`, padded from 28 to 32 px, and their labels."""

    def read(name: str, header: int) -> NDArray[np.uint8]:
        path = folder / f"{split}-{name}-ubyte.gz"
        if not path.exists():
            raise SystemExit(
                f"{path} is missing. Install Debian's dataset-fashion-mnist, or download the four .gz files from "
                "https://github.com/zalandoresearch/fashion-mnist and give their folder with --source."
            )
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    images = read("images-idx3", header=16).reshape(-1, 28, 28)
    return np.pad(images, ((0, 0), (2, 2), (2, 2))), read("labels-idx1", header=8)
