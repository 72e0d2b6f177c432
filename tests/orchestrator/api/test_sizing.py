import itertools

import pytest

from orchestrator.api.sizing import Hardware, flips_seem_harmless, max_tokens, size_recipe
from schemas.footprint import USABLE_MEMORY, Footprint
from schemas.gpus import GIB

# Made-up models: their millions of parameters, and their megabytes of activations at 64 px.
SIZES = {"small": (23, 120), "medium": (107, 270), "large": (316, 590), "xl": (2170, 1600)}
ORDER = list(SIZES)


def footprint_of(stage):
    millions, megabytes = SIZES[stage.preset]
    weights = 4 * millions * 10**6
    activations = megabytes * 10**6 * (1 if stage.name == "base" else 8)
    return Footprint(weights // 4, weights, weights, 2 * weights, weights, weights // 20, activations=activations)


def recipe(examples, gpus=1, gigabytes=24, size=256):
    hardware = Hardware("cuda", gpus, gigabytes * GIB)
    return size_recipe(examples, size, hardware, lambda stages, _: [footprint_of(stage) for stage in stages])


def epochs(made, examples):
    return [made.steps * stage.batch_size / examples for stage in made.stages]


def test_large_gpus_are_filled():
    for stage in recipe(12_000_000, gpus=8, gigabytes=80).stages:
        on_each_of_four = 0.75 * footprint_of(stage).activations * stage.batch_size / 4
        assert 0.4 < on_each_of_four / (80 * GIB) < USABLE_MEMORY


def test_few_images_get_a_small_batch_and_guards_against_overfitting_whatever_the_hardware():
    made = recipe(785, gpus=8, gigabytes=80)
    assert [(stage.preset, stage.batch_size) for stage in made.stages] == [("small", 32), ("small", 16)]
    assert (made.dropout, made.patience, made.wants_flips, made.compile) == (0.1, 5, True, True)
    assert made.validation * 785 > 32
    assert made.steps // made.steps_per_job > 5 * made.patience


@pytest.mark.parametrize(("gpus", "gigabytes"), [(1, 8), (1, 24), (8, 80), (256, 80)])
def test_more_data_get_a_longer_run_and_no_smaller_model(gpus, gigabytes):
    counts = [785, 60_000, 1_000_000, 12_000_000, 400_000_000]
    made = {count: recipe(count, gpus, gigabytes) for count in counts}
    for fewer, more in itertools.pairwise(counts):
        assert epochs(made[more], more)[0] * more > 2 * epochs(made[fewer], fewer)[0] * fewer
        assert ORDER.index(made[more].stages[0].preset) >= ORDER.index(made[fewer].stages[0].preset)
    assert min(epochs(made[12_000_000], 12_000_000)) > 2
    large = made[12_000_000]
    assert (large.dropout, large.patience, large.wants_flips, large.compile) == (0, None, False, True)
    assert 1000 < large.validation * 12_000_000 < 10_000


@pytest.mark.parametrize(
    ("gpus", "gigabytes", "savings"), [(32, 80, (False, False)), (32, 40, (True, False)), (64, 16, (False, True))]
)
def test_the_state_is_sharded_only_as_far_as_it_must_be(gpus, gigabytes, savings):
    base, upsampler = recipe(400_000_000, gpus, gigabytes).stages
    assert (base.preset, (base.shard_optimizer, base.shard_model)) == ("xl", savings)
    assert not (upsampler.shard_optimizer or upsampler.shard_model or upsampler.gradient_checkpointing)


def test_a_tiny_gpu_recomputes_the_activations_that_it_cannot_hold():
    assert [stage.gradient_checkpointing for stage in recipe(785, gigabytes=2).stages] == [False, True]


@pytest.mark.parametrize("examples", [1, 785, 12_000_000])
def test_a_cpu_gets_a_short_run_of_tiny_models_without_tracing_them(examples):
    made = size_recipe(examples, 256, Hardware("cpu"), None)
    assert [(s.image_size, s.preset, s.batch_size) for s in made.stages] == [(16, "tiny", 64), (32, "tiny", 8)]
    assert (made.steps, made.dropout, made.compile, bool(made.patience)) == (2000, 0, False, examples == 785)


@pytest.mark.parametrize(("examples", "patience"), [(100, 3), (3500, 6), (10_000, 16)])
def test_on_a_cpu_more_images_get_more_patience(examples, patience):
    assert size_recipe(examples, 256, Hardware("cpu"), None).patience == patience


def test_a_few_long_captions_are_cut_and_do_not_set_the_length():
    assert max_tokens(["a red bird"] * 49 + ["word " * 200]) == (16, 0.02)
    assert max_tokens(["word " * 30] * 50) == (40, 0)
    assert max_tokens(["word " * 200] * 2) == (77, 1)


@pytest.mark.parametrize("caption", ["A left arrow.", "The letter Q", "7", "b", 'a mug with "hello"', "ein Vögelchen"])
def test_images_are_flipped_only_if_no_caption_speaks_against_it(caption):
    assert flips_seem_harmless(["a bright bird", "a cat"], is_grey=False)
    assert not flips_seem_harmless(["a bright bird", "a cat"], is_grey=True)
    assert not flips_seem_harmless(["a bright bird", caption], is_grey=False)
