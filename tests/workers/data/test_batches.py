import io

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from schemas.errors import UsageError
from schemas.jobs import StageSpec
from tests.support import base_only, changed, make_spec, write_images
from tests.workers.data.support import encoded, folder_of, jsonl, number_of, parquet_of, png, prepared, read, tar_of
from workers.data import shards
from workers.data.sources import entries
from workers.data.streams import ExampleStream
from workers.diffusion.crops import BatchCrops
from workers.encoders import open_text_encoder

CPU = torch.device("cpu")
PROMPTS = ["", *(f"a {colour} {noun}" for colour in ("red", "green", "blue") for noun in ("square", "dot"))]


def numbers(stream, count):
    return [number_of(image) for image in stream.batch(range(count)).pixels]


def numbered(root, numbers, size=16):
    return str(folder_of(root, {f"{number}.png": png(number, size) for number in numbers}))


def test_each_epoch_visits_every_training_image_once_in_a_new_order(config, tmp_path):
    made = prepared(changed(config, data__path=numbered(tmp_path / "d", range(24)), data__validation=0.3, text=None))
    count, (held_out,) = made.dataset.examples()["base"], made.dataset.held_out["base"]["validation"]
    drawn, part = numbers(made.stream(), 2 * count), made.data.part(0)
    kept_out = {int(part.example(row)["source"][:-4]) for row in part.rows(held_out)}
    assert 0 < len(kept_out) == 24 - count
    assert sorted(drawn[:count]) == sorted(drawn[count:]) == sorted(set(range(24)) - kept_out)
    assert drawn[:count] != drawn[count:]


