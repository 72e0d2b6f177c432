"""A forward and backward pass of the built-in stage does no work for each example, and never waits for the device."""

import traceback
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import TINY_TRANSFORMER, changed, make_spec, tiny_config
from workers.data.batches import Batch, Crops
from workers.diffusion.crops import BatchCrops, enlarged_input
from workers.runtime.devices import autocast, resolve_precision
from workers.stages.build import BuiltStage

CONFIG = changed(
    tiny_config("run", "data"),
    defaults__model__dropout=0.1,
    defaults__gradient_checkpointing=True,
    defaults__diffusion={"min_snr_gamma": 5},
    stages__sr__diffusion={"redraw_share": 0.5, "redraw_steps": 2},
)
DEFAULT_RECIPE = changed(CONFIG, defaults__model=TINY_TRANSFORMER | {"dropout": 0.1}, defaults__diffusion={})
both_recipes = pytest.mark.parametrize("config", [CONFIG, DEFAULT_RECIPE], ids=["unet", "transformer"])


def random_batch(count, size, low_size=None):
    def pixels(size):
        return torch.randint(256, (count, size, size, 3), dtype=torch.uint8)

    text = torch.randn(count, 6, 4).half()
    mask = torch.ones(count, 6, dtype=torch.bool)
    return Batch(range(count), list(range(count)), pixels(size), low_size and pixels(low_size), text, caption_mask=mask)


def training_pass(config, name, count, device):
    """Returns a function that runs the pass, from a batch in host memory."""
    base = BuiltStage(make_spec(config, "base", text_dim=4), None, device)
    needs = {"base": SimpleNamespace(stage=base.stage, model=base.model)}
    built = BuiltStage(make_spec(config, name, text_dim=4), None, device, needs=needs)
    batch = random_batch(count, 8) if name == "base" else random_batch(count, 16, 8)
    return lambda: built.stage.loss(built.model, batch.to(device)).sum().backward()


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["base", "sr"])
@both_recipes
def test_a_larger_batch_takes_no_more_operations(config, name):
    counts = []
    for count in (8, 24):
        run = training_pass(config, name, count, torch.device("cpu"))
        with Operations() as operations:
            run()
        counts.append(operations.count)
    assert counts[0] == counts[1] > 0


class Copies(TorchFunctionMode):
    """Notes each function that brings values from the host to the meta device, which stands in for a GPU."""

    def __init__(self):
        super().__init__()
        self.callers = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        from_host = any(torch.is_tensor(x) and x.is_cpu and x.ndim for x in tree_leaves((args, kwargs)))
        by_list = func.__name__ in ("__getitem__", "__setitem__") and isinstance(args[1], list)
        is_copy = from_host or by_list or func in (torch.tensor, torch.as_tensor)
        if is_copy and any(torch.is_tensor(x) and x.is_meta for x in tree_leaves((result, args))):
            self.callers.add(traceback.extract_stack(limit=2)[0].name)
        return result


@both_recipes
def test_all_that_reaches_the_device_goes_through_copy_to(config):
    """Reading a value back, the other way to wait for a device, raises on the meta device."""
    run = training_pass(config, "sr", 8, torch.device("meta"))
    with Copies() as copies:
        run()
    assert copies.callers == {"copy_to"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["base", "sr"])
@both_recipes
def test_a_pass_never_waits_for_the_gpu(config, name):
    device = torch.device("cuda")
    run = training_pass(config, name, 8, device)
    with autocast(resolve_precision("auto", device), device):
        run()  # the libraries start up in the first pass
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("size", [8, 23, 24])
@pytest.mark.parametrize(("stock", "stride"), [(True, 1), (False, 4)])
def test_crops_are_those_of_the_image_and_of_its_whole_enlarged_input(size, stock, stride):
    batch = random_batch(40, 24, 6)
    stage = SimpleNamespace(crop_size=size, aligns_corners=stock, latent_factor=1)
    corners = list(map(Crops((size, size), (24, 24), stride).corner, batch.seeds))
    cutter = BatchCrops(batch, stage)
    wholes = batch.images, enlarged_input(batch.low_resolution, (24, 24), align_corners=stock)
    for crops, whole in zip((cutter.images(), cutter.enlarged(batch.low_resolution)), wholes, strict=True):
        expected = [image[:, y : y + size, x : x + size] for image, (y, x) in zip(whole, corners, strict=True)]
        torch.testing.assert_close(crops, torch.stack(expected))
