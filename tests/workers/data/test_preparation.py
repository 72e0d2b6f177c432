import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import orchestrator
from schemas.config.shapes import Framing
from schemas.errors import RunError, Stopped, UsageError
from tests.support import changed, checksums, damage, train
from tests.web import serving_folder
from tests.workers.data.support import folder_of, number_of, parquet_of, png, prepared, tar_of, zip_of
from workers.data.prepared_data import pieces_of
from workers.data.shards import ShardReader
from workers.data.sources import entries
from workers.encoders.base import TextEncoder
from workers.store import RunStore


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(entries, "_MIN_ENTRIES", 4)
    monkeypatch.setattr(entries, "_USUAL_ENTRIES", 8)


def captioned(numbers):
    return {
        f"{n:04d}.{end}": c for n in numbers for end, c in (("png", png(n, 16)), ("txt", f"a {'red ' * (n % 3)}{n}"))
    }


@pytest.fixture
def folder(tmp_path):
    return folder_of(tmp_path / "data", captioned(range(0, 200, 2)))


@pytest.fixture
def config(config, folder):
    return changed(config, data__path=folder)


@pytest.fixture
def encoded(monkeypatch):
    """Records the captions that reach the encoder."""
    seen, batches = [], TextEncoder.batches
    monkeypatch.setattr(TextEncoder, "batches", lambda self, prompts: seen.extend(prompts) or batches(self, prompts))
    return seen


def shards_in(store):
    return {path.name for path in Path(store).glob("data/shards/*")}


def assert_same_batches(one, other):
    first, second = (made.stream("sr").batch(range(150)) for made in (one, other))
    for name in ("images", "low_resolution", "text"):
        assert torch.equal(getattr(first, name), getattr(second, name))


def test_only_what_changed_is_done_again_and_the_result_is_that_of_a_fresh_start(config, folder, tmp_path, encoded):
    assert (prepared(config).decoded, len(encoded)) == (100, 101)
    before = shards_in(config["store"])
    encoded.clear()
    folder_of(folder, captioned([51]) | {"0100.txt": "a blue dot", "0150.png": png(999, 16)})
    (folder / "0020.png").unlink()

    again = prepared(config)
    assert (again.decoded, sorted(encoded)) == (2, ["a 51", "a blue dot"])
    assert len(shards_in(config["store"]) - before) < len(before) / 2
    fresh = prepared(changed(config, store=tmp_path / "fresh"))
    assert again.dataset == fresh.dataset
    assert_same_batches(again, fresh)


@pytest.mark.parametrize(
    ("change", "decoded", "captions"),
    [
        ({"data__validation": 0.5, "data__min_size": 4, "data__flip": True}, 0, 0),
        ({"text__max_tokens": 5}, 0, 101),
        ({"data__captions": "filenames"}, 0, 100),
        ({"stages__sr__image_size": 32}, 100, 0),
        ({"data__background": [0, 0, 0]}, 100, 0),
    ],
)
def test_a_changed_key_costs_only_what_depends_on_it(config, encoded, change, decoded, captions):
    prepared(config)
    encoded.clear()
    assert (prepared(changed(config, **change)).decoded, len(encoded)) == (decoded, captions)


def test_a_new_shard_is_all_that_is_read(config, tmp_path):
    folder = folder_of(tmp_path / "tars", {f"{n}.tar": tar_of(captioned(range(10 * n, 10 * n + 10))) for n in range(2)})
    assert prepared(changed(config, data__path=folder / "{0..1}.tar")).decoded == 20
    folder_of(folder, {"2.tar": tar_of(captioned(range(20, 25)))})
    assert prepared(changed(config, data__path=folder / "*.tar")).decoded == 5


