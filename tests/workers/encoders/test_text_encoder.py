import shutil
import time

import pytest
import torch

from schemas.config.text import TextConfig
from schemas.errors import UsageError
from schemas.log import log_to
from workers.encoders import open_text_encoder
from workers.encoders.base import TextEncoder
from workers.encoders.prompts import encode_prompts
from workers.encoders.resolve import resolve_encoder

PROMPTS = ["", "a red dot"]


def record_of(folder):
    return resolve_encoder(TextConfig(encoder=str(folder), max_tokens=6))


def load(folder):
    return open_text_encoder(record_of(folder), torch.device("cpu"))


def test_prompts_are_lower_cased_stripped_and_padded(encoder):
    plain, shouted, other = load(encoder).encode(["a red dot", " A RED DOT ", "a blue dot"])
    assert plain.shape == (6, 16)
    assert torch.allclose(plain, shouted, atol=1e-6)
    assert not torch.allclose(plain, other, atol=1e-2)


def test_an_embedding_does_not_depend_on_its_neighbours(encoder):
    """Otherwise it would matter which captions an earlier preparation had encoded."""
    prompts = [f"a {' red' * (number % 4)} dot" for number in range(40)]
    model = load(encoder)
    prepared = torch.cat(list(model.batches(prompts)))
    assert torch.equal(prepared[37], next(model.batches(prompts[37:38]))[0])
    assert torch.equal(model.encode(prompts)[37], model.encode(prompts[37:38])[0])
    torch.testing.assert_close(model.encode(prompts), prepared)


def fail_on_the_gpu(monkeypatch, error):
    """Returns the thread counts of the calls on the CPU."""
    encode, threads = TextEncoder.encode, []

    def failing(self, prompts):
        if self._device.type == "cuda":
            raise error
        threads.append(torch.get_num_threads())
        return encode(self, prompts)

    monkeypatch.setattr(TextEncoder, "encode", failing)
    return threads


def test_prompts_are_encoded_on_all_cores_if_the_gpu_is_too_small(encoder, monkeypatch):
    expected, notes = load(encoder).encode(PROMPTS), []
    threads = fail_on_the_gpu(monkeypatch, torch.OutOfMemoryError())
    monkeypatch.setattr("loky.cpu_count", lambda: 3)
    with log_to(lambda record: notes.append(record.getMessage())):
        torch.testing.assert_close(encode_prompts(record_of(encoder), PROMPTS, torch.device("cuda")), expected)
    assert threads == [3]
    assert "does not fit" in notes[0]


def test_another_error_on_the_gpu_is_not_hidden(encoder, monkeypatch):
    fail_on_the_gpu(monkeypatch, RuntimeError("CUDA error: uncorrectable ECC error"))
    with pytest.raises(RuntimeError, match="ECC"):
        encode_prompts(record_of(encoder), PROMPTS, torch.device("cuda"))


@pytest.mark.gpu
def test_the_gpu_gives_the_same_embeddings_and_is_left_free(encoder):
    record, device = record_of(encoder), torch.device("cuda")
    encode_prompts(record, PROMPTS, device)  # cuBLAS keeps the workspace of its first call
    before = torch.cuda.memory_allocated()
    embeddings = encode_prompts(record, PROMPTS, device)
    assert torch.cuda.memory_allocated() <= before
    torch.testing.assert_close(embeddings, load(encoder).encode(PROMPTS), atol=1e-4, rtol=1e-4)


def test_a_folder_is_known_by_its_contents(encoder, tmp_path):
    moved = shutil.copytree(encoder, tmp_path / "moved")
    revision = resolve_encoder(TextConfig(encoder=str(encoder))).revision
    assert resolve_encoder(TextConfig(encoder=str(moved))).revision == revision
    weights = moved / "model.safetensors"
    revisions = {revision}
    for middle in (b"a", b"b"):
        weights.write_bytes(bytes(2**21) + middle + bytes(2**21))
        time.sleep(0.02)  # file times are coarse
        revisions.add(resolve_encoder(TextConfig(encoder=str(moved))).revision)
    assert len(revisions) == 3


@pytest.mark.parametrize("missing", ["config.json", "model.safetensors", "tokenizer*"])
def test_an_incomplete_model_is_refused(encoder, tmp_path, missing):
    folder = shutil.copytree(encoder, tmp_path / "t5", ignore=shutil.ignore_patterns(missing))
    with pytest.raises(UsageError, match=r"text\.encoder"):
        load(folder).encode(["a red dot"])


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UsageError, match="is a 'bert' model"):
        load(tmp_path)
