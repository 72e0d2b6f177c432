import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from schemas.errors import RunError
from schemas.jobs import PrepareJob
from tests.support import changed, make_start
from workers.data import tables
from workers.data.batches import ExampleStream, PreparedData
from workers.data.prepare import prepare
from workers.models.encoder_lookup import look_up_encoder
from workers.models.text import TextEncoder
from workers.randomness import derive, permutation
from workers.store import RunStore

CPU = torch.device("cpu")


def prepared(config, tmp_path):
    start = make_start(config)
    start = start.model_copy(update={"encoder": look_up_encoder(start.config.text)})
    store = RunStore.at(config["store"]).prepared
    prepare(PrepareJob(dataset="00", config=start.config, encoder=start.encoder), store, CPU, lambda *_: None)
    return start, store.dataset("00"), PreparedData(store, store.dataset("00"), tmp_path)


@given(st.integers(1, 500), st.integers(0, 2**40))
def test_an_epoch_is_a_permutation(length, seed):
    assert sorted(permutation(length, seed)) == list(range(length))


def test_the_random_streams_never_change():
    """Stored runs would no longer resume to the same weights."""
    assert derive(0, "base", 0) == 5888638132621198523
    assert permutation(6, 0, "base", 0).tolist() == [2, 1, 3, 0, 5, 4]


def test_each_epoch_visits_every_training_image_once_in_a_new_order(config, tmp_path):
    start, dataset, data = prepared(changed(config, data__validation=0.3), tmp_path)
    stream, count = ExampleStream(data, start, "base"), dataset.train
    first, second = ([stream.row(epoch * count + offset) for offset in range(count)] for epoch in (0, 1))
    assert 0 < dataset.validation == 24 - count
    assert sorted(first) == sorted(second) == [row for row in range(24) if not data.index.cell(row, "held_out")]
    assert first != second


def test_an_image_comes_with_its_own_captions_across_shards(config, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_SHARD_BYTES", 1500)
    start, dataset, data = prepared(changed(config, defaults__diffusion={"caption_dropout": 0.25}), tmp_path)
    assert min(len(dataset.index), len(dataset.embeddings), len(dataset.images[16])) > 1
    prompts = ["", *(f"a {colour} {noun}" for colour in ("red", "green", "blue") for noun in ("square", "dot"))]
    embeddings = TextEncoder(start.encoder, CPU).encode(prompts)

    batch = ExampleStream(data, start, "sr").batch(range(400))
    chosen = torch.cdist(batch.text.flatten(1).float(), embeddings.flatten(1)).argmin(dim=1)
    colours, low_colours = (t.float().mean(dim=(1, 2)).argmax(dim=1) for t in (batch.images, batch.low_resolution))
    assert torch.equal(colours, low_colours)
    assert torch.equal((chosen[chosen > 0] - 1) // 2, colours[chosen > 0])
    assert set(chosen.tolist()) == set(range(7))
    assert 70 < (chosen == 0).sum() < 130


def test_each_distinct_caption_is_encoded_once_and_problems_are_counted(config, data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    (folder / "000.png").write_bytes(b"")
    (folder / "001.txt").write_text("A RED SQUARE\na red dot a red dot a red dot")
    _, dataset, _ = prepared(changed(config, data__path=folder, stages__sr__image_size=32), tmp_path)
    assert (dataset.train, dataset.captions, dataset.truncated_captions) == (23, 7, 1)
    assert sum(shard.rows for shard in dataset.embeddings) == 7 + 1
    assert [(item.source, item.reason) for item in dataset.skipped] == [("000.png", "empty file")]
    assert dataset.enlarged == {8: 0, 32: 23}


def test_an_altered_shard_is_refused(config, tmp_path):
    start, dataset, data = prepared(config, tmp_path)
    shard = next((tmp_path / "run").rglob(f"{dataset.images[8][0].sha256}*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(RunError, match="damaged"):
        ExampleStream(data, start, "base").batch(range(1))
