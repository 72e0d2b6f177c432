"""Pictures of any shape: rectangles, padding and aspect buckets."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from orchestrator import Export, UsageError
from orchestrator.api.init import write_config
from schemas.config.loading import load_config
from schemas.config.shapes import Framing, aspect_buckets
from tests.support import TINY_TRANSFORMER, base_only, changed, checksums, stored_scores, train
from tests.workers.data.support import prepared, report_on
from workers.data.buckets import BucketOrder, runs_of_one_bucket
from workers.data.images import framed
from workers.data.pixels import decode_pixels, encode_pixels
from workers.diffusion.crops import BatchCrops


@pytest.fixture
def config(config, shapes):
    return changed(
        config, data__path=shapes, data__fit="buckets", stages__base__image_size=16, stages__sr__image_size=32
    )


def numbers_in(batch):
    return [round(int(pixels[pixels.shape[0] // 2, pixels.shape[1] // 2, 0]) / 10) for pixels in batch.pixels]


@settings(max_examples=200)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=700), st.integers(1, 9), st.integers(0, 20))
def test_each_epoch_holds_every_example_once_and_few_steps_mix_shapes(buckets, batch_size, first):
    def bucket_at(position):
        return buckets[(position - first) % len(buckets)]

    order = BucketOrder(bucket_at, first, len(buckets), batch_size)
    for epoch in (2, 0):
        positions = range(first + epoch * len(buckets), first + (epoch + 1) * len(buckets))
        assert sorted(order[position] for position in positions) == list(positions)
        steps = [range(p, p + batch_size) for p in positions[: len(positions) - batch_size + 1] if p % batch_size == 0]
        mixed = sum(len(runs_of_one_bucket(step, lambda p: bucket_at(order[p]))) > 1 for step in steps)
        assert mixed <= (len(set(buckets)) + 1) * math.ceil(len(buckets) / (256 * batch_size))


@given(st.integers(4, 64), st.sampled_from([1, 2, 8, 64]), st.integers(1, 4000), st.integers(1, 4000))
def test_buckets_keep_the_area_and_a_larger_stage_chooses_the_same_one(steps, multiple, width, height):
    buckets = aspect_buckets(steps * multiple, multiple)
    assert all(side % multiple == 0 for shape in buckets.shapes for side in shape)
    assert all(0.7 < math.prod(shape) / buckets.pixels < 1.35 for shape in buckets.shapes)
    assert buckets.bucket_of(width, height) == buckets.scaled(3).bucket_of(width, height)
    if steps >= 32 and 1 / 4 <= width / height <= 4:
        assert buckets.share_cut(width, height) < 0.17


def test_stored_runs_keep_their_buckets():
    wide = [(448, 576), (448, 640), (384, 704), (320, 832), (320, 896), (256, 1024)]
    assert list(aspect_buckets(512, 64).shapes[1::2]) == wide
    order = BucketOrder(lambda position: position % 3, 0, 11, 2)
    assert [order[position] for position in range(11, 22)] == [19, 11, 14, 12, 15, 13, 16, 17, 20, 18, 21]


def test_every_picture_comes_once_an_epoch_in_its_own_shape_and_an_upsamplers_input_matches(config):
    stream = prepared(changed(config, stages__sr__crop_size=None)).stream("sr")
    steps = [stream.of_one_shape(range(first, first + 5)) for first in range(0, 5 * 23, 5)]
    batches = [stream.batch(part) for parts in steps for part in parts]
    numbers = [number for batch in batches for number in numbers_in(batch)]
    assert all(sorted(numbers[first : first + 23]) == list(range(23)) for first in range(0, len(numbers), 23))
    assert numbers[:23] != numbers[23:46]
    assert sum(len(parts) == 1 for parts in steps) >= 10
    shapes = {number: batch.size for batch in batches for number in numbers_in(batch)}
    assert [shapes[number] for number in (0, 7, 13, 22)] == [(32, 32), (28, 40), (44, 24), (64, 16)]
    for batch in batches:
        halved = torch.nn.functional.avg_pool2d(batch.images, 2)
        assert (halved - batch.low_resolution).abs().mean() < 0.02


def test_the_loader_cuts_the_same_crops_from_buckets_as_the_stage(config):
    config = changed(config, data__flip=True, stages__sr__crop_size=20, defaults__diffusion={"objective": "flow"})
    made, whole = prepared(config), prepared(changed(config, stages__sr__crop_size=None)).stream("sr")
    stream, sizes = made.stream("sr"), set()
    for part in stream.of_one_shape(range(23)):
        cut, uncut = (BatchCrops(each.batch(part), made.start.config.stage("sr")).images() for each in (stream, whole))
        assert torch.equal(cut, uncut)
        sizes.add(cut.shape[2:])
    assert sizes == {(20, 20), (20, 16)}


@pytest.mark.parametrize("shape", [(64, 300), (300, 64), (129, 130)])
def test_a_large_rectangle_is_stored_without_loss(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8)
    window = (slice(20, shape[0] - 1), slice(7, 50))
    assert np.array_equal(decode_pixels(encode_pixels(pixels), shape, 3, window), pixels[window])


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_padding_keeps_the_whole_picture_on_the_background(mode):
    picture = Image.new(mode, (20, 80), "white")
    pixels = np.asarray(framed(picture, Framing(((16, 32),), pads=True), (0, 0, 0)).convert("L"))
    assert pixels.shape == (16, 32)
    assert (pixels > 127).nonzero()[1].tolist() == [14, 15, 16, 17] * 16


@pytest.mark.parametrize("model", [None, TINY_TRANSFORMER])
def test_a_run_on_buckets_resumes_exactly_and_is_scored_and_previewed(config, model, network, tmp_path):
    config["defaults"]["model"] = model or config["defaults"]["model"]
    config = changed(config, defaults__steps=7, defaults__micro_batch_size=3, data__flip=True)
    train(changed(config, store=tmp_path / "unbroken"))
    train(changed(config, defaults__steps=3))
    evaluation = {"validation_examples": 20, "metrics": ["kid"], "samples": 6, "network": str(network)}
    run = train(changed(config, evaluation=evaluation, preview={"count": 2}))
    assert checksums(config["store"]) == checksums(tmp_path / "unbroken")
    scores = stored_scores(config["store"], "sr")[7]
    assert all(
        scores[f"{name}/train"] is not None for name in ("validation_loss", "caption_gap", "psnr", "cascade_kid")
    )
    assert (tmp_path / "run/previews/latest.png").exists()
    assert run.verify().ok


@pytest.mark.parametrize("model", [None, TINY_TRANSFORMER])
def test_a_cascade_of_rectangles_trains_samples_and_exports(config, model, tmp_path):
    config["defaults"]["model"] = model or config["defaults"]["model"]
    sizes = {"stages__base__image_size": [8, 12], "stages__sr__image_size": [16, 24]}
    run = train(changed(config, data__fit="pad", defaults__steps=2, evaluation={"validation_examples": 4}, **sizes))
    run.export(tmp_path / "out", format="diffusers")
    assert run.sample("a red dot")[0].size == (24, 16)
    assert Export(tmp_path / "out").sample("a red dot") == run.sample("a red dot")
    assert "24 x 16 px" in (tmp_path / "run/report.html").read_text()


def test_data_reports_what_is_cut_and_init_chooses_buckets(config, shapes, data, tmp_path):
    reports = {fit: report_on(changed(config, data__fit=fit)) for fit in ("crop", "buckets", "pad")}
    assert {fit: report.stages[0].cut for fit, report in reports.items()} == {"crop": 14, "buckets": 0, "pad": 0}
    assert any("off 14 of the 23 training images" in warning for warning in reports["crop"].warnings)
    assert len(Counter(thumbnail.image.size for thumbnail in reports["buckets"].thumbnails)) == 6
    for folder, fit in ((shapes, "buckets"), (data, "crop")):
        write_config(str(folder), tmp_path / f"{fit}.yaml", "cpu")
        assert yaml.safe_load((tmp_path / f"{fit}.yaml").read_text())["data"]["fit"] == fit


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stages__base__image_size": [8, 16]}, "must be one number with `data.fit: buckets`"),
        ({"stages__base__image_size": "8x16"}, "a height and a width such as"),
        ({"data__fit": "crop", "stages__base__image_size": [8, 16]}, "has other proportions than the 16 x 8 px"),
        ({"stages__sr__scale": 3}, "32 is no multiple of `scale`"),
        ({"stages__sr__scale": 2, "stages__sr__upsamples": "base"}, "scale: follows from 'base'"),
        ({"stages__sr__dataset": "toys:Numbers"}, "cannot train on buckets"),
    ],
)
def test_sizes_that_do_not_fit_together_are_refused(config, overrides, message):
    with pytest.raises(UsageError, match=message):
        load_config(changed(config, **overrides))


def test_micro_batches_are_fitted_with_a_full_one_also_if_no_bucket_fills_it(config):
    run = train(base_only(config, defaults__micro_batch_size="auto", defaults__batch_size=12, defaults__steps=1))
    assert run.history()[-1].micro_batch_size == 12