def test_shared_prepared_data_tell_apart_files_with_the_same_names_sizes_and_times(config, tmp_path):
    seen = []
    for number in (1, 2):
        folder = folder_of(tmp_path / str(number), {"a.png": png(number)})
        os.utime(folder / "a.png", (0, 0))
        made = prepared(changed(config, text=None, data__path=folder, data__prepared=tmp_path / "shared"))
        seen.append(number_of(made.stream().batch(range(1)).pixels[0]))
    assert seen == [1, 2]


@pytest.mark.parametrize("kind", ["files", "tars", "parquet"])
def test_adding_examples_moves_none_across_the_split(config, tmp_path, kind):
    def held_out(numbers, name):
        halves = [numbers[::2], numbers[1::2]]  # packed anew, under other names
        files = {
            "files": captioned(numbers),
            "tars": {f"{name}-{n}.tar": tar_of(captioned(half)) for n, half in enumerate(halves)},
            "parquet": {
                f"{name}-{n}.parquet": parquet_of({"jpg": png(k)} for k in half) for n, half in enumerate(halves)
            },
        }
        root = folder_of(tmp_path / name, files[kind])
        made = prepared(changed(config, data__path=root, text=None, data__validation=0.25))
        part, (chosen,) = made.data.part(0), made.dataset.held_out["base"]["validation"]
        return {number_of(part.pixels(row, Framing(((8, 8),)), 3, 1)) for row in part.rows(chosen)}

    before = held_out(range(25, 125), "a")
    assert 12 < len(before) < 40
    assert {number for number in held_out(range(150), "b") if 25 <= number < 125} == before


def test_an_interrupted_preparation_resumes(config, tmp_path):
    def stop_half_way(what, done, total):
        if done >= 50:
            raise Stopped

    with pytest.raises(Stopped):
        prepared(config, stop_half_way)
    assert not list(Path(config["store"]).glob("data/sets/*"))
    resumed = prepared(config)
    assert resumed.decoded <= 50
    assert resumed.dataset == prepared(changed(config, store=tmp_path / "fresh")).dataset


def test_concurrent_preparations_agree(config):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(prepared, [changed(config, text=None)] * 2)
    assert first.dataset == second.dataset
    assert len(list(Path(config["store"]).glob("data/sets/*"))) == 1


def test_a_small_stage_reads_nothing_of_the_large_images(config):
    made = prepared(changed(config, stages__sr__image_size=256))
    for piece in pieces_of(made.dataset.parts[0], ShardReader(RunStore.at(config["store"]).prepared)):
        for shard in piece.images["256"]:
            Path(config["store"], f"data/shards/{shard.sha256}.arrow").unlink()
    assert len({number_of(image) for image in made.stream("base").batch(range(100)).pixels}) == 100


@pytest.mark.parametrize("size", [16, 256])
def test_altered_pixels_are_refused_until_they_are_repaired(config, size):
    made = prepared(config := changed(config, stages__sr__image_size=size))
    shard = pieces_of(made.dataset.parts[0], ShardReader(RunStore.at(config["store"]).prepared))[1].images[str(size)][0]
    path = Path(config["store"], f"data/shards/{shard.sha256}.arrow")
    contents = bytearray(path.read_bytes())
    contents[shard.cells_at + 5] ^= 1
    path.write_bytes(contents)
    with pytest.raises(RunError, match=r"damaged.*--repair"):
        made.stream("sr").batch(range(100))
    repaired = prepared(config, repair=True)
    assert (repaired.dataset, repaired.decoded) == (made.dataset, shard.rows)
    assert len(made.stream("sr").batch(range(100)).pixels) == 100


