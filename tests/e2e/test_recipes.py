"""Every pairing of backbone and objective trains, validates, redraws, resumes exactly and exports."""

import json
import subprocess

import pytest
import torch

from orchestrator import UsageError, load
from orchestrator.api.models import StoredModels
from orchestrator.api.sample import SampleOptions, draw_samples
from tests.e2e.test_pipelines import PROMPT, SCRIPT, card_code
from tests.support import (
    TINY_TRANSFORMER,
    base_only,
    borrowing_environment,
    cascade,
    changed,
    checksums,
    stored_scores,
    tensors,
    tiny_config,
    train,
    versions_of,
    write_config,
)
from workers.store import RunStore
from workers.store.selection import guide_for

RECIPES = {
    "default": {"defaults__model": TINY_TRANSFORMER, "stages__sr__degradations": {}},
    "velocity": {
        "defaults__model": TINY_TRANSFORMER | {"patch_size": 3, "dropout": 0.1},
        "defaults__diffusion": {
            "objective": "flow",
            "prediction": "v",
            "shift": 2,
            "density": "uniform",
            "residual_scale": 0,
        },
        "defaults__sampling": {"steps": 4, "sampler": "dpm++sde", "autoguidance": 1.5, "guidance": 2},
    },
    "ddpm": {"defaults__model": TINY_TRANSFORMER, "defaults__diffusion": {"prediction": "epsilon"}},
    "grey-unet": {"defaults__diffusion": {"objective": "flow"}, "text": None, "data__channels": 1},
    "after-a-stock-pipeline": {"stages__sr__diffusion": {"residual_scale": 0.5}},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, data, encoder):
    configs = {}
    for name, recipe in RECIPES.items():
        config = changed(
            tiny_config(tmp_path_factory.mktemp(name) / "run", data, encoder),
            defaults__steps=6,
            defaults__steps_per_job=3,
            defaults__optimizer__lr=0.005,
            evaluation={"validation_examples": 10, "psnr_images": 1},
            **recipe,
        )
        configs[name] = changed(config, stages__sr__diffusion__redraw_share=0.5)
        train(configs[name])
    return configs


def test_each_is_validated_and_resumes_bit_for_bit(runs, tmp_path):
    for name, config in runs.items():
        scores = stored_scores(config["store"], "sr")[6]
        assert 0 < scores["validation_loss/train"] < scores["untrained_loss/train"], name
        assert scores["psnr/train"] > 0
        for steps in (3, 6):
            train(changed(config, store=tmp_path / name, evaluation=None, defaults__steps=steps))
        assert checksums(tmp_path / name) == checksums(config["store"]), name


