"""The other trainers' models on two workers. With self-conditioning, each rank decides alone whether to run twice."""

import subprocess
import sys

import pytest

from tests.peers import test_denoising as denoising
from tests.peers import test_imagen as imagen
from tests.support import base_only, cascade, changed, checksums, difference, tensors, write_config


def of_imagen(config):
    config = imagen.ours(config, "ElucidatedImagen", defaults__model__unet=imagen.UNET | {"self_cond": True})
    return base_only(config, defaults__model__options={"num_sample_steps": 2})


def of_denoising(config):
    options = denoising.STEPS | {"sampling_timesteps": 2}
    return denoising.ours(config, unet=denoising.UNET | {"self_condition": True}, options=options)


@pytest.mark.parametrize("model", [of_imagen, of_denoising])
def test_a_sharded_model_resumes_and_agrees_with_an_unsharded_one(config, tmp_path, model):
    config = changed(model(config), defaults__devices=2, evaluation={"validation_examples": 5})
    file = write_config(tmp_path / "cascade.yaml", config)

    def trained(store, steps, shard_model):
        keys = [f"store={tmp_path / store}", f"defaults.steps={steps}", f"defaults.shard_model={shard_model}"]
        assert cascade("train", file, "--backend", "ray", *(f"--set={key}" for key in keys)).stderr == ""
        return tensors(tmp_path / store)

    halfway, sharded, whole = trained("sharded", 3, "true"), trained("sharded", 6, "true"), trained("whole", 6, "false")
    assert difference(sharded, whole) < difference(halfway, whole) / 20


SCRIPT = """
import sys
import torch
import orchestrator
from workers.stages.adapters.imagen import imagen_pytorch
import denoising_diffusion_pytorch as denoising

torch.manual_seed(0)
unet = {"dim": 8, "dim_mults": (1, 2), "attn_heads": 2, "attn_dim_head": 8}
unets = [imagen_pytorch().Unet(**unet) for _ in range(2)]
imagen = imagen_pytorch().Imagen(unets, image_sizes=(8, 16), condition_on_text=False, text_embed_dim=16, timesteps=2)
diffusion = denoising.GaussianDiffusion(denoising.Unet(**unet), image_size=8, timesteps=3)
defaults = {"steps": 3, "batch_size": 4, "threads": 1}
config = {"store": sys.argv[1], "data": sys.argv[2], "defaults": defaults, "evaluation": None, "preview": {"count": 1}}
orchestrator.train(config | {"stages": [{"model": imagen}, {"model": diffusion}]}, backend=sys.argv[3])
"""


def test_the_libraries_objects_reach_rays_workers(data, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    for backend in ("sequential", "ray"):
        subprocess.run([sys.executable, "script.py", backend, data, backend], check=True, timeout=600, cwd=tmp_path)
    assert list(checksums(tmp_path / "ray")) == ["base", "stage2", "stage3"]
    assert checksums(tmp_path / "ray") == checksums(tmp_path / "sequential")
