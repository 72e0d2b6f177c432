import shutil

import pytest
import torch

from schemas.config.run import TextConfig
from schemas.errors import UsageError
from workers.encoders import open_text_encoder
from workers.encoders.resolve import resolve_encoder


def load(folder):
    return open_text_encoder(resolve_encoder(TextConfig(encoder=str(folder), max_tokens=6)), torch.device("cpu"))


def test_prompts_are_lower_cased_stripped_and_padded(encoder):
    plain, shouted, other = load(encoder).encode(["a red dot", " A RED DOT ", "a blue dot"])
    assert plain.shape == (6, 16)
    assert torch.allclose(plain, shouted, atol=1e-6)
    assert not torch.allclose(plain, other, atol=1e-2)


def test_an_embedding_does_not_depend_on_its_neighbours(encoder):
    """Otherwise it would matter which captions an earlier preparation had encoded."""
    prompts = [f"a {' red' * (number % 4)} dot" for number in range(40)]
    model = load(encoder)
    assert torch.equal(model.encode(prompts)[37], model.encode(prompts[37:38])[0])


def test_a_folder_is_known_by_its_contents(encoder, tmp_path):
    moved = shutil.copytree(encoder, tmp_path / "moved")
    revision = resolve_encoder(TextConfig(encoder=str(encoder))).revision
    assert resolve_encoder(TextConfig(encoder=str(moved))).revision == revision
    weights = moved / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    assert resolve_encoder(TextConfig(encoder=str(moved))).revision != revision


@pytest.mark.parametrize("missing", ["config.json", "model.safetensors", "tokenizer*"])
def test_an_incomplete_model_is_refused(encoder, tmp_path, missing):
    folder = shutil.copytree(encoder, tmp_path / "t5", ignore=shutil.ignore_patterns(missing))
    with pytest.raises(UsageError, match=r"text\.encoder"):
        load(folder).encode(["a red dot"])


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UsageError, match="is a 'bert' model"):
        load(tmp_path)
