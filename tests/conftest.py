import os
import subprocess

import pytest
from hypothesis import settings

from tests.support import COMMAND, WORDS, changed, tiny_config, train, write_images

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.pop("RAY_ADDRESS", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """A real T5 of one small layer, so that no test but the demo's needs the network."""
    import torch
    from transformers import T5Config, T5EncoderModel, T5Tokenizer

    folder = tmp_path_factory.mktemp("t5")
    vocabulary = [(piece, 0.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS)]]
    T5Tokenizer(vocab=vocabulary, extra_ids=0).save_pretrained(folder)
    torch.manual_seed(0)
    shape = T5Config(vocab_size=len(vocabulary), d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    T5EncoderModel(shape).save_pretrained(folder)
    return folder


@pytest.fixture
def config(tmp_path, data, encoder):
    return tiny_config(tmp_path / "run", data, encoder)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, data, encoder):
    """The config of a finished two-stage run, with previews. Tests must leave the run as it is."""
    config = tiny_config(tmp_path_factory.mktemp("trained") / "run", data, encoder)
    config = changed(config, defaults__steps_per_job=10, preview={"count": 4})
    train(config)
    return config


@pytest.fixture
def launch(tmp_path):
    """Starts the command in the background, and ends it after the test."""
    started = []

    def start(*arguments, env=None):
        log = tmp_path / f"command-{len(started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [COMMAND, *map(str, arguments)],
                stdout=file,
                stderr=subprocess.STDOUT,
                env=os.environ | (env or {}),
                start_new_session=True,
            )
        process.log = log
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
        print(process.log.read_text())
