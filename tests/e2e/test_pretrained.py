"""Fine-tuning each family of stock pipelines, checked against diffusers itself."""

import json
import runpy
import shutil
from dataclasses import replace

import diffusers
import pytest
import torch
import yaml
from diffusers.loaders import PeftAdapterMixin
from PIL import Image

from orchestrator import DiffusionStage, Export, UsageError, debug, load, plan
from orchestrator.api.init import write_config as init
from orchestrator.api.sample import SampleOptions, draw_samples
from orchestrator.startup.data import resolve_encoders
from orchestrator.startup.pretrained import with_pretrained_models
from schemas.config.loading import load_config
from schemas.jobs import StageSpec
from schemas.records.run import Start
from tests.pipelines import FAMILIES, draw_with_diffusers, vae
from tests.support import (
    TINY_TRANSFORMER,
    blob_file,
    changed,
    checksums,
    stored_scores,
    tensors,
    train,
    versions_of,
    write_images,
)
from workers.data.batches import Batch
from workers.sampling.sample import as_input
from workers.stages.build import BuiltStage
from workers.store import RunStore

STEPS = 4
PROMPT = "a red dot"
UPSCALERS = ("if2", "x4")
LOW = Image.effect_mandelbrot((8, 8), (-2, -1, 1, 1), 9).convert("RGB")
ROUNDING = {"rtol": 0, "atol": 2e-3}  # a quarter of a grey level


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("photos"), count=12, size=32)


@pytest.fixture
def tuning(tmp_path, photos, pipeline):
    def config(*families, **defaults):
        stages = [{"name": family, "model": {"pretrained": str(pipeline(family))}} for family in families]
        usual = {"steps": 4, "batch_size": 3, "threads": 1, "sampling": {"steps": STEPS}}
        return {
            "store": str(tmp_path / "run"),
            "device": "cpu",
            "data": {"path": str(photos), "validation": 0, "caption_lines": "alternatives"},
            "defaults": usual | {"optimizer": {"lr": 1e-2, "warmup_steps": 0}} | defaults,
            "stages": stages,
            "preview": None,
            "evaluation": None,
        }

    return config


def ours(source, family, **options):
    """Returns the last stage's samples from a run or an export."""
    options |= {"image": LOW} if family in UPSCALERS else {}
    prompts = [] if family == "ddpm" else [PROMPT]
    (batch,) = draw_samples(source.models(), prompts, SampleOptions(steps=STEPS, **options)).batches
    return list(batch.values())[-1]


