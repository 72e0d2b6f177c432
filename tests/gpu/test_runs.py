"""Whole runs on a GPU. With CASCADE_REHEARSE_GPU=1 they run on the CPU, without the checks of its memory."""

import math
from pathlib import Path

import pytest
import torch
from PIL import Image

from orchestrator import load
from tests import toys
from tests.support import (
    TINY_TRANSFORMER,
    base_only,
    cascade,
    changed,
    checksums,
    copied_run,
    difference,
    stored_scores,
    tensors,
    train,
    versions_of,
    wait_until,
    write_config,
    write_images,
)
from workers.store import RunStore
from workers.training.trainer import Trainer

pytestmark = pytest.mark.gpu


@pytest.fixture
def config(config, gpu_device):
    model = {"dims": [16, 32], "attention": [False, True], "head_dim": 8}
    return changed(config, device=gpu_device, deterministic=True, defaults__model=model, defaults__steps_per_job=5)


@pytest.fixture(params=["transformer", "unet"])
def either_model(request, config):
    if request.param == "transformer":
        config["defaults"]["model"] = TINY_TRANSFORMER | {"width": 32, "head_dim": 16}


@pytest.mark.usefixtures("either_model")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_killed_cascade_resumes_to_the_bits_of_an_unbroken_one(config, precision, launch, tmp_path):
    config = changed(config, defaults__precision=precision, defaults__model__dropout=0.1)
    file = write_config(tmp_path / "cascade.yaml", changed(config, defaults__steps=10**6))
    process = launch("train", file, "--backend", "sequential")
    wait_until(RunStore.at(config["store"]).stage("sr").latest, process)
    process.kill()
    process.wait()

    killed = checksums(config["store"])
    config = changed(config, defaults__steps=max(step for step, _ in killed.values()) + 12)
    train(config)
    train(changed(config, store=tmp_path / "unbroken"))
    assert checksums(config["store"]) == checksums(tmp_path / "unbroken")
    for stage, (_, files) in checksums(config["store"]).items():
        assert files["weights"] != killed[stage][1]["weights"]
        assert {version.precision for version in versions_of(config["store"], stage)} == {precision}


