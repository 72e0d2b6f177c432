"""`upscale`, and the options of `sample` that take a size or a picture."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator import Export, UsageError, load
from tests.support import TINY_TRANSFORMER, base_only, cascade, changed, tiny_config, train
from workers.diffusion.noise import TileNoise
from workers.sampling.sample import LoadedStage
from workers.stages.diffusion import DiffusionStage
from workers.standalone.sampling import enlarge

PROMPT = "a red dot"


@pytest.fixture(scope="module", params=["unet", "transformer", "sd1"])
def any_model(request, tmp_path_factory, data, encoder, pipeline, trained):
    if request.param == "sd1":
        return Export(pipeline("sd1"))
    if request.param == "unet":
        return load(trained)
    config = tiny_config(tmp_path_factory.mktemp("flow") / "run", data, encoder)
    config["defaults"] |= {"model": TINY_TRANSFORMER, "steps": 2}
    config["defaults"]["diffusion"] = {"objective": "flow", "prediction": "v"}  # untrained, it keeps a clean image
    return train(config)


def photo(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 6 + 1, width // 6 + 1, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def gap(first, second):
    return np.abs(np.asarray(first, int) - np.asarray(second))


def test_tiles_get_the_same_noise_where_they_overlap():
    noise = TileNoise(7, [(0, 0), (16, 24)], 64, torch.device("cpu"))
    first, second = noise((3, 64, 64))
    assert torch.equal(first[:, 16:, 24:], second[:, :-16, :-24])
    latent_first, latent_second = noise((4, 8, 8))
    assert torch.equal(latent_first[:, 2:, 3:], latent_second[:, :-2, :-3])
    assert (first.mean().item(), first.std().item()) == pytest.approx((0, 1), abs=0.03)
    assert first.unique().numel() > 0.99 * first.numel()
    assert not torch.equal(first, noise((3, 64, 64))[0])


@pytest.mark.parametrize("size", [(1, 1), (3, 50), (8, 8), (37, 29)])
def test_tiles_cover_a_photo_of_any_size_each_in_its_place(size, trained, monkeypatch):
    def repeat_pixels(self, model, inputs):
        return inputs.low_resolution.repeat_interleave(2, 2).repeat_interleave(2, 3)

    monkeypatch.setattr(DiffusionStage, "sample", repeat_pixels)
    expected = photo(*size).resize((2 * size[0], 2 * size[1]), Image.Resampling.NEAREST)
    assert gap(load(trained).upscale(photo(*size)), expected).max() == 0


def test_tiles_that_disagree_fade_into_each_other_hide_their_borders_and_come_a_few_at_a_time(config, monkeypatch):
    run = train(
        changed(
            config,
            defaults__steps=1,
            stages__base__image_size=32,
            stages__sr__image_size=64,
            stages__sr__crop_size=None,
        )
    )
    batches = []

    def with_a_cast(self, model, inputs):
        batches.append(len(inputs.seeds))
        casts = torch.tensor([seed % 2 * 40 / 127.5 for seed in inputs.seeds]).view(-1, 1, 1, 1)
        return enlarge(inputs.low_resolution, inputs.size) + casts

    monkeypatch.setattr(DiffusionStage, "sample", with_a_cast)
    pixels = np.asarray(run.upscale(Image.new("RGB", (300, 200), "grey")), int)
    assert np.ptp(pixels) == 40
    assert max(np.abs(np.diff(pixels, axis=axis)).max() for axis in (0, 1)) <= 5
    assert max(batches) == 32 < sum(batches)

    def with_a_frame(self, model, inputs):
        return torch.nn.functional.pad(enlarge(inputs.low_resolution, inputs.size)[..., 4:-4, 4:-4], [4] * 4, value=1)

    monkeypatch.setattr(DiffusionStage, "sample", with_a_frame)
    assert np.ptp(np.asarray(run.upscale(Image.new("RGB", (100, 70), "grey")))[4:-4, 4:-4]) == 0


def test_upscale_takes_folders_keeps_their_names_and_goes_on_after_a_bad_file(trained, tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    for name in ("a.png", "a.jpg", "sub/b.webp", "._a.png"):
        photo(9, 5).save(tmp_path / "in" / name, format=None if name[0] != "." else "PNG")
    (tmp_path / "in/broken.jpg").write_bytes(b"\xff\xd8\xff")
    out = tmp_path / "in/large"
    for _ in range(2):  # the results are not enlarged again
        assert (
            "broken.jpg: truncated"
            in cascade("upscale", trained["store"], tmp_path / "in", "--out", out, expect=2).stderr
        )
    results = {path.relative_to(out).as_posix(): Image.open(path) for path in out.rglob("*.png")}
    assert {name: image.size for name, image in results.items()} == dict.fromkeys(
        ["a.png.png", "a.jpg.png", "sub/b.png"], (18, 10)
    )

    load(trained).export(tmp_path / "export")
    cascade("upscale", tmp_path / "export", tmp_path / "in/a.png", "--out", tmp_path / "again")
    assert gap(Image.open(tmp_path / "again/a.png"), results["a.png.png"]).max() == 0
    refused = cascade("upscale", trained["store"], tmp_path / "in/a.jpg", "--out", tmp_path / "again", expect=2)
    assert "was made from another photo" in refused.stderr
    refused = cascade("upscale", trained["store"], tmp_path / "in/a.png", "--out", tmp_path / "in", "--force", expect=2)
    assert "would replace the photo" in refused.stderr
    assert Image.open(tmp_path / "in/a.png").size == (9, 5)


def test_an_upscaler_needs_no_base_stage_and_no_captions(config, tmp_path):
    config["stages"] = [{"name": "sr", "image_size": 16, "scale": 4}]
    run = train(
        changed(config, text=None, defaults__steps=2, evaluation={"validation_examples": 4}, preview={"count": 1})
    )
    assert run.upscale(photo(11, 7)).size == (44, 28)
    assert "psnr" in {score.name for score in run.status()[0].scores}
    assert (tmp_path / "run/previews/latest.png").exists()
    with pytest.raises(UsageError, match="This model has no upsampler"):
        train(base_only(tiny_config(tmp_path / "base", config["data"]["path"]), defaults__steps=1)).upscale(photo(8, 8))


def test_sample_says_when_it_shrinks_its_input(trained, tmp_path):
    photo(194, 224).save(tmp_path / "large.png")
    photo(8, 8).save(tmp_path / "small.png")
    arguments = ("sample", trained["store"], PROMPT, "--from", "sr", "--out", tmp_path / "out", "--image")
    assert "from 194 x 224 px to 8 x 8" in cascade(*arguments, tmp_path / "large.png").stderr
    assert cascade(*arguments, tmp_path / "small.png").stderr == ""


def test_a_size_and_a_negative_prompt(any_model):
    assert any_model.sample(PROMPT, size="24x16", steps=2)[0].size == (24, 16)
    plain, negative = (any_model.sample(PROMPT, steps=4, guidance=9, negative=text)[0] for text in ("", "blue square"))
    assert gap(plain, negative).max() > 0
    with pytest.raises(UsageError, match=r"must be multiples of \d+ for this model\. Try \d+x\d+"):
        any_model.sample(PROMPT, size=(25, 16))


def test_a_picture_changes_more_with_more_strength(any_model):
    start = photo(16, 16)
    options = {"init": start, "size": "16x16", "steps": 20}
    weak, middle, strong = (any_model.sample(PROMPT, strength=each, **options)[0] for each in (0.01, 0.3, 1))
    assert 0 < gap(weak, middle).mean() < gap(weak, strong).mean()
    if not isinstance(any_model, Export):  # a random VAE gives no picture back
        assert gap(weak, start).mean() < 6


def test_inpainting_keeps_what_the_mask_leaves_and_draws_the_rest_beside_it(any_model):
    mask = Image.new("L", (16, 16))
    mask.paste(255, (8, 0, 16, 16))
    starts = [photo(16, 16), photo(16, 16, seed=1)]
    starts[1].paste(starts[0].crop((8, 0, 16, 16)), (8, 0))
    first, second = (any_model.sample(PROMPT, init=each, mask=mask, size="16x16", steps=4)[0] for each in starts)
    assert gap(first, starts[0])[:, :8].max() == 0
    assert gap(first, starts[0])[:, 8:].mean() > 10
    assert gap(first, second)[:, 8:].max() > 0


def test_the_options_are_recorded_beside_the_samples(trained, tmp_path):
    photo(16, 16).save(tmp_path / "start.png")
    options = ("--init", tmp_path / "start.png", "--strength", 0.5, "--negative", "blue")
    cascade("sample", trained["store"], PROMPT, *options, "--out", tmp_path / "out")
    line = json.loads((tmp_path / "out/metadata.jsonl").read_text())
    assert (line["init"], line["strength"], line["negative"]) == ("start.png", 0.5, "blue")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "big"}, "such as 96x64"),
        ({"size": "0x8"}, "such as 96x64"),
        ({"strength": 0.5}, "Give one with `init`"),
        ({"init": photo(16, 16), "strength": 0}, "above 0 and at most 1"),
        ({"init": photo(16, 16), "mask": Image.new("L", (16, 16))}, "is all black"),
        ({"init": photo(16, 16), "mask": Image.new("L", (32, 16))}, "same proportions"),
        ({"init": "absent.png"}, "Cannot read the image absent.png"),
        ({"sampler": "pipeline"}, "has no pretrained pipeline"),
    ],
)
def test_bad_options_are_explained_before_any_stage_runs(options, message, trained, monkeypatch):
    monkeypatch.delattr(LoadedStage, "sample")
    with pytest.raises(UsageError, match=message):
        load(trained).sample(PROMPT, **options)
