"""Tests configs that hold Python objects: stages, modules, datasets and callbacks."""

import copy
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

import orchestrator
from orchestrator import Callback, Config, Stage, UsageError, compare, load
from tests.support import TINY_TRANSFORMER, cascade, checksums, files_of, tensors, train
from tests.toys import Line, Numbers, toy_config

X = torch.linspace(-1, 1, 40)[:, None]
LINE = TensorDataset(X, 3 * X)


def config_of(store, **stage):
    usual = {
        "steps": 8,
        "steps_per_job": 4,
        "batch_size": 6,
        "threads": 1,
        "optimizer": {"lr": 0.05, "warmup_steps": 0},
    }
    return {"store": store, "device": "cpu", "stages": [usual | stage]}


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


class Regression(Stage):
    def __init__(self, network):
        self.network = network

    def build(self):
        return self.network

    def loss(self, model, batch):
        return squared_error(model, batch)


class OwnLoss(nn.Linear):
    def loss(self, batch):
        return squared_error(self, batch)


class Steps(Callback):
    def __init__(self):
        self.seen = []

    def after_step(self, info):
        self.seen.append(info.step)


def test_instances_train_as_their_classes_do_and_the_store_alone_never_stands_in_for_them(tmp_path):
    callback = Steps()
    config = toy_config(tmp_path / "objects", model=Line(width=6), dataset=Numbers(), callbacks=[callback])
    run = train(config)
    train(toy_config(tmp_path / "classes", model={"target": Line, "options": {"width": 6}}))
    assert checksums(run.location) == checksums(tmp_path / "classes")
    assert callback.seen == list(range(1, 9))
    assert run.model("base").first.out_features == load(config).model("base").first.out_features == 6
    assert "Line(width=6, pause=0, #" in compare(run, tmp_path / "classes").keys["stages.base.model.target"][0]

    for attempt in (
        lambda: load(run.location, trust_code=True).model("base"),
        lambda: train(run.location, trust_code=True),
    ):
        with pytest.raises(UsageError, match="was given a Line object in Python"):
            attempt()
    cascade("export", run.location, "--out", tmp_path / "weights")
    assert load(run.location).verify().ok


@pytest.mark.parametrize(
    "keys",
    [
        lambda network: {"model": Regression(network)},
        lambda network: {"model": network, "loss": squared_error},
        lambda network: {"model": network, "loss": nn.MSELoss()},
        lambda network: {"model": network, "loss": nn.functional.mse_loss, "dataset": list(LINE)},
        lambda network: {"model": network},
    ],
)
def test_an_instance_gives_the_initial_weights_is_left_alone_and_a_resumed_run_loads_its_own(tmp_path, keys):
    def trained(store, weight, **changes):
        network = OwnLoss(1, 1, bias=False)
        nn.init.constant_(network.weight, weight)
        train(config_of(tmp_path / store, **{"dataset": LINE} | keys(network) | changes))
        assert network.weight.item() == weight
        return tensors(tmp_path / store)["weight"].item()

    whole = trained("whole", -7)
    assert whole == pytest.approx(-7 + 8 * 0.05, abs=0.05)  # Adam moves by the rate in each step
    trained("resumed", -7, steps=4)
    assert trained("resumed", 100) == whole


def test_a_module_and_its_loss_can_be_named_in_a_file(tmp_path):
    (tmp_path / "parts.py").write_text(
        "import torch\n"
        "def network(): return torch.nn.Linear(1, 1)\n"
        "def data(): return list(torch.linspace(0, 1, 9)[:, None])\n"
        "def loss(model, batch, goal): return (model(batch) - goal).square().mean()\n"
    )
    (tmp_path / "cascade.yaml").write_text(
        "store: run\nstages:\n"
        "- {model: 'parts.py:network', dataset: 'parts.py:data', steps: 200, optimizer: {lr: 0.1},\n"
        "   loss: {target: 'parts.py:loss', options: {goal: 5}}}"
    )
    assert train(tmp_path / "cascade.yaml").model("base", raw=True).bias.item() == pytest.approx(5, abs=0.5)


