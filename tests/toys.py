"""Custom stages, a dataset and a callback that train in milliseconds, and do all that ordinary model code does."""

import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestrator import Callback, Stage, Update


def note(log, **facts):
    if log:
        with Path(log).open("a") as file:
            file.write(json.dumps(facts) + "\n")


def notes(log):
    return [json.loads(line) for line in Path(log).read_text().splitlines()]


def toy_config(store, *stages, **defaults):
    usual = {"model": {"target": f"{__file__}:Line"}, "dataset": {"target": f"{__file__}:Numbers"}}
    usual |= {"batch_size": 6, "steps": 8, "steps_per_job": 4, "threads": 1}
    return {
        "store": str(store),
        "device": "cpu",
        "defaults": usual | {"optimizer": {"lr": 0.05, "warmup_steps": 0}} | defaults,
        "stages": list(stages) or [{"name": "base"}],
        "evaluation": None,
    }


class Numbers:
    """Examples of different lengths, with augmentation from each of the global generators."""

    def __init__(self, count=20, shift=0):
        self.shift = shift
        self.columns = {"number": range(count), "parity": ["even", "odd"] * (count // 2)}

    def __len__(self):
        return len(self.columns["number"])

    def __getitem__(self, index):
        jitter = (random.random() + np.random.rand() + torch.rand(()).item()) / 100
        return index, torch.full((1 + index % 3,), index / len(self) + jitter + self.shift)

    def collate(self, examples):
        numbers, rows = zip(*examples, strict=True)
        return {"numbers": list(numbers), "rows": nn.utils.rnn.pad_sequence(rows, batch_first=True)}


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.norm, self.dropout = nn.Linear(1, width), nn.BatchNorm1d(width), nn.Dropout(0.2)
        self.middle, self.again, self.last = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 1)
        self.again.weight = self.middle.weight
        self.register_buffer("mask", torch.tensor(-torch.inf))
        self.register_buffer("unsaved", torch.randn(width), persistent=False)

    def forward(self, batch):
        hidden = self.dropout(self.norm(self.first(batch["rows"][:, :1]))) + self.unsaved
        return self.last(self.again(self.middle(hidden).tanh()))[:, 0].maximum(self.mask)


class Line(Stage):
    goals = {"closeness": "max"}

    def __init__(self, width=4, log=None, pause=0, poisoned=(), fails_at=None):
        self.width, self.log, self.pause, self.poisoned, self.fails_at = width, log, pause, poisoned, fails_at

    def build(self):
        return Net(self.width)

    def loss(self, model, batch):
        step, needs = self.context.step, self.context.needs
        if step == self.fails_at:
            raise ZeroDivisionError("a bug in the model")
        if step in self.poisoned:
            batch["rows"] = batch["rows"] * torch.nan
        time.sleep(self.pause)
        seen = {name: frozen.model.last.bias.item() for name, frozen in needs.items()}
        note(self.log, step=step, numbers=batch["numbers"], width=batch["rows"].shape[1], seen=seen)
        noise = (random.random() + np.random.rand() + torch.rand(())) / 100
        errors = model(batch) - 2 * batch["rows"][:, 0] - noise - sum(f.model(batch) for f in needs.values()) / 10
        return {"loss": errors.square(), "number": torch.tensor(batch["numbers"]).float()}

    def validate(self, model, batch):
        errors = (model(batch) - 2 * batch["rows"][:, 0]).abs()
        return {"closeness": -errors, "number": torch.tensor(batch["numbers"]).float().mean()}

    def sample(self, model, inputs):
        return torch.rand(len(inputs.seeds), 1, 4, 4) * model.last.bias


class Pair(Stage):
    """Each weight has a constant gradient, so plain SGD shows every rate that it was given."""

    ema_modules = ("a",)

    def build(self):
        modules = {name: nn.Linear(1, 1) for name in "ab"}
        for parameter in nn.ModuleDict(modules).parameters():
            nn.init.zeros_(parameter)
        return modules

    def updates(self, model):
        groups = [{"params": [model.a.weight]}, {"params": model.a.bias, "lr": 0.5}]
        return [
            Update("a", groups, self.total, optimizer=torch.optim.SGD),
            Update("b", model.b, self.total, {"lr": 0.25}, optimizer=torch.optim.SGD, every=2),
        ]

    def total(self, model, batch):
        return {"loss": -sum(parameter.sum() for parameter in model.parameters()), "a_bias": model.a.bias.item()}


class Branches(Stage):
    """Workers use different parameters, and one is used by none."""

    def build(self):
        return {name: nn.Linear(1, 1) for name in ("even", "odd", "never")} | {"norm": nn.BatchNorm1d(1)}

    def loss(self, model, batch):
        rows, name = batch["rows"][:, :1], ("even", "odd")[batch["numbers"][0] % 2]
        loss = model[name](model.norm(rows) + model.norm.running_mean.clone()).square().mean()
        return {"loss": loss} | ({"odd": 1.0} if name == "odd" else {})


class Watcher(Callback):
    def __init__(self, log):
        self.log = log

    def after_backward(self, info):
        note(self.log, hook="backward", step=info.step, update=info.update, grad=info.model.last.bias.grad.item())

    def after_step(self, info):
        info.metrics["bias"] = info.model.last.bias.item()
        note(self.log, hook="step", step=info.step, loss=info.loss)

    def after_publish(self, info, version):
        note(self.log, hook="publish", step=info.step, number=version.number, bias=info.model.last.bias.item())


class Checkpointed(Stage):
    """Its last layer hides from the graph in a reentrant checkpoint."""

    def build(self):
        return nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 1))

    def loss(self, model, batch):
        hidden = model[0](batch["rows"][:, :1])
        return checkpoint(model[1], hidden, use_reentrant=True).square()


