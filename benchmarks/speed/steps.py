"""Images a second within a job, against a bare PyTorch loop of the same model with its batch in memory."""

from collections.abc import Iterator

import torch
from diffusers import DDPMScheduler

import orchestrator
from benchmarks.speed.bench import Bench, Config, Row, timed
from schemas.config.loading import load_config
from schemas.config.model_base import ExampleSpec
from tests.support import changed
from workers.models.unet import UNet
from workers.runtime.devices import autocast, kernels, resolve_precision
from workers.runtime.process import claim_process, keep_freed_memory

_JOB_SECONDS = 10
_TEXT = (12, 16)


class BareLoop:
    def __init__(self, config: Config) -> None:
        self.stage, self.device = load_config(config).stages[0], torch.device(config["device"])
        claim_process()
        if self.device.type == "cpu":
            keep_freed_memory()  # as a job does
        example = ExampleSpec(3, self.stage.image_size, self.stage.image_size, None, _TEXT)
        self.unet = (
            UNet(self.stage.model, example)
            .build(gradient_checkpointing=False)
            .to(self.device, memory_format=torch.channels_last)
        )
        self.parameters = list(self.unet.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, 1e-4, (0.9, 0.99), weight_decay=0, fused=True)
        self.ema = [parameter.detach().clone() for parameter in self.parameters]
        self.scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
        count, size = self.stage.batch_size, self.stage.image_size
        self.images = torch.randn(count, 3, size, size, device=self.device).to(memory_format=torch.channels_last)
        self.text = torch.randn(count, *_TEXT, device=self.device)

    def train(self, steps: int) -> None:
        for _ in range(steps):
            noise, timesteps = (
                torch.randn_like(self.images),
                torch.randint(1000, (len(self.images),), device=self.device),
            )
            with autocast(resolve_precision("auto", self.device), self.device):
                output = self.unet(self.scheduler.add_noise(self.images, noise, timesteps), timesteps, self.text).sample
            loss = (output.float() - self.scheduler.get_velocity(self.images, noise, timesteps)).square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
            self.optimizer.step()
            self.optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(self.ema, self.parameters, 0.001)
        loss.item()


def measure(bench: Bench) -> Iterator[Row]:
    torch.set_num_threads(bench.threads)
    steps = bench.steps_in(_JOB_SECONDS, bench.threads)
    config = bench.config(defaults__steps_per_job=steps)
    bare, examples, rounds = BareLoop(config), steps * config["defaults"]["batch_size"], 0

    def ours() -> float:
        """The second of two jobs, during which the first is uploaded."""
        nonlocal rounds
        rounds += 2
        run = orchestrator.train(changed(config, defaults__steps=rounds * steps), backend="sequential", quiet=True)
        return examples / run.history()[-1].train_seconds

    def baseline() -> float:
        with kernels(deterministic=False):
            bare.train(2)
            return examples / timed(lambda: bare.train(steps))

    yield from bench.throughput({"Within a job, against a bare loop": ours}, baseline, "≥ 0.97", 2 * bench.repeats)
