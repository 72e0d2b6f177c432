"""Models as people write them: built elsewhere, tied, in half precision, or with tensors that are not saved."""

import copy

import pytest
import torch
from torch import nn

from orchestrator import RunError, Stage, Stopped, Update, UsageError
from tests.support import changed, checksums, tensors, train
from tests.toys import Line, Net, Pair, toy_config

VALIDATED = {"evaluation": {"validation_examples": 6}}


class Tied(Stage):
    builds_empty = True

    def build(self):
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        model[1].weight = model[0].weight
        return model

    def loss(self, model, batch):
        return model(batch["rows"][:, :1]).square().mean()


class WithUnsavedBuffer(Line):
    builds_empty = True


@pytest.mark.parametrize("stage", [Tied, WithUnsavedBuffer])
def test_a_model_that_builds_empty_resumes_to_the_same_weights(tmp_path, stage):
    config = toy_config(tmp_path / "whole", model=stage)
    train(config)
    for steps in (4, 8):
        train(changed(config, store=tmp_path / "resumed", defaults__steps=steps))
    assert checksums(tmp_path / "resumed") == checksums(tmp_path / "whole")


def test_the_ema_of_a_bf16_parameter_moves(tmp_path):
    class Half(Stage):
        def build(self):
            return nn.ParameterDict({"w": nn.Parameter(torch.ones(1, dtype=torch.bfloat16))})

        def updates(self, model):
            return [Update("main", model, lambda model, _: -model["w"].sum(), optimizer=torch.optim.SGD)]

    ema = {"decay": 0.9999, "warmup": False}
    train(toy_config(tmp_path, model=Half, ema=ema, optimizer={"lr": 0.125, "warmup_steps": 0}))
    assert tensors(tmp_path)["w"] == 2
    assert tensors(tmp_path, blob="ema")["w"].item() == pytest.approx(1 + 1e-4 * 0.125 * sum(range(9)), abs=2e-6)


def test_an_update_of_every_other_step_that_is_never_finite_fails_the_stage(tmp_path):
    class Poisoned(Pair):
        def updates(self, model):
            never = Update("b", model.b, lambda model, _: model.b.bias.sum() * torch.nan, every=2)
            return [super().updates(model)[0], never]

    with pytest.raises(RunError, match="its update 'b' was not finite 25 times in a row"):
        train(toy_config(tmp_path, model=Poisoned, steps=5, steps_per_job=5))


def test_a_module_from_the_users_own_scope_is_left_as_it_was(tmp_path):
    net = Net(4)
    before = copy.deepcopy(net.state_dict())

    class Given(Line):
        def build(self):
            return net

    runs = [train(toy_config(tmp_path / name, model=Given) | VALIDATED) for name in "ab"]
    assert checksums(tmp_path / "a") == checksums(tmp_path / "b")
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert net({"rows": torch.rand(2, 1)}).shape == (2,)

    raw, averaged = runs[0].model("base", raw=True), runs[0].model("base")
    assert raw.last.bias == tensors(tmp_path / "a")["last.bias"] != averaged.last.bias


def test_a_loss_may_use_the_stages_own_attribute_but_not_a_module_from_outside(tmp_path):
    net = Net(4)

    class Holding(Line):
        def __init__(self):
            super().__init__()
            self.net = net

        def build(self):
            return self.net

        def loss(self, model, batch):
            return super().loss(self.net, batch)

    class Reaching(Holding):
        def loss(self, model, batch):
            return Line.loss(self, net, batch)

    assert train(toy_config(tmp_path / "a", model=Holding)).model("base").last.bias != net.last.bias
    with pytest.raises(UsageError, match="reaches none of its parameters"):
        train(toy_config(tmp_path / "b", model=Reaching))


@pytest.mark.parametrize("method", ["loss", "validate"])
def test_a_job_that_ends_without_progress_is_not_sent_for_ever(tmp_path, capsys, method):
    def give_up(*_):
        raise Stopped

    config = toy_config(tmp_path, model=type("Quitter", (Line,), {method: give_up})) | VALIDATED
    if method == "loss":
        with pytest.raises(RunError, match="5 jobs in a row ended without any progress"):
            train(config)
    else:
        assert train(config).status()[0].step == 8
        assert "5 jobs in a row ended without any progress" in capsys.readouterr().err


def test_stages_take_turns_where_a_storage_cannot_be_resized(config, trained, monkeypatch):
    def refuse(*_):
        raise RuntimeError("UntypedStorage.resize_: got unexpected device type mps")

    monkeypatch.setattr(torch.UntypedStorage, "resize_", refuse)
    train(changed(config, defaults__steps_per_job=10))
    assert checksums(config["store"]) == checksums(trained["store"])