class Alternating(Stage):
    """Each example goes through one of two layers, so that workers and their micro-batches use different ones."""

    def build(self):
        return {name: nn.Linear(1, 1) for name in ("even", "odd", "never")}

    def loss(self, model, batch):
        rows = zip(batch["numbers"], batch["rows"][:, :1], strict=True)
        return torch.cat([model[("even", "odd")[number % 2]](row) for number, row in rows]).square()


class Rivals(Stage):
    """Two updates, each of whose losses passes through the other's parameters."""

    def build(self):
        return {name: nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)) for name in ("maker", "critic")}

    def updates(self, model):
        def score(model, batch):
            return model.critic(model.maker(batch["rows"][:, :1]))

        return [
            Update("critic", model.critic, lambda *inputs: (score(*inputs) - 1).square()),
            Update(
                "maker", model.maker, lambda *inputs: score(*inputs).square(), optimizer=torch.optim.RMSprop, every=2
            ),
        ]


class PartlyFrozen(Stage):
    """A frozen body under a head. From the step `moves_from` on, it writes into the body's bias."""

    def __init__(self, freezes=True, moves_from=None):
        self.freezes, self.moves_from = freezes, moves_from

    def build(self):
        model = nn.Sequential()
        model.body, model.head = nn.Linear(1, 64).requires_grad_(not self.freezes), nn.Linear(64, 1)
        return model

    def loss(self, model, batch):
        if model.training and self.moves_from and self.context.step >= self.moves_from:
            model.body.bias.data += 1e-3
        return (model(batch["rows"][:, :1]) - 1).square()


class ValidatedByLoss(Line):
    goals = {}
    validate = Stage.validate


class HangAt(Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, info):
        if info.step == self.step:
            time.sleep(600)


class StopAt(Callback):
    """Asks the command to stop, as Ctrl-C would."""

    def after_step(self, info):
        if (info.stage, info.step) == ("base", 7):
            os.kill(os.getpid(), signal.SIGINT)