def theirs(pipeline, family, samples, **options):
    image = as_input(LOW) if family in UPSCALERS else None
    return draw_with_diffusers(pipeline, samples.seeds[0], STEPS, PROMPT, image, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_step_0_draws_the_pipelines_images_and_the_exports_draw_those_of_the_run(family, tuning, pipeline, tmp_path):
    run = train(tuning(family, lora={"rank": 2, "alpha": 6}))
    before, after = ours(run, family, at=0), ours(run, family)
    torch.testing.assert_close(before.images, theirs(pipeline(family), family, before), **ROUNDING)
    assert (after.images - before.images).abs().max() > 10 * ROUNDING["atol"]

    (merged,) = run.export(tmp_path / "merged", format="diffusers")
    torch.testing.assert_close(after.images, theirs(merged, family, after), **ROUNDING)
    assert str(pipeline(family)) not in "".join(path.read_text() for path in merged.rglob("*.json"))
    run.export(tmp_path / "weights")
    for folder in ("merged", "weights"):
        torch.testing.assert_close(after.images, ours(Export(tmp_path / folder), family).images, **ROUNDING)

    (file,) = run.export(tmp_path / "lora", format="lora")
    stock = diffusers.DiffusionPipeline.from_pretrained(pipeline(family))
    if family == "ddpm":  # diffusers leaves its loader out of this class
        stock.unet.__class__ = type("UNet", (diffusers.UNet2DModel, PeftAdapterMixin), {})
        stock.unet.load_lora_adapter(file.parent, weight_name=file.name, prefix="unet")
    else:
        stock.load_lora_weights(file.parent, weight_name=file.name)
    torch.testing.assert_close(after.images, theirs(stock, family, after), **ROUNDING)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_zero_for_an_oracle_that_follows_the_pipelines_own_schedulers(family, tuning, pipeline):
    """The oracle knows the clean sample, and works out the noise from what the stage gives the network."""
    config = with_pretrained_models(load_config(tuning(family)), {})
    spec = StageSpec(Start.without_data(config.cascade(), resolve_encoders(config, None)), family)
    stock = diffusers.DiffusionPipeline.from_pretrained(pipeline(family))
    scheduler = diffusers.DDPMScheduler.from_config(stock.scheduler.config)
    example, count = spec.example, 64
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (count, example.height, example.width, 3), generator=generator, dtype=torch.uint8)
    low = pixels[:, ::4, ::4].contiguous() if family in UPSCALERS else None
    text = torch.zeros(count, *example.text) if example.text else None
    batch = Batch(range(count), list(range(count)), pixels, low, text)
    clean = batch.images
    if example.latents:  # without variance, so that the oracle knows them
        clean = torch.randn(count, *example.denoised.shape, generator=generator)
        batch = replace(batch, latents=torch.cat([clean, torch.zeros_like(clean)], 1))
    input_noises = []

    class Oracle(torch.nn.Module):
        def forward(self, inputs, timesteps, text=None, class_labels=None):
            noisy, condition = inputs[:, : clean.shape[1]], inputs[:, clean.shape[1] :]
            if family in UPSCALERS:
                small = batch.low_resolution
                if family == "if2":
                    small = torch.nn.functional.interpolate(small, 32, mode="bilinear", align_corners=True)
                noiser = stock.low_res_scheduler if family == "x4" else stock.image_noising_scheduler
                signal = noiser.alphas_cumprod[class_labels].view(-1, 1, 1, 1)
                input_noises.append(((condition - signal.sqrt() * small) / (1 - signal).sqrt(), class_labels))
            timesteps = timesteps.round().long()
            signal = scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
            output = (noisy - signal.sqrt() * clean) / (1 - signal).sqrt()
            if scheduler.config.prediction_type == "v_prediction":
                output = scheduler.get_velocity(clean, output, timesteps)
            variance = [torch.ones_like(output)] if family.startswith("if") else []
            return diffusers.models.unets.unet_2d.UNet2DOutput(torch.cat([output, *variance], 1))

    built = BuiltStage(spec, None)
    assert built.stage.loss(Oracle(), batch).max() < 1e-6
    assert built.stage.loss(built.model.train(), batch).mean() > 0.1
    assert len(input_noises) == (family in UPSCALERS)
    for noise, levels in input_noises:
        assert noise.std() == pytest.approx(1, abs=0.02)
        assert levels.max() == pytest.approx(350 if family == "x4" else 999, rel=0.1)


@pytest.mark.parametrize("families", [("if", "if2"), ("sd2", "x4")])
def test_a_base_and_its_upscaler_fine_tune_whole_as_one_cascade(families, tuning, tmp_path, monkeypatch):
    config = tuning(*families, steps_per_job=2, optimizer={"warmup_steps": 0})
    config = changed(config, preview={"count": 1, "real_images": 1, "every": 1}, data__flip=True, data__fit="buckets")
    config = changed(config, evaluation={"validation_examples": 4, "psnr_images": 1, "every": 1})
    run = train(config)
    store = tmp_path / "run"
    assert [sorted(stored_scores(store, family)) for family in families] == [[0, 2, 4]] * 2
    (first,) = store.glob("previews/round-00000-*.json")
    assert json.loads(first.read_text())["steps"] == dict.fromkeys(families, 0)
    assert json.loads((store / "previews/latest.json").read_text())["steps"] == dict.fromkeys(families, 4)

    run.export(tmp_path / "out", format="diffusers")
    (batch,) = draw_samples(run.models(), [PROMPT], SampleOptions()).batches
    base, upscaler = batch.values()
    expected = draw_with_diffusers(tmp_path / "out" / families[1], upscaler.seeds[0], STEPS, PROMPT, base.images)
    torch.testing.assert_close(upscaler.images, expected, **ROUNDING)
    monkeypatch.chdir(tmp_path / "out")
    card = (tmp_path / "out" / families[1] / "README.md").read_text()
    (tmp_path / "card.py").write_text(card.partition("```python")[2].partition("```")[0])
    runpy.run_path(str(tmp_path / "card.py"))
    assert Image.open("sample.png").size == run.upscale(LOW).size == (32, 32)


@pytest.mark.parametrize(
    ("family", "sampler"), [("ddpm", "dpm++"), ("if", "ddim"), ("sd1", "ddpm"), ("x4", "dpm++sde")]
)
def test_another_sampler_is_exported_as_the_same_scheduler(family, sampler, tuning, tmp_path):
    run = train(tuning(family, steps=1, sampling={"sampler": sampler}))
    (folder,) = run.export(tmp_path / "out", format="diffusers")
    drawn = ours(run, family)
    torch.testing.assert_close(drawn.images, theirs(folder, family, drawn), **ROUNDING)