@pytest.mark.usefixtures("either_model")
def test_a_compiled_model_resumes_exactly_and_stays_near_an_uncompiled_one(config, tmp_path):
    # With a large epsilon, Adam does not blow the rounding of tiny gradients up to whole steps.
    config = base_only(config, defaults__steps=10, defaults__optimizer__eps=1e-3)
    train(changed(config, store=tmp_path / "eager"))
    train(changed(config, store=tmp_path / "halfway", defaults__steps=5))

    def train_compiled(config):  # in a process of its own, since torch's compiler keeps state
        file = write_config(tmp_path / "cascade.yaml", changed(config, defaults__compile=True))
        cascade("train", file, "--backend", "sequential", env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")})

    train_compiled(config)
    assert list((tmp_path / "kernels").rglob("*.py"))
    resumed = copied_run(config, tmp_path / "resumed")
    load(resumed["store"]).rollback(step=5)
    train_compiled(resumed)
    assert checksums(tmp_path / "resumed") == checksums(config["store"])
    compiled, eager, halfway = (tensors(tmp_path / name) for name in ("run", "eager", "halfway"))
    assert difference(compiled, eager) < difference(halfway, eager) / 4


def test_a_stage_leaves_the_gpu_between_its_turns_and_comes_back_unchanged(config, gpu_device, tmp_path, monkeypatch):
    wide = {"dims": [96, 192], "attention": [False, False]}
    config = changed(config, defaults__steps=4, defaults__steps_per_job=2, stages__base__model=wide)
    train(changed(config, store=tmp_path / "alone"), stages=["base"])
    train(changed(config, store=tmp_path / "alone"), stages=["sr"])
    allocated, step = {"base": [], "sr": []}, Trainer.step

    def measured(trainer, *arguments, **options):
        result = step(trainer, *arguments, **options)
        allocated[trainer.config.name].append(torch.cuda.memory_allocated() if gpu_device == "cuda" else 0)
        return result

    monkeypatch.setattr(Trainer, "step", measured)
    train(config)
    assert checksums(config["store"]) == checksums(tmp_path / "alone")
    assert [len(steps) for steps in allocated.values()] == [4, 4]
    if gpu_device == "cuda":
        weights = sum(tensor.nbytes for tensor in tensors(config["store"]).values())
        assert allocated["base"][-1] - allocated["sr"][-1] > 3 * weights  # with the EMA and two moments, it is 4


def test_an_automatic_micro_batch_fits_under_a_real_memory_cap(config, gpu_device, tmp_path):
    batch_size = 2048 if gpu_device == "cuda" else 4
    config = base_only(
        config,
        data__path=write_images(tmp_path / "large", size=64),
        stages__base__image_size=64,
        defaults__model={"dims": [64, 128], "attention": [False, False]},
        defaults__steps=2,
        defaults__batch_size=batch_size,
        defaults__micro_batch_size="auto",
    )
    if gpu_device == "cpu":
        (version,) = train(config).history()
    else:
        # The search holds a twentieth of the GPU back. In the 2 GiB beyond that, only two layers' outputs would fit.
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + 2 * 2**30
        torch.cuda.set_per_process_memory_fraction(0.05 + allowed / torch.cuda.get_device_properties(0).total_memory)
        try:
            (version,) = train(config).history()
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert version.micro_batch_size < batch_size
    assert (version.step, version.cursor) == (2, 2 * batch_size)
    assert math.isfinite(version.loss)


@pytest.mark.usefixtures("either_model")
def test_the_default_kernels_train_preview_evaluate_and_sample(config, gpu_device, network, tmp_path):
    config = changed(
        config,
        deterministic=False,
        data__validation={"held": str(write_images(tmp_path / "held", count=9, seed=1))},
        defaults__steps=60,
        defaults__steps_per_job=30,
        defaults__optimizer__lr=5e-3,
        preview={"prompts": ["a red dot"], "count": 2},
        evaluation={"validation_examples": 16, "psnr_images": 3, "metrics": ["fid"], "samples": 6},
        evaluation__network=network,
    )
    run = train(config)
    first, last = sorted(versions_of(config["store"], "base"), key=lambda version: version.step)
    assert last.loss < first.loss
    assert Path(config["store"], "previews/latest.png").exists()
    scores = stored_scores(config["store"], "sr")[60]
    assert {"validation_loss", "psnr", "fid"} <= {name.partition("/")[0] for name in scores}
    assert all(map(math.isfinite, scores.values()))

    def pixels(seed):
        (image,) = run.sample(["a red dot"], seed=seed, device=gpu_device)
        assert image.size == (16, 16)
        return torch.tensor(list(image.tobytes()), dtype=torch.float32)

    assert (pixels(0) - pixels(0)).abs().mean() < (pixels(0) - pixels(1)).abs().mean() / 4


@pytest.mark.parametrize(("families", "precision"), [(("sd1", "x4"), "bf16"), (("if", "if2"), "fp16")])
def test_lora_holds_the_frozen_layers_in_16_bits_and_resumes_exactly(
    families, precision, gpu_device, pipeline, shapes, tmp_path, monkeypatch
):
    step, types = Trainer.step, set()

    def watched(trainer, batches, **options):
        layers = (m for m in trainer.state.model.modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv2d))
        types.update((layer.weight.requires_grad, layer.weight.element_size()) for layer in layers)
        return step(trainer, batches, **options)

    monkeypatch.setattr(Trainer, "step", watched)
    defaults = {"lora": 2, "steps": 8, "steps_per_job": 2, "batch_size": 5, "precision": precision}
    config = {
        "store": str(tmp_path / "run"),
        "device": gpu_device,
        "deterministic": True,
        "data": {"path": str(shapes), "fit": "buckets", "flip": True},
        "defaults": defaults | {"sampling": {"steps": 4}, "optimizer": {"lr": 1e-2, "warmup_steps": 0}},
        "stages": [{"name": family, "model": {"pretrained": str(pipeline(family))}} for family in families],
        "preview": {"count": 1, "real_images": 1},
        "evaluation": {"validation_examples": 4, "psnr_images": 1},
    }
    train(changed(config, defaults__steps=3))
    run = train(config)
    train(changed(config, store=tmp_path / "unbroken", defaults__steps_per_job=8, preview=None, evaluation=None))
    assert checksums(config["store"]) == checksums(tmp_path / "unbroken")
    assert types == {(True, 4), (False, 2 if gpu_device == "cuda" else 4)}
    assert (tmp_path / "run/previews/latest.png").exists()
    assert sorted(stored_scores(config["store"], families[1]))[0] == 0
    start, mask = shapes / "000.png", Image.linear_gradient("L")
    size = (48, 48)
    assert run.sample("a red dot", init=start, mask=mask, strength=0.5, negative="blue", size=size)[0].size == size
    assert run.upscale(shapes / "007.png").size == (240, 160)


def test_a_custom_stages_frozen_weights_are_stored_with_all_of_their_bits(gpu_device, tmp_path):
    model = {"target": f"{toys.__file__}:PartlyFrozen"}
    config = toys.toy_config(tmp_path / "run", {"name": "base", "model": model})
    on_cpu = train(changed(config, store=tmp_path / "cpu")).model("base")
    on_gpu = train(changed(config, device=gpu_device)).model("base")
    assert torch.equal(on_gpu.body.weight, on_cpu.body.weight)
    torch.testing.assert_close(on_gpu.head.weight, on_cpu.head.weight, rtol=0, atol=0.05)


def test_a_compiled_transformer_trains_on_buckets_with_a_few_compilations(config, shapes):
    config["defaults"]["model"] = TINY_TRANSFORMER | {"width": 32, "head_dim": 16}
    config = base_only(config, data__path=shapes, data__fit="buckets", stages__base__image_size=16)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    run = train(changed(config, defaults__compile=True, defaults__steps=30))
    assert 1 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] - before <= 6
    assert run.sample("a red dot", size="24x12")[0].size == (24, 12)
