"""The other trainers' models on two workers. With self-conditioning, each rank decides alone whether to run twice."""

import pytest

from tests.peers import test_denoising as denoising
from tests.peers import test_imagen as imagen
from tests.support import base_only, cascade, changed, difference, tensors, write_config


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