def test_runs_share_prepared_data_and_no_longer_need_the_source(config, folder, tmp_path, capsys):
    config = changed(config, data__prepared=tmp_path / "shared", defaults__steps=2, preview={"count": 1})
    orchestrator.prepare(config, overrides={"device": "cuda"}, quiet=True)
    assert not Path(config["store"]).exists()
    shards = shards_in(tmp_path / "shared")
    train(config)
    shutil.rmtree(folder)
    run = train(changed(config, store=tmp_path / "second"))
    assert "as they were last prepared" in capsys.readouterr().err
    assert checksums(tmp_path / "second") == checksums(config["store"])
    assert (shards_in(tmp_path / "shared"), shards_in(config["store"])) == (shards, set())
    assert run.verify().ok
    damage(min((tmp_path / "shared/data/shards").iterdir()))
    assert not orchestrator.load(config["store"]).verify().ok
    with pytest.raises(UsageError, match="does not exist"):
        train(changed(config, stages__sr__image_size=32, store=tmp_path / "third"))


def test_a_run_keeps_its_choice_of_embeddings(config, tmp_path):
    config = changed(config, text__budget="1kB", defaults__steps=4, stages=config["stages"][:1])
    train(changed(config, store=tmp_path / "whole"))
    train(changed(config, defaults__steps=2))
    train(changed(config, text__budget="1TB"))
    assert checksums(config["store"]) == checksums(tmp_path / "whole")
    train(changed(config, text__embeddings="cached", defaults__steps=5))
    starts = [RunStore.at(config["store"]).start(number) for number in (1, 2, 3)]
    assert [start.embedding_mode for start in starts] == ["computed", "computed", "cached"]
    assert len({start.encoder.revision for start in starts}) == 1


def test_a_run_without_an_encoder_previews_and_samples(config, tmp_path):
    rows = [{"jpg": png(n), "text": f"row {n}", "clip": [[float(n)] * 4]} for n in range(6)]
    root = folder_of(tmp_path / "own", {"a.parquet": parquet_of(rows)})
    config = changed(config, data__path=root, data__embeddings="clip", preview={"count": 4}, defaults__steps=2)
    run = train(changed(config, text={"encoder": None, "dim": 4, "max_tokens": 1}))
    assert RunStore.at(config["store"]).preview().prompts == ["row 0", "row 1", "row 3", "row 4"]
    first, second = (run.sample(embeddings=[[value] * 4])[0] for value in (1, 500))
    assert first.tobytes() != second.tobytes()
    with pytest.raises(UsageError, match="cannot encode a prompt"):
        run.sample("a bird")


def test_data_ten_times_the_cache_train_from_s3_to_the_same_weights(config, minio, tmp_path):
    config = changed(config, defaults__steps=8, stages__sr__image_size=32)
    train(config)
    size = sum(path.stat().st_size for path in Path(config["store"]).glob("data/shards/*"))
    cache = tmp_path / "cache"
    remote = changed(config, store=tmp_path / "second", data__prepared=minio.new_store(), storage_options=minio.options)
    run = train(changed(remote, data__cache=cache, data__cache_size=size // 10))
    assert checksums(tmp_path / "second") == checksums(config["store"])
    assert 0 < sum(path.stat().st_size for path in cache.rglob("*.page")) <= size // 10
    assert all(0 < version.data_seconds < version.train_seconds for version in run.history())


def test_a_damaged_cache_is_fetched_again(config, minio, tmp_path):
    cache = tmp_path / "cache"
    config = changed(config, data__prepared=minio.new_store(), storage_options=minio.options, data__cache=cache)
    first = prepared(config)
    first.stream("sr").batch(range(150))
    for number, page in enumerate(cache.rglob("*.page")):
        page.write_bytes(bytes(page.stat().st_size // (1 + number % 2)))
    assert_same_batches(prepared(config), prepared(changed(config, data__prepared=None)))


def test_a_source_that_no_longer_answers_is_taken_as_it_was_prepared(config, tmp_path, capsys):
    with serving_folder(folder_of(tmp_path / "web", {"a.zip": zip_of(captioned(range(3)))})) as address:
        config = changed(config, text=None, data__path=f"{address}/a.zip", retry_for=0.1)
        orchestrator.prepare(config, quiet=True)
    orchestrator.prepare(config)
    said = capsys.readouterr()
    assert ("3 training images" in said.out, "as they were last prepared" in said.err) == (True, True)
