import torch
from torch import nn

from tests.support import make_spec
from workers.distributed.shards import blocks_of, gathered_bytes
from workers.stages.build import BuiltStage


def test_little_of_a_unet_is_gathered_at_once(config):
    config["defaults"]["model"] = {"preset": "medium"}
    config["stages"] = [{"name": "base", "image_size": 64}]
    spec = make_spec(config, text_dim=512)
    with torch.device("meta"):
        model = BuiltStage(spec, None, torch.device("meta")).model
    sizes = gathered_bytes(model, blocks_of(model, spec.config.model))
    assert sum(sizes) == sum(parameter.nbytes for parameter in model.parameters())
    assert max(sizes) < sum(sizes) / 10


def test_tied_layers_and_containers_are_no_blocks(config):
    first, second, free = (nn.Linear(2, 2) for _ in range(3))
    second.weight = first.weight
    model = nn.ModuleDict({"layers": nn.ModuleList([first, nn.ModuleList([second, free]), nn.ReLU()])})
    model["used by its own methods"] = nn.Linear(2, 2)
    assert blocks_of(model, make_spec(config).config.model) == [free]