def test_a_dataset_is_not_copied_and_another_can_validate(tmp_path):
    class Uncopyable(Subset):
        def __deepcopy__(self, memo):
            raise AssertionError("it may fill the memory")

    def trained(store, rows):
        dataset = {"target": Uncopyable(LINE, range(30)), "validation": Subset(LINE, rows)}
        return train(Config(**config_of(str(tmp_path / store), model=copy.deepcopy(network), dataset=dataset)))

    network = OwnLoss(1, 1)
    runs = [trained("a", range(30, 35)), trained("b", range(30, 35)), trained("c", range(35, 40))]
    (score,) = runs[0].status()[0].scores
    assert (score.data, score.value) == ("validation", pytest.approx(runs[0].model("base").loss(LINE[30:35]).item()))
    assert [own.comparable for own in compare(runs).scores[-1].values] == [True, True, False]


class Colours:
    def __init__(self, label=int):
        self.label = label

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return Image.new("RGB", (8, 8), ("red", "lime", "blue")[index % 3]), self.label(index % 3)


def image_config(store, dataset, model=TINY_TRANSFORMER, **stage):
    stage = {"model": model, "image_size": 8, "dataset": dataset, "sampling": {"steps": 4}} | stage
    config = config_of(store, **stage, optimizer={"lr": 0.01, "warmup_steps": 2})
    return config | {"evaluation": {"validation_examples": 12}, "preview": {"count": 3}}


@pytest.mark.parametrize("model", [TINY_TRANSFORMER, {"dims": [16, 16], "attention": [False, True], "head_dim": 8}])
def test_integer_labels_condition_the_model_on_the_class(tmp_path, model):
    dataset = Colours(torch.tensor)
    dataset.classes = ["Red", "Green", "Blue"]
    config = image_config(tmp_path / "run", dataset, model, steps=150, steps_per_job=150, batch_size=12)
    run = train(config)
    images = run.sample([np.int64(0), "green", torch.tensor(2)], n=2)
    assert [np.asarray(image).mean((0, 1)).argmax() for image in images] == [0, 0, 1, 1, 2, 2]
    assert run.store.preview().prompts == dataset.classes
    with pytest.raises(UsageError, match=r"has no class 'cat'\. Give a number from 0 to 2, or Red, Green, Blue"):
        run.sample("cat")
    assert load(config).gc().leftovers == 0
    run.export(tmp_path / "export")
    assert orchestrator.Export(tmp_path / "export").sample("green", n=2) == images[2:4]


def test_classes_are_counted_resumed_exactly_and_checked(tmp_path):
    for steps in (4, 8):
        run = train(image_config(tmp_path / "resumed", Colours(np.int64), steps=steps))
    assert run.store.current_start().config.text.classes == ["0", "1", "2"]
    assert checksums(train(image_config(tmp_path / "whole", Colours())).location) == checksums(run.location)
    with pytest.raises(UsageError, match="has 3 for its class, and the run's are 0 to 2"):
        train(image_config(tmp_path / "resumed", Colours(lambda label: label + 1), steps=20))


def test_bare_images_need_no_text_and_a_named_encoder_reads_the_names_of_classes(tmp_path, encoder):
    run = train(image_config(tmp_path / "bare", [np.zeros((8, 8, 3), np.uint8)] * 9))
    assert run.store.current_start().config.text is None
    dataset = Colours()
    dataset.classes = ["red", "green", "blue"]
    run = train(image_config(tmp_path / "named", dataset) | {"text": {"encoder": str(encoder), "max_tokens": 4}})
    assert "caption_gap" in [score.name for score in run.status()[0].scores]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": nn.Linear(1, 1)}, "stages.base.loss: is missing, and Linear is a plain module"),
        ({"dataset": DataLoader(LINE)}, "is a DataLoader. Give its `.dataset`"),
        ({"dataset": iter(LINE)}, "is not a map-style dataset"),
        ({"dataset": {"target": LINE, "options": {"a": 1}}}, "`target` is an instance"),
        ({"model": Line(), "loss": squared_error}, "is for a `model` that is a plain module"),
        ({"callbacks": [object()]}, "is no callback"),
    ],
)
def test_an_unsuitable_object_is_refused_before_anything_is_written(tmp_path, keys, message):
    with pytest.raises(UsageError, match=message):
        train(config_of(tmp_path / "run", **{"model": OwnLoss(1, 1), "dataset": LINE} | keys))
    assert not (tmp_path / "run").exists()


