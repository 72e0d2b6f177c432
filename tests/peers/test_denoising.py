"""Against the real denoising-diffusion-pytorch."""

import inspect
import json

import denoising_diffusion_pytorch as library
import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator import UsageError, import_checkpoint, load
from tests.support import REPOSITORY, base_only, cascade, changed, checksums, tensors, train, write_images
from workers.data.batches import to_pixels
from workers.stages.adapters.imagen import imagen_pytorch

pytestmark = pytest.mark.essential

UNET = {"dim": 8, "dim_mults": (1, 2), "attn_heads": 1, "attn_dim_head": 8}
STEPS, CONTINUOUS = {"timesteps": 30}, {"learned_sinusoidal_cond": True}
KARRAS = {
    "dim": 8,
    "dim_max": 16,
    "num_downsamples": 1,
    "num_blocks_per_stage": 1,
    "attn_res": (4,),
    "attn_dim_head": 8,
}


def ours(config, **model):
    return base_only(
        config,
        text=None,
        defaults__steps=4,
        defaults__sampling={},
        defaults__model={"kind": "denoising-diffusion-pytorch"} | model,
    )


@pytest.mark.parametrize(
    "model",
    [
        {"unet": UNET | {"self_condition": True, "dropout": 0.1}, "options": STEPS | {"sampling_timesteps": 2}},
        {"unet_class": "KarrasUnet", "unet": KARRAS, "options": STEPS},
        {"variant": "LearnedGaussianDiffusion", "unet": UNET | {"learned_variance": True}, "options": STEPS},
        {"variant": "WeightedObjectiveGaussianDiffusion", "unet": UNET | {"out_dim": 8}, "options": STEPS},
        {"variant": "ContinuousTimeGaussianDiffusion", "unet": UNET | CONTINUOUS, "options": {"num_sample_steps": 2}},
        {
            "variant": "VParamContinuousTimeGaussianDiffusion",
            "unet": UNET | CONTINUOUS,
            "options": {"num_sample_steps": 2},
        },
        {"variant": "ElucidatedDiffusion", "unet": UNET | CONTINUOUS, "options": {"num_sample_steps": 2}},
    ],
    ids=lambda model: model.get("variant") or model.get("unet_class"),
)
def test_every_variant_trains_resumes_exactly_and_samples_quietly(config, model, capsys):
    config = ours(config, **model)
    for steps in (2, 4):
        run = train(changed(config, defaults__steps=steps, evaluation={"validation_examples": 5}))
    train(changed(config, store=f"{config['store']}-whole"))
    assert checksums(config["store"]) == checksums(f"{config['store']}-whole")
    if model.get("variant") == "WeightedObjectiveGaussianDiffusion":
        with pytest.raises(UsageError, match="draws no images"):
            run.sample()
        with pytest.raises(TypeError, match="x_self_cond"):  # once the library has mended this, allow it
            run.model("base").p_sample(torch.zeros(1, 3, 8, 8), 0)
    else:
        assert run.sample()[0].size == (8, 8)
    assert [score.name for score in run.status()[0].scores] == ["validation_loss"]
    assert capsys.readouterr() == ("", "")


def test_a_checkpoint_is_imported_gives_the_same_samples_and_trains_on(config, tmp_path):
    diffusion = library.GaussianDiffusion(library.Unet(**UNET), image_size=8, **STEPS)
    settings = {"train_num_steps": 3, "train_lr": 1e-2, "ema_update_every": 2, "calculate_fid": False}
    trainer = library.Trainer(diffusion, write_images(tmp_path / "images", 100), results_folder=tmp_path, **settings)
    trainer.train()
    trainer.save(1)
    config = ours(config, unet=UNET, options=STEPS)
    import_checkpoint(tmp_path / "model-1.pt", config, quiet=True)
    torch.testing.assert_close(tensors(config["store"]), dict(diffusion.state_dict()), rtol=0, atol=0)

    cascade("sample", config["store"], "--out", tmp_path / "samples")
    row = json.loads((tmp_path / "samples/metadata.jsonl").read_text())
    torch.manual_seed(row["noise_seeds"]["base"])
    theirs = to_pixels(trainer.ema.ema_model.eval().sample(batch_size=1) * 2 - 1)[0].numpy()
    assert np.abs(np.asarray(Image.open(tmp_path / "samples" / row["file_name"]), int) - theirs).max() <= 1
    train(config)
    assert tensors(config["store"], blob="optimizer")["main/model.final_conv.bias/step"] == 4


def test_the_docs_map_every_argument_of_both_trainers():
    page = (REPOSITORY / "docs/guides/other-trainers.md").read_text()
    names = {
        name
        for kind in (imagen_pytorch().ImagenTrainer, library.Trainer)
        for name in inspect.signature(kind).parameters
    }
    assert {name for name in names - {"kwargs"} if f"`{name}`" not in page} == set()


@pytest.mark.parametrize("auto_normalize", [True, False])
def test_the_librarys_object_trains_in_one_call_as_its_arguments_do(config, data, tmp_path, auto_normalize):
    options = STEPS | {"sampling_timesteps": 2, "auto_normalize": auto_normalize}
    described = ours(config, unet=UNET, options=options)
    run = train(changed(described, defaults__steps=1, defaults__optimizer__lr=1e-30, store=tmp_path / "initial"))
    diffusion = library.GaussianDiffusion(library.Unet(**UNET), image_size=8, **options)
    diffusion.load_state_dict(initial := run.model("base", raw=True).state_dict())

    settings = {key: value for key, value in described["defaults"].items() if key != "model"}
    given = train({"store": tmp_path / "given", "data": config["data"], "stages": [{"model": diffusion, **settings}]})
    by_arguments = train(described)
    torch.testing.assert_close(tensors(given.location), tensors(by_arguments.location))
    torch.testing.assert_close(diffusion.state_dict(), initial, rtol=0, atol=0)
    assert np.abs(np.asarray(given.sample()[0], int) - np.asarray(by_arguments.sample()[0])).max() <= 1


def test_the_librarys_object_brings_its_size_channels_and_objective(data, tmp_path):
    def config_with(steps, **options):
        diffusion = library.GaussianDiffusion(library.Unet(**UNET, channels=1), image_size=16, timesteps=3, **options)
        return {"store": tmp_path / "run", "data": data, "stages": [{"model": diffusion, "steps": steps}]}

    (image,) = train(config_with(2)).sample()
    assert (image.mode, image.size) == ("L", (16, 16))
    with pytest.raises(UsageError, match="objective"):
        train(config_with(4, objective="pred_x0"))
    with pytest.raises(UsageError, match="objective"):
        load(config_with(2, objective="pred_x0")).sample()