@pytest.mark.filterwarnings("ignore:The stock pipelines")
def test_each_export_gives_our_images_without_this_package(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    codes, ours = {}, {}
    for name, config in runs.items():
        load(config).export(tmp_path / name, format="diffusers")
        prompts = [PROMPT] if config["text"] else []
        (ours[name],) = draw_samples(StoredModels(RunStore.at(config["store"])), prompts, SampleOptions()).batches
        codes[str(tmp_path / name)] = card_code(tmp_path / name, "sr", [s.seeds[0] for s in ours[name].values()])
    python = borrowing_environment(tmp_path / "environment") / "python"
    done = subprocess.run([python, "-I", "-c", SCRIPT], input=json.dumps(codes), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, samples in ours.items():
        error = (torch.load(tmp_path / name / "images.pt") - samples["sr"].images).abs().max()
        print(f"{name}: the largest difference is {error:.1e}")
        assert error < 1e-3, name


def test_the_pipeline_takes_batches_other_sizes_and_pillow_images(runs, tmp_path):
    from diffusers import DiffusionPipeline

    load(runs["default"]).export(tmp_path, format="diffusers")
    base, upsampler = (DiffusionPipeline.from_pretrained(tmp_path / s, trust_remote_code=True) for s in ("base", "sr"))
    small = base(["a red dot", ""], num_images_per_prompt=2, height=6, width=10).images
    assert [image.size for image in upsampler("a red dot", small).images] == [(20, 12)] * 4
    assert upsampler("a red dot", torch.zeros(3, 6, 10), output_type="pt").images.shape == (1, 3, 12, 20)
    for call, message in (
        (lambda: base("a dot", small), "leave out `image`"),
        (lambda: upsampler("a dot"), "Give an `image`"),
        (lambda: upsampler(["a", "dot"], small), "as many"),
        (lambda: base("a dot", autoguidance=2), "without an early checkpoint"),
        (lambda: base("a dot", guidance_interval=(0.1, 0.8)), "two timesteps from 0 to 999"),
        (lambda: base("a dot", guidance_interval=(800, 50)), "in order"),
        (lambda: upsampler("a dot", small, noise_level=-5), "0 or more"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("recipe", ["default", "grey-unet"])
def test_a_pipeline_that_diffusers_saved_again_loads_and_draws_the_same(runs, tmp_path, recipe):
    from diffusers import DiffusionPipeline

    load(runs[recipe]).export(tmp_path, format="diffusers")
    first = DiffusionPipeline.from_pretrained(tmp_path / "base", trust_remote_code=True)
    first.save_pretrained(tmp_path / "copy")
    second = DiffusionPipeline.from_pretrained(tmp_path / "copy", trust_remote_code=True)
    images = [each(generator=torch.Generator().manual_seed(0), output_type="pt").images for each in (first, second)]
    assert torch.equal(*images)


def test_sampling_settings_that_the_run_has_not_recorded_are_pointed_out(runs, tmp_path):
    def warnings(config):
        file = write_config(tmp_path / "cascade.yaml", config)
        sampled = cascade("sample", file, "a dot", "--steps", 2, "--out", tmp_path / "samples")
        exported = cascade("export", file, "--out", tmp_path / "weights")
        return ["`sampling.autoguidance: 1.0`, as the run recorded" in done.stderr for done in (sampled, exported)]

    assert warnings(runs["default"]) == [False, False]
    assert warnings(changed(runs["default"], defaults__sampling__autoguidance=1.3)) == [True, True]
    line = (tmp_path / "samples/metadata.jsonl").read_text().splitlines()[0]
    assert json.loads(line)["sampling"] == {"steps": 2}


def test_training_names_the_recipe_that_a_key_implied(config, tmp_path):
    config = base_only(config, defaults__model=TINY_TRANSFORMER, defaults__diffusion={"min_snr_gamma": 5})
    done = cascade("train", write_config(tmp_path / "cascade.yaml", config), "--backend", "sequential")
    assert "a transformer with ddpm and muon" in done.stdout


def test_the_pipeline_takes_embeddings_and_runs_in_16_bits(runs, tmp_path):
    from diffusers import DiffusionPipeline

    load(runs["default"]).export(tmp_path, format="diffusers")

    def drawn(dtype=torch.float32, **text):
        base = DiffusionPipeline.from_pretrained(tmp_path / "base", trust_remote_code=True, dtype=dtype)
        assert base.denoiser.dtype == dtype
        return base(**text, generator=torch.Generator().manual_seed(0), output_type="pt").images

    base = DiffusionPipeline.from_pretrained(tmp_path / "base", trust_remote_code=True)
    embeddings = base.text_encoder(**base.tokenizer(["a red dot"], return_tensors="pt"))[0]
    expected = drawn(prompt="a red dot")
    assert (drawn(prompt="a square") - expected).abs().max() > 1e-3
    torch.testing.assert_close(drawn(prompt_embeds=embeddings), expected, rtol=0, atol=1e-4)
    for dtype in (torch.float16, torch.bfloat16):
        torch.testing.assert_close(drawn(dtype, prompt="a red dot"), expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("format", ["diffusers", "safetensors"])
def test_init_from_takes_a_transformers_export_back_and_no_other_kind(runs, config, tmp_path, format):
    load(runs["default"]).export(tmp_path / "out", format=format)
    config = base_only(config, defaults__steps=1, defaults__init_from=tmp_path / "out")
    with pytest.raises(UsageError, match="holds a transformer, and this stage's model is a unet"):
        train(config)
    train(changed(config, defaults__model=TINY_TRANSFORMER)).rollback(step=0)
    torch.testing.assert_close(tensors(config["store"]), tensors(runs["default"]["store"], blob="ema"), rtol=0, atol=0)


def test_no_token_of_given_embeddings_is_taken_for_padding(runs):
    from workers.encoders import open_text_encoder

    store = RunStore.at(runs["default"]["store"])
    text = open_text_encoder(store.latest_start().encoder, torch.device("cpu")).encode(["a red square red dot"])
    changed_at_the_end = torch.cat([text[:, :-1], -text[:, -1:]], 1)
    first, second = (
        next(draw_samples(StoredModels(store), [], SampleOptions(embeddings=t.numpy())).batches)
        for t in (text, changed_at_the_end)
    )
    assert not torch.equal(first["base"].images, second["base"].images)


def test_early_checkpoints_are_kept_for_autoguidance_only_on_request(config, tmp_path):
    config = base_only(config, defaults__model=TINY_TRANSFORMER, defaults__steps=20)
    run = train(config)
    with pytest.raises(UsageError, match=r"no checkpoint from the first half of its 20 steps.*keep\.guide"):
        run.sample("a dot", autoguidance=2)

    run = train(changed(config, defaults__steps=300, defaults__steps_per_job=20, defaults__keep={"guide": True}))
    stage = RunStore.at(config["store"]).stage("base")
    kept = [version.step for version in versions_of(config["store"], "base") if stage.has_blobs(version.id)]
    assert {20, 80, 260, 280, 300} <= set(kept)
    assert not {100, 240} & set(kept)
    assert guide_for(stage, 300).step == 20
    with pytest.raises(UsageError, match="Choose a later checkpoint"):
        run.sample("a dot", autoguidance=2, at=20)
    done = cascade("sample", config["store"], "a dot", "--autoguidance", 0.3, "--out", tmp_path / "samples")
    assert "0.3 pulls 'base' towards its early checkpoint" in done.stderr
    plain, same, guided = (run.sample("a dot", autoguidance=weight)[0].tobytes() for weight in (None, 1, 2))
    assert plain == same != guided
