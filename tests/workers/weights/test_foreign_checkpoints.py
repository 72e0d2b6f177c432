"""Tests what `import` and the adapters say without the libraries. tests/peers has the rest."""

import importlib.util
import os

import pytest
import torch

from orchestrator import UsageError, import_checkpoint
from tests.support import base_only, train


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "There is no file"),
        (lambda path: path.write_bytes(b"PK\x03\x04 cut off"), "is damaged"),
        (lambda path: torch.save({"model": {}, "steps": 1000}, path), "is not a checkpoint"),
        (lambda path: torch.save({"weight": torch.zeros(1)}, path), "is not a checkpoint"),
        (lambda path: torch.save({"model": {}, "step": Payload(path.with_name("ran"))}, path), "would run code"),
    ],
)
def test_a_foreign_file_is_refused_and_runs_nothing(config, tmp_path, write, message):
    write(tmp_path / "file.pt")
    with pytest.raises(UsageError, match=message):
        import_checkpoint(tmp_path / "file.pt", config)
    assert {path.name for path in tmp_path.iterdir()} <= {"file.pt"}


@pytest.mark.parametrize("kind", ["imagen-pytorch", "denoising-diffusion-pytorch"])
def test_a_missing_library_is_named(config, kind):
    if importlib.util.find_spec(kind.replace("-", "_")):
        pytest.skip(f"{kind} is installed")
    with pytest.raises(UsageError, match=f"pip install {kind}"):
        train(base_only(config, defaults__model={"kind": kind}))
