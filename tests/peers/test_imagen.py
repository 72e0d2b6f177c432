"""Against the real imagen-pytorch. `make test-peers` makes the environment for it."""

import itertools
import json

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoTokenizer, T5EncoderModel

from orchestrator import UsageError, import_checkpoint, load
from tests.support import (
    REPOSITORY,
    cascade,
    changed,
    checksums,
    files_of,
    tensors,
    train,
    versions_of,
    write_config,
    write_images,
)
from workers.data.batches import to_pixels
from workers.stages.adapters.imagen import imagen_pytorch

pytestmark = pytest.mark.essential

UNET = {"dim": 8, "dim_mults": (1, 2), "attn_heads": 2, "attn_dim_head": 8, "max_text_len": 6, "attn_pool_text": False}
SECOND = {"memory_efficient": True, "layer_attns": False}
OPTIONS = {"Imagen": {"timesteps": (3, 2)}, "ElucidatedImagen": {"num_sample_steps": (3, 2), "sigma_max": (80, 160)}}


def ours(config, variant="Imagen", **overrides):
    model = {"kind": "imagen-pytorch", "variant": variant, "unet": UNET, "options": OPTIONS[variant]}
    stages = [{"name": "base", "image_size": 8}, {"name": "sr", "image_size": 16, "model": {"unet": SECOND}}]
    config = changed(config | {"stages": stages}, defaults__model=model, defaults__steps=6, text__lowercase=False)
    return changed(config, defaults__sampling={}, **overrides)


def their_model(variant):
    library = imagen_pytorch()
    unets = (library.Unet(**UNET), library.Unet(**UNET | SECOND))
    return getattr(library, variant)(unets, image_sizes=(8, 16), text_embed_dim=16, **OPTIONS[variant])


def their_trainer(variant, **options):
    """A trainer takes one UNet, so its users make a new one for each turn."""
    return imagen_pytorch().ImagenTrainer(their_model(variant), lr=1e-2, ema_update_every=2, verbose=False, **options)


