"""Latent stages, and text encoders other than the run's T5."""

import diffusers
import pytest
import torch
import transformers
from PIL import Image

from orchestrator import Export, UsageError
from orchestrator.api.sample import SampleOptions, draw_samples
from orchestrator.startup.pretrained import with_pretrained_models
from schemas.config.fields import given_keys
from schemas.config.loading import load_config
from tests.pipelines import vae, write_clip
from tests.support import TINY_TRANSFORMER, base_only, changed, checksums, stored_scores, train
from tests.workers.data.support import prepared
from workers.data.batches import to_pixels
from workers.encoders.autoencoder import Autoencoder
from workers.encoders.hub import ModelFiles
from workers.evaluation.features import FeatureNetwork
from workers.sampling.sample import as_input


@pytest.fixture(scope="module")
def autoencoder(tmp_path_factory):
    torch.manual_seed(0)
    vae().save_pretrained(folder := tmp_path_factory.mktemp("vae"))
    return folder


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip"))


def from_the_hub(name):
    try:
        ModelFiles(name, None, "test").read_json("config.json")
    except UsageError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    return name


def completed(config):
    return given_keys(with_pretrained_models(load_config(config), {}), "json")


def test_cached_latents_are_the_vaes_own_also_for_mirrored_pictures(config, shapes, autoencoder):
    config = base_only(config, data__path=shapes, data__fit="buckets", data__flip=True, defaults__image_size=16)
    config = changed(config, stages__base__image_size=16)
    latent = prepared(completed(changed(config, defaults__autoencoder=autoencoder))).stream()
    pixel = prepared(changed(config, defaults__model={"dims": [8, 8, 8]})).stream()  # it needs the same multiple
    stock = diffusers.AutoencoderKL.from_pretrained(autoencoder)
    for part in latent.of_one_shape(range(23)):
        expected = stock.encode(pixel.batch(part).images).latent_dist
        moments = torch.cat([expected.mean, expected.std], 1).detach() * 0.18215
        torch.testing.assert_close(latent.batch(part).latents.float(), moments, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("latent", [["base"], ["sr"], ["base", "sr"]])
def test_latent_and_pixel_stages_mix_resume_exactly_and_export(latent, config, autoencoder, tmp_path, monkeypatch):
    config["defaults"]["model"] = TINY_TRANSFORMER if latent != ["sr"] else config["defaults"]["model"]
    config = changed(config, defaults__steps=4, **{f"stages__{name}__autoencoder": autoencoder for name in latent})
    train(changed(config, store=tmp_path / "unbroken"))
    train(changed(config, defaults__steps=2))
    with monkeypatch.context() as patch:
        if latent == ["base"]:  # an upsampler encodes its input as it trains
            patch.delattr(Autoencoder, "moments")
        train(config)
    assert checksums(config["store"]) == checksums(tmp_path / "unbroken")
    run = train(changed(config, evaluation={"validation_examples": 8}, preview={"count": 1}))
    assert all(score.value is not None for score in run.evaluate())

    run.export(tmp_path / "out", format="diffusers")
    assert Export(tmp_path / "out").sample("a red dot") == run.sample("a red dot")
    (drawn,) = draw_samples(run.models(), ["a red dot"], SampleOptions(negative="a dot")).batches
    for name in latent:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out" / name, trust_remote_code=True)
        options = {"generator": torch.Generator().manual_seed(drawn[name].seeds[0]), "output_type": "pt"}
        low = drawn["base"].images if name == "sr" else None
        images = pipeline("a red dot", low, negative_prompt="a dot", **options).images
        torch.testing.assert_close(images, drawn[name].images, rtol=0, atol=2e-3)


@pytest.mark.parametrize("mode", ["cached", "computed"])
def test_each_stage_gets_the_embeddings_of_its_own_encoder(mode, config, clip, encoder):
    config["stages"].append({"name": "last", "image_size": 32, "text": None})
    made = prepared(changed(config, text__embeddings=mode, stages__sr__text={"encoder": str(clip)}))
    base, sr, last = (made.stream(name).batch(range(8)) for name in ("base", "sr", "last"))
    assert last.text is None
    assert not last.to_encode
    if mode == "computed":
        assert list(sr.to_encode.values()) == list(sr.captions)
        return
    assert base.text.shape == (8, 6, 16)
    tokens = transformers.AutoTokenizer.from_pretrained(clip)(sr.captions, padding="max_length", return_tensors="pt")
    expected = transformers.CLIPTextModel.from_pretrained(clip)(tokens.input_ids).last_hidden_state
    torch.testing.assert_close(sr.text.float(), expected.detach(), rtol=2e-3, atol=2e-3)


def test_a_cascade_with_two_encoders_is_scored_sampled_and_exported(config, clip, tmp_path):
    evaluation = {"validation_examples": 8, "metrics": ["clip_score", "fid"], "samples": 4, "network": str(clip)}
    config["defaults"]["model"] = TINY_TRANSFORMER
    config = changed(config, defaults__steps=2, stages__base__text={"encoder": str(clip)}, preview={"count": 1})
    run = train(changed(config, evaluation=evaluation))
    scores = stored_scores(config["store"], "sr")[2]
    assert all(-100 <= scores[f"{name}/train"] <= 100 for name in ("clip_score", "cascade_clip_score"))
    assert run.sample("a red dot") != run.sample("a blue dot")

    run.export(tmp_path / "out", format="diffusers")
    (drawn,) = draw_samples(run.models(), ["a red dot"], SampleOptions(to_stage="base")).batches
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out/base", trust_remote_code=True)
    images = pipeline("a red dot", generator=torch.Generator().manual_seed(drawn["base"].seeds[0]), output_type="pt")
    torch.testing.assert_close(images.images, drawn["base"].images, rtol=0, atol=2e-3)
    del config["stages"][0]["text"]
    with pytest.raises(UsageError, match=r"stages\.base\.text: is .* was trained"):
        train(config)


def test_the_real_vae_gives_pictures_back_and_a_stage_trains_on_it(config):
    config = base_only(config, stages__base__image_size=32, defaults__steps=2, text=None)
    config = changed(config, stages__base__autoencoder=from_the_hub("stabilityai/sd-vae-ft-mse"))
    run = train(config)
    assert run.sample()[0].size == (32, 32)
    picture = as_input(Image.radial_gradient("L").resize((64, 64)).convert("RGB"))
    real = Autoencoder(run.models().spec("base").config.autoencoder)
    latents = real.encode(picture)
    assert latents.shape == (1, 4, 8, 8)
    assert 0.3 < latents.std() < 1.5
    assert (real.decode(latents) - picture).abs().mean() < 0.03


def test_the_real_siglip_encodes_captions_and_knows_which_picture_fits(config):
    name = from_the_hub("google/siglip-base-patch16-224")
    run = train(base_only(config, defaults__steps=2, text={"encoder": name}))
    assert run.models().spec("base").example.text == (64, 768)
    assert run.sample("a red square") != run.sample("a blue square")

    judge = FeatureNetwork(name)
    pictures = torch.cat([to_pixels(as_input(Image.new("RGB", (32, 32), colour))) for colour in ("red", "blue")])
    with judge.on_device(torch.device("cpu"), lambda: None) as extract:
        features = extract(pictures)
        right, wrong = (judge.similarities(features, each) for each in (["red", "blue"], ["blue", "red"]))
    assert (right > wrong + 0.02).all()