def test_a_size_and_a_negative_prompt_mean_what_they_do_in_diffusers(pipeline):
    drawn = ours(Export(pipeline("sd1")), "sd1", size="24x16", negative="blue")
    expected = theirs(pipeline("sd1"), "sd1", drawn, width=24, height=16, negative_prompt="blue")
    torch.testing.assert_close(drawn.images, expected, **ROUNDING)


def test_lora_checkpoints_hold_only_lora_and_resume_bit_for_bit(tuning, tmp_path):
    config = tuning("sd1", lora=2, steps=6)
    train(changed(config, defaults__steps=3))
    train(config)
    train(changed(config, store=tmp_path / "unbroken"))
    assert checksums(config["store"]) == checksums(tmp_path / "unbroken")
    for blob in ("weights", "ema", "optimizer"):
        assert all(".lora_" in name for name in tensors(config["store"], "sd1", blob))
    (stage,) = plan(config).stages
    stored = sum(file.size for file in versions_of(config["store"], "sd1")[0].files.values())
    assert stage.version_bytes < stored < 3 * stage.version_bytes  # the files' headers are most of so small a LoRA
    assert load(config).verify().ok
    debug(changed(config, defaults__steps=9), quiet=True)


@pytest.mark.parametrize("model", [TINY_TRANSFORMER, {"dims": [8, 16], "attention": [False, True], "head_dim": 8}])
def test_our_own_export_starts_a_run_that_draws_the_same_at_step_0(model, config, tmp_path):
    config["defaults"]["model"] = model
    first = train(changed(config, defaults__steps=3))
    first.export(tmp_path / "out", format="diffusers")
    for path in (tmp_path / "out").rglob("*.py"):
        path.write_text("raise SystemExit('the export must not be run')")
    init(config["data"]["path"], tmp_path / "next.yaml", "cpu", pretrained=[str(tmp_path / "out")])
    overrides = {"defaults.steps": 2, "preview": None, "evaluation": None, "stages.sr.lora": 2}
    second = train(tmp_path / "next.yaml", overrides=overrides)
    assert first.sample(PROMPT) == second.sample(PROMPT, at=0) == Export(tmp_path / "out").sample(PROMPT)
    assert first.upscale(LOW) == Export(tmp_path / "out/sr").upscale(LOW)
    assert (
        blob_file(second.location, 2, stage="sr").stat().st_size
        < blob_file(first.location, 1, stage="sr").stat().st_size / 4
    )


class Subclass(DiffusionStage):
    def loss(self, model, batch):
        return 2 * super().loss(model, batch)


def test_a_subclass_can_start_from_a_pipeline(tuning, pipeline):
    config = tuning("sd1", lora=2)
    config["stages"][0] |= {"model": {"target": Subclass, "options": {"pretrained": str(pipeline("sd1"))}}}
    run = train(changed(config, defaults__image_size=8))
    before = ours(run, "sd1", at=0)
    torch.testing.assert_close(before.images, theirs(pipeline("sd1"), "sd1", before), **ROUNDING)
    assert all(".lora_" in name for name in tensors(config["store"], "sd1"))


def test_init_writes_a_cascade_that_trains_on_photos_without_captions(pipeline, tmp_path):
    folder = write_images(tmp_path / "photos", count=5, size=40, captions=False)
    init(str(folder), tmp_path / "tune.yaml", "cpu", pretrained=[str(pipeline("x4")), str(pipeline("sd1"))])
    written = yaml.safe_load((tmp_path / "tune.yaml").read_text())
    assert [(stage["name"], stage["image_size"]) for stage in written["stages"]] == [("base", 8), ("upscaler", 32)]
    assert {stage["optimizer"]["lr"] for stage in written["stages"]} == {1e-4}
    run = train(tmp_path / "tune.yaml", overrides={"defaults.steps": 1, "preview": None, "evaluation": None})
    assert run.sample(PROMPT, steps=2)[0].size == (32, 32)


@pytest.mark.parametrize("family", ["ddpm", "sd1", "if2", "x4"])
def test_a_fine_tuning_resumes_by_its_store(tuning, tmp_path, family):
    config = tuning(family, lora=2, steps=1)
    train(config)
    train(config["store"], overrides={"defaults.steps": 2})
    assert RunStore.at(config["store"]).current_start().changes == [f"stages.{family}.steps 1 -> 2"]