@pytest.mark.ray
def test_an_object_that_cannot_reach_rays_workers_is_named(tmp_path):
    callback = Steps()
    callback.lock = threading.Lock()
    config = config_of(tmp_path / "run", model=OwnLoss(1, 1), dataset=LINE, callbacks=callback)
    with pytest.raises(UsageError, match=r'callbacks\[0\]: cannot be sent .* `backend="sequential"`'):
        orchestrator.train(config, backend="ray")


def test_a_split_that_is_drawn_anew_is_refused_and_other_changes_of_the_examples_are_recorded(tmp_path):
    def trained(steps, training, held_out, **keys):
        dataset = {"target": training, "validation": held_out}
        return train(config_of(tmp_path / "run", model=OwnLoss(1, 1), dataset=dataset, steps=steps) | keys)

    def split(seed):
        return random_split(LINE, [30, 10], torch.Generator().manual_seed(seed))

    trained(4, *split(0))
    assert trained(8, *split(0)).store.current_start().changes == ["stages.base.steps 4 -> 8"]
    with pytest.raises(UsageError, match="unseeded `random_split`"):
        trained(12, *split(1))
    changes = trained(12, split(1)[0], split(0)[1]).store.current_start().changes
    assert changes[-1] == "the examples of the set 'train' of 'base'"
    assert trained(16, *split(2), allow_new_data=True).status()[0].step == 16


def test_another_model_object_is_noticed_and_one_that_does_not_fit_leaves_the_run_alone(tmp_path):
    def config(store, activation, width=2, steps=4):
        network = nn.Sequential(nn.Linear(1, width), activation, nn.Linear(width, 1))
        return config_of(tmp_path / store, model=network, loss=squared_error, dataset=LINE, steps=steps)

    runs = [train(config("a", nn.Tanh())), train(config("b", nn.ReLU()))]
    assert list(compare(runs).keys) == ["stages.base.model.target"]
    assert "stages.base.model.target" in str(compare(runs)).splitlines()[1]
    with pytest.warns(UserWarning, match="was trained as Sequential"):
        load(config("a", nn.ReLU())).model()
    before = files_of(tmp_path / "a")
    with pytest.raises(UsageError, match="The weights do not fit"):
        train(config("a", nn.Tanh(), width=3, steps=8))
    assert files_of(tmp_path / "a") == before


def test_a_stage_gets_a_batch_from_a_dataset_of_images_if_it_asks(tmp_path):
    class Brightness(Regression):
        def loss(self, model, batch):
            assert (batch.images.shape[1:], set(batch.captions) <= {"0", "1", "2"}) == ((3, 8, 8), True)
            return (model(batch.text[:, 0, :1]) - batch.images.mean()).square().mean()

    model = {"target": Brightness(nn.Linear(1, 1))}
    with pytest.raises(UsageError, match=r"set `model\.image_batches`"):
        train(image_config(tmp_path / "run", Colours(), model))
    assert train(image_config(tmp_path / "run", Colours(), model | {"image_batches": True})).status()[0].step == 8


def test_a_callback_without_a_hook_gets_a_warning(tmp_path, capsys):
    class Misnamed(Callback):
        def on_step_end(self, info): ...

    train(config_of(tmp_path / "run", model=OwnLoss(1, 1), dataset=LINE, callbacks=[Misnamed(), Steps()]))
    assert capsys.readouterr().err.count("is never called") == 1