@pytest.mark.parametrize("rows_in_a_piece", [2, 2048])
def test_an_image_comes_with_all_of_its_own_captions(config, monkeypatch, rows_in_a_piece):
    """Small pieces store their captions in a table that they share, and a single piece stores its own."""
    monkeypatch.setattr(shards, "_SHARD_BYTES", 800)
    monkeypatch.setattr(entries, "_MAX_ENTRIES", rows_in_a_piece)
    made = prepared(changed(config, defaults__diffusion={"caption_dropout": 0.25}))
    assert sum(table.captions.rows for table in made.dataset.common_text) == (7 if rows_in_a_piece == 2 else 1)
    assert (made.dataset.captions, made.dataset.embedding_bytes) == (6, 6 * 6 * 16 * 2)
    embeddings = next(open_text_encoder(made.start.encoder, CPU).batches(PROMPTS))

    batch = made.stream("sr").batch(range(400))
    chosen = torch.cdist(batch.text.flatten(1).float(), embeddings.flatten(1)).argmin(dim=1)
    colours, low_colours = (t.float().mean(dim=(1, 2)).argmax(dim=1) for t in (batch.pixels, batch.low_pixels))
    assert torch.equal(batch.text, embeddings[chosen].half())
    assert torch.equal(colours, low_colours)
    assert torch.equal((chosen[chosen > 0] - 1) // 2, colours[chosen > 0])
    assert set(chosen.tolist()) == set(range(7))
    assert 70 < (chosen == 0).sum() < 130


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_beyond_the_budget_the_worker_computes_the_same_embeddings(config, device):
    cached, computed = prepared(config), prepared(changed(config, text__budget="1kB"))
    assert (cached.dataset.embedding_mode, computed.dataset.embedding_mode) == ("cached", "computed")
    assert computed.decoded == 0
    assert not any(table.embeddings for table in computed.dataset.common_text)
    model = open_text_encoder(cached.start.encoder, torch.device(device), half=True)
    assert model.encode_on_device(["a"]).element_size() == 2
    text = computed.stream().batch(range(50)).encoded(model.encode_on_device).text
    assert torch.allclose(text.cpu(), cached.stream().batch(range(50)).text, atol=0.1)


def test_flips_are_asked_for_and_keep_both_sizes_alike(config, tmp_path):
    image = Image.new("RGB", (16, 16))
    image.paste("white", (0, 0, 8, 16))
    config = changed(config, data__path=folder_of(tmp_path / "d", {"a.png": encoded(image)}), text=None)
    config = changed(config, stages__sr__crop_size=None)
    assert prepared(config).stream("sr").batch(range(100)).pixels[:, 0, 0, 0].all()
    made = prepared(changed(config, stages__sr__data={"flip": True}))
    batch = made.stream("sr").batch(range(100))
    assert torch.equal(batch.pixels[:, 0, 0], batch.low_pixels[:, 0, 0])
    assert 30 < batch.pixels[:, 0, 0, 0].count_nonzero() < 70
    assert made.stream("base").batch(range(100)).pixels[:, 0, 0, 0].all()


@pytest.mark.parametrize(("size", "objective"), [(16, "ddpm"), (144, "ddpm"), (32, "flow")])
def test_the_built_in_model_gets_the_crops_of_the_whole_images_that_a_subclass_gets(config, tmp_path, size, objective):
    config = changed(config, defaults__diffusion={"objective": objective})
    data = write_images(tmp_path / "d", count=3, size=size)
    config = changed(config, data__path=data, data__flip=True, text=None, stages__sr__image_size=size)
    made = prepared(config)
    crops = made.stream("sr").batch(range(30))
    subclass = {"target": "orchestrator:DiffusionStage", "options": config["defaults"]["model"]}
    custom = make_spec(changed(config, stages__sr__model=subclass, stages__sr__upsamples="base"), "sr")
    whole = ExampleStream(made.data, custom).batch(range(30))
    held_out = ExampleStream(made.data, StageSpec(made.start, "sr"), "training").batch(range(3))
    assert [batch.images.shape[2:] for batch in (crops, whole, held_out)] == [(8, 8), (size, size), (size, size)]
    cutters = [BatchCrops(batch, made.start.config.stage("sr")) for batch in (crops, whole)]
    pairs = [(cutter.images(), cutter.enlarged(whole.low_resolution)) for cutter in cutters]
    torch.testing.assert_close(*pairs, rtol=0, atol=0)


def test_sources_are_mixed_by_weight_or_else_by_size(config, tmp_path):
    few, many = numbered(tmp_path / "few", range(4)), numbered(tmp_path / "many", range(100, 120))
    config = changed(config, text=None, data={"sources": [few, many], "validation": 0})
    assert sorted(numbers(prepared(config).stream(), 24)) == [*range(4), *range(100, 120)]
    weighted = prepared(changed(config, data__sources=[{"path": few, "weight": 3}, {"path": many, "weight": 1}]))
    assert sorted(numbers(weighted.stream(), 80)) == sorted([*range(4)] * 15 + [*range(100, 120)])
    assert weighted.decoded == 0


def test_a_stage_narrows_or_replaces_the_data(config, tmp_path):
    numbered(tmp_path / "d", range(5), size=8)
    config = changed(config, text=None, data__path=numbered(tmp_path / "d", range(5, 8), size=200))
    made = prepared(changed(config, stages__sr__data={"min_size": 200}, stages__sr__image_size=160))
    assert (set(numbers(made.stream("base"), 8)), set(numbers(made.stream("sr"), 8))) == (set(range(8)), {5, 6, 7})
    assert [(s.count, s.too_small, s.enlarged) for s in made.dataset.training["sr"]] == [(3, 5, 0)]
    wider = prepared(changed(config, stages__sr__image_size=160))  # the small ones were not stored at that size
    assert (wider.decoded, set(numbers(wider.stream("sr"), 8))) == (5, set(range(8)))

    made = prepared(changed(config, stages__sr__data={"path": numbered(tmp_path / "own", [50, 51])}))
    assert set(numbers(made.stream("sr"), 8)) == {50, 51}
    assert [sorted(part.contents) for part in made.dataset.parts] == [["8", "captions"], ["16", "8", "captions"]]
    with pytest.raises(UsageError, match=r"stages\.sr\.data\.min_size: .* the largest has 200"):
        prepared(changed(config, stages__sr__data={"min_size": 201}))


def test_validation_may_have_sources_of_its_own(config, tmp_path):
    sets = {"near": numbered(tmp_path / "near/test", range(3)), "far": {"path": str(tmp_path / "near")}}
    dataset = prepared(changed(config, text=None, data__validation=sets)).dataset
    assert dataset.examples()["base"] == 24
    assert {name: chosen.count for name, (chosen,) in dataset.held_out["sr"].items()} == {"near": 3, "far": 3}


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


ROWS = np.arange(8, dtype=np.float32).reshape(2, 4)
NO_ENCODER = {"encoder": None, "dim": 4, "max_tokens": 3}


@pytest.mark.parametrize(
    ("files", "key"),
    [
        ({"a.png": None, "a.npy": npy(ROWS)}, "npy"),
        (
            {"a.png": None, "a.t5.safetensors": safetensors.torch.save({"x": torch.tensor(ROWS).bfloat16()})},
            ".t5.safetensors",
        ),
        ({f"{n}.tar": tar_of({"a.png": None, "a.clip.npy": npy(ROWS)}) for n in range(2)}, "clip.npy"),
        ({"a.parquet": parquet_of([{"jpg": png(), "T5": ROWS.tolist()}])}, "T5"),
        ({"a.parquet": parquet_of([{"image": {"bytes": png()}, "t5": npy(ROWS)}])}, "t5"),
        ({"a.png": None, "metadata.jsonl": jsonl({"file_name": "a.png", "e": ROWS.tolist()})}, "e"),
        ({"a.png": None, "e/1.npy": npy(ROWS), "t.csv": "image,e\na.png,e/1.npy"}, "e"),
    ],
)
def test_precomputed_embeddings_reach_the_batch(config, tmp_path, files, key):
    config = base_only(config, data__path=folder_of(tmp_path / "d", files), data__embeddings=key, text=NO_ENCODER)
    text = prepared(config).stream().batch(range(60)).text
    assert text.unique(dim=0).tolist() == [[[0] * 4] * 3, [*ROWS.tolist(), [0] * 4]]


def test_precomputed_embeddings_that_do_not_fit_are_cut_skipped_or_refused(tmp_path):
    arrays = {
        "a": ROWS[0],
        "b": np.ones((2, 5, 4)),
        "c": ROWS * np.nan,
        "d": np.array([{}]),
        "e": ROWS * 1e6,
    }
    root = folder_of(
        tmp_path, dict.fromkeys(f"{n}.png" for n in "abcdef") | {f"{n}.npy": npy(a) for n, a in arrays.items()}
    )
    found = read(root, text=NO_ENCODER, embeddings="npy")
    assert [(item.embeddings.shape, item.truncated) for item in found.decoded] == [
        ((1, 3, 4), False),
        ((2, 3, 4), True),
    ]
    assert ["not finite" in found.skipped[f"{name}.png"] for name in "cde"] == [True, False, True]
    assert found.skipped["f.png"] == "no embeddings"
    with pytest.raises(UsageError, match=r"are 4 wide, and the run's 5"):
        read(root, text=NO_ENCODER | {"dim": 5}, embeddings="npy")
    with pytest.raises(UsageError, match=r"have 1 tokens, and `text\.max_tokens` is 3"):
        read(root, embeddings="npy")


def test_precomputed_and_computed_embeddings_share_a_batch(config, data, tmp_path):
    own = folder_of(tmp_path / "d", {"a.png": png(), "a.npy": npy(np.full((6, 16), 7))})
    sources = [
        {"path": str(data), "caption_lines": "first", "weight": 1},
        {"path": str(own), "embeddings": "npy", "weight": 1},
    ]
    made = prepared(
        changed(
            config, data={"sources": sources}, text__embeddings="computed", defaults__diffusion={"caption_dropout": 0}
        )
    )
    text = made.stream().batch(range(6)).encoded(lambda prompts: torch.ones(len(prompts), 6, 16)).text
    assert text[:, 0, 0].tolist() == [7, 1] * 3