def test_a_moved_pipeline_is_found_through_the_config(tuning, pipeline, tmp_path):
    folder = shutil.copytree(pipeline("sd1"), tmp_path / "model")
    config = changed(tuning("sd1", lora=2, steps=1), stages__sd1__model__pretrained=folder)
    before = ours(train(config), "sd1")
    config = changed(config, stages__sd1__model__pretrained=folder.rename(tmp_path / "mödel"))
    assert torch.equal(ours(load(config), "sd1").images, before.images)
    with pytest.raises(UsageError, match=r"cannot load|is gone"):
        ours(load(config["store"]), "sd1")


def test_other_weights_in_the_same_folder_are_refused(tuning, pipeline, tmp_path):
    config = tuning("ddpm", lora=2, steps=1)
    folder = shutil.copytree(pipeline("ddpm"), tmp_path / "ddpm")
    run = train(changed(config, stages__ddpm__model__pretrained=folder))
    train(changed(config, defaults__steps=2))  # the same weights elsewhere
    config = changed(config, stages__ddpm__model__pretrained=folder)
    train(changed(config, defaults__steps=3))
    with pytest.raises(UsageError, match="cannot be opened without"):
        run.export(tmp_path, format="diffusers", force=True)
    with (folder / "unet/diffusion_pytorch_model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\1\2\3\4")
    with pytest.raises(UsageError, match="stage 'ddpm' began from"):
        train(changed(config, defaults__steps=4))
    with pytest.raises(UsageError, match="have changed since the run began"):
        run.sample()


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("model_index.json", {"_class_name": "FluxPipeline"}, "is a FluxPipeline. .* custom stage"),
        ("unet/config.json", {"in_channels": 9}, "takes 9 channels, as a model for inpainting"),
        ("scheduler/scheduler_config.json", {"num_train_timesteps": 4000}, "4,000 timesteps"),
        ("scheduler/scheduler_config.json", {"prediction_type": "sample"}, "prediction type 'sample'"),
        ("vae/config.json", {"block_out_channels": None}, "cannot read the configs"),
    ],
)
def test_a_pipeline_that_would_train_wrongly_is_refused(file, edit, message, tuning, pipeline, tmp_path):
    path = shutil.copytree(pipeline("sd1"), tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(UsageError, match=message):
        train(changed(tuning("sd1"), stages__sd1__model__pretrained=tmp_path / "model"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stages__sd1__diffusion": {"prediction": "v"}}, 'diffusion.prediction: comes from .* with "epsilon"'),
        ({"stages__sd1__text": {"encoder": "google-t5/t5-small"}}, "sd1.text.encoder: comes from"),
        ({"text": {"encoder": "google-t5/t5-small"}}, "text.encoder: has no effect"),
        ({"text": None}, "data.keep_uncaptioned: true"),
        ({"data__channels": 1}, "data.channels: must be 3"),
        ({"stages__sd1__image_size": 10}, "10 is not a multiple of 4"),
        ({"stages__x4__image_size": 16}, "enlarges exactly 4 times, to 32 px"),
        ({"stages__sd1__lora": {"targets": ["to_qq"]}}, "no linear or convolutional layer is named 'to_qq'.*to_q"),
        ({"stages__sd1__model__pretrained": "/no/such/folder"}, "there is no folder"),
    ],
)
def test_a_key_that_contradicts_the_pipeline_is_refused(overrides, message, tuning):
    with pytest.raises(UsageError, match=message):
        train(changed(tuning("sd1", "x4"), **overrides), stages=["sd1"])


def test_a_network_alone_needs_to_be_told_its_schedule(tuning, pipeline, tmp_path):
    shutil.copytree(pipeline("ddpm") / "unet", tmp_path / "unet")
    config = changed(tuning("ddpm", steps=1), stages__ddpm__model__pretrained=tmp_path / "unet")
    with pytest.raises(UsageError, match=r"has no scheduler.*prediction: epsilon, schedule: linear"):
        train(config)
    assert train(changed(config, defaults__diffusion={"prediction": "epsilon", "schedule": "linear"})).sample()
    inside = changed(tuning("ddpm", steps=1), store=tmp_path / "inside", stages__ddpm__model__subfolder="unet")
    assert train(inside).status()[0].step == 1


def test_a_vae_is_no_network_to_fine_tune(tuning, tmp_path):
    vae().save_pretrained(tmp_path / "vae")
    with pytest.raises(UsageError, match="holds the network AutoencoderKL without a pipeline"):
        train(changed(tuning("ddpm"), stages__ddpm__model__pretrained=tmp_path / "vae"))