@pytest.fixture(scope="module", params=OPTIONS)
def checkpoint(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("theirs") / "checkpoint.pt"
    torch.manual_seed(0)
    for number, steps in ((1, 4), (2, 2)):
        trainer = their_trainer(request.param)
        trainer.load(str(path), noop_if_not_exist=True)
        for _ in range(steps):
            trainer(torch.rand(4, 3, 16, 16), text_embeds=torch.randn(4, 6, 16), unet_number=number)
            trainer.update(unet_number=number)
        trainer.save(str(path))
    return request.param, path


def test_a_checkpoint_is_imported_whole_gives_the_same_samples_and_trains_on(config, checkpoint, encoder, tmp_path):
    variant, path = checkpoint
    file = write_config(tmp_path / "cascade.yaml", json.loads(json.dumps(ours(config, variant))))
    done = cascade("import", path, "--config", file)
    assert "trained with lr 0.01, and goes on with the config's 0.001" in done.stderr
    assert [(v.kind, v.step) for v in load(file).history()] == [("import", 4), ("import", 2)]
    assert load(file).verify().ok
    trainer = their_trainer(variant)
    trainer.load(str(path))
    for index, name in enumerate(("base", "sr")):
        unet, moments = trainer.imagen.unets[index], tensors(config["store"], name, "optimizer")
        torch.testing.assert_close(tensors(config["store"], name), dict(unet.state_dict()), rtol=0, atol=0)
        state = getattr(trainer, f"optim{index}").state
        theirs = {f"main/{key}/{field}": v for key, p in unet.named_parameters() for field, v in state[p].items()}
        torch.testing.assert_close(moments, theirs, rtol=0, atol=0)

    cascade("sample", file, "a red dot", "--out", tmp_path / "samples")
    row = json.loads((tmp_path / "samples/metadata.jsonl").read_text())
    t5 = {"model": T5EncoderModel.from_pretrained(encoder), "tokenizer": AutoTokenizer.from_pretrained(encoder)}
    imagen_pytorch().t5.T5_CONFIGS["tiny"] = t5
    tokens = t5["tokenizer"](["a red dot"], return_tensors="pt")  # as it would, were its call still in transformers
    text = imagen_pytorch().t5.t5_encode_tokenized_text(tokens.input_ids, tokens.attention_mask, name="tiny")
    images = None
    for number, seed in enumerate(row["noise_seeds"].values(), start=1):
        torch.manual_seed(seed)
        span = {"start_at_unet_number": number, "stop_at_unet_number": number, "start_image_or_video": images}
        images = trainer.sample(text_embeds=text, cond_scale=3.0, use_tqdm=False, **span)
    picture = np.asarray(Image.open(tmp_path / "samples" / row["file_name"]), int)
    assert np.abs(picture - to_pixels(images * 2 - 1)[0].numpy()).max() <= 1
    assert picture.std() > 10

    train(file)
    assert [(v.from_step, v.step) for name in ("base", "sr") for v in versions_of(config["store"], name)[:1]] == [
        (4, 6),
        (2, 6),
    ]
    assert tensors(config["store"], "base", "optimizer")["main/final_conv.bias/step"] == 6
    (exported, _) = load(file).export(tmp_path / "out")
    their_model(variant).unets[0].load_state_dict(load_file(exported))


def test_an_import_that_does_not_fit_writes_nothing(config, checkpoint, tmp_path):
    variant, path = checkpoint
    for wrong, message in (
        (ours(config, variant, stages__sr__model={"unet": SECOND | {"dim": 16}}), "stages.sr.model: .*do not fit"),
        (ours(config, variant, stages__sr__model={"unet": {"layer_attns": False}}), "stages.sr.model: .*do not fit"),
        (ours(config, variant, defaults__optimizer={"kind": "adafactor"}), "has Adam's state"),
        (ours(config, variant) | {"stages": config["stages"][:1]}, "has 2 UNets, and the config 1"),
        (config, "Give its stages `model.kind: imagen-pytorch`"),
    ):
        with pytest.raises(UsageError, match=message):
            import_checkpoint(path, wrong, quiet=True)
    assert files_of(tmp_path) == {}
    import_checkpoint(path, ours(config, variant), quiet=True)
    with pytest.raises(UsageError, match="is at step 4"):
        import_checkpoint(path, ours(config, variant), quiet=True)


def test_the_example_gives_the_same_weights_in_turns_and_at_once(config, tmp_path):
    example = yaml.safe_load((REPOSITORY / "examples/imagen_pytorch/cascade.yaml").read_text())
    example = changed(
        example
        | {"data": {"path": str(write_images(tmp_path / "data", size=32)), "caption_lines": "first", "validation": 0}},
        text__encoder=config["text"]["encoder"],
        defaults__epochs=3,
        defaults__batch_size=8,
        defaults__micro_batch_size=4,
        defaults__model__options__timesteps=2,
        preview__count=1,
        preview__every=1,
        evaluation={"validation_examples": 8, "psnr_images": 1},
    )
    for backend in ("sequential", "ray"):
        file = write_config(tmp_path / f"{backend}.yaml", changed(example, store=tmp_path / backend))
        assert cascade("train", file, "--backend", backend).stderr == ""
        assert len(list((tmp_path / backend).glob("previews/round-*.png"))) == 3
    assert checksums(tmp_path / "sequential") == checksums(tmp_path / "ray")

    in_turns = sorted(load(tmp_path / "sequential").history(), key=lambda version: version.started)
    assert [(v.stage, v.step, v.precision, v.micro_batch_size) for v in in_turns] == [
        (stage, step, "fp16", 4) for step in (3, 6, 9) for stage in ("base", "sr")
    ]
    pairs = itertools.product(*(versions_of(tmp_path / "ray", stage) for stage in ("base", "sr")))
    assert any(max(a.started, b.started) < min(a.finished, b.finished) for a, b in pairs)


@pytest.mark.parametrize("text", [True, False])
def test_self_conditioning_and_crops_resume_exactly(config, text):
    config = ours(config, "ElucidatedImagen", defaults__model__unet=UNET | {"self_cond": True}, stages__sr__crop_size=8)
    config = config if text else config | {"text": None}
    for steps in (3, 6):
        run = train(changed(config, defaults__steps=steps))
    train(changed(config, store=f"{config['store']}-whole"))
    assert checksums(config["store"]) == checksums(f"{config['store']}-whole")
    assert run.sample("a red dot" * text)[0].size == (16, 16)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"defaults__model__unet": {"dimm": 8}}, "model.unet.dimm: Unet has no such argument. Did you mean 'dim'"),
        ({"defaults__model__options": {"image_sizes": [8, 16]}}, "follows from each stage's `image_size`"),
        ({"defaults__model__options": {"timesteps": [1, 2, 3]}}, "model.options: Imagen refuses its arguments"),
        ({"defaults__model__unet": UNET | {"attn_heads": 1}}, "more than 1 attention head"),
    ],
)
def test_a_wrong_argument_is_named(config, overrides, message):
    with pytest.raises(UsageError, match=message):
        train(ours(config, **overrides))


@pytest.mark.parametrize("variant", OPTIONS)
def test_an_imagen_object_gives_a_stage_for_each_unet_and_trains_as_its_arguments_do(
    config, encoder, tmp_path, variant
):
    described = ours(config, variant)
    initial = train(changed(described, defaults__steps=1, defaults__optimizer__lr=1e-30, store=tmp_path / "initial"))
    imagen = their_model(variant)
    for unet, name in zip(imagen.unets, ("base", "sr"), strict=True):
        unet.load_state_dict(initial.model(name, raw=True).state_dict())
    train(described)

    defaults = described["defaults"] | {"model": imagen}
    given = train(described | {"store": tmp_path / "given", "defaults": defaults, "stages": [{}, {"name": "sr"}]})
    for name in ("base", "sr"):
        torch.testing.assert_close(tensors(given.location, name), tensors(config["store"], name))
    assert given.sample("a red dot")[0].size == (16, 16)

    imagen.text_encoder_name = str(encoder)
    short = {"store": tmp_path / "short", "data": config["data"], "stages": [{"model": imagen, "steps": 2}]}
    assert [(stage.name, stage.state) for stage in train(short).status()] == [("base", "done"), ("stage2", "done")]
