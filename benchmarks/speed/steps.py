"""Images a second within a job, against a bare PyTorch loop of the same model with its batch in memory.

`python -m benchmarks.speed.steps DEVICE` is the short form, for `make gpu-check`: two pairs, with `compile` only.
"""

import math
import pkgutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from diffusers import DDPMScheduler
from torch.utils.flop_counter import FlopCounterMode

import orchestrator
from benchmarks.speed.bench import Bench, Config, Row, timed
from schemas.config.loading import load_config
from schemas.config.model_base import ExampleSpec
from schemas.config.stage import StageConfig
from schemas.gpus import peak_flops
from tests.support import changed
from workers.runtime.devices import autocast, kernels, resolve_precision
from workers.runtime.process import claim_process, keep_freed_memory
from workers.training.optimizer import build_optimizer

_JOB_SECONDS = 10
_SHORT_JOB_STEPS = 40
_TEXT = (12, 16)


def build_network(stage: StageConfig) -> torch.nn.Module:
    example = ExampleSpec(3, stage.image_size, stage.image_size, None, _TEXT)
    return pkgutil.resolve_name(stage.model.backbone_class)(stage.model, example).build(gradient_checkpointing=False)


class BareLoop:
    def __init__(self, config: Config) -> None:
        self.stage, self.device = load_config(config).stages[0], torch.device(config["device"])
        claim_process()
        if self.device.type == "cpu":
            keep_freed_memory()  # as a job does
        self.network = build_network(self.stage).to(self.device, memory_format=torch.channels_last)
        if self.stage.compile:
            self.network.compile()  # all at once, as a user's own loop would do
        self.parameters = list(self.network.parameters())
        self.optimizer = build_optimizer(self.stage.optimizer, [{"params": self.parameters}], 1e-4)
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
                output = self.network(
                    self.scheduler.add_noise(self.images, noise, timesteps), timesteps, self.text
                ).sample
            loss = (output.float() - self.scheduler.get_velocity(self.images, noise, timesteps)).square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
            self.optimizer.step()
            self.optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(self.ema, self.parameters, 0.001)
        loss.item()


def training_flops(config: Config) -> int:
    """The FLOPs of one example: its forward pass, and twice that for the backward pass."""
    stage = load_config(config).stages[0]
    with torch.device("meta"):
        network = build_network(stage)
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, 3, stage.image_size, stage.image_size), torch.empty(1), torch.empty(1, *_TEXT))
    return 3 * counter.get_total_flops()


def utilisation(config: Config, images_a_second: Sequence[float], gpu: str, precision: str) -> Row:
    teraflops = training_flops(config) / 1e12
    ours = [teraflops * rate for rate in images_a_second]
    name = f"Model FLOPs utilisation with `compile`, in {precision} on one {gpu}"
    if peak := peak_flops(gpu, precision):
        return Row(name, ours, [peak / 1e12] * len(ours), "TFLOP/s", "≥ 0.35")
    return Row(name, ours, [math.nan] * len(ours), "TFLOP/s", None, ", whose peak is not known")


def against_bare_loop(bench: Bench, steps: int, *, compiled: bool) -> Iterator[Row]:
    config = bench.config(defaults__steps_per_job=steps, defaults__compile=compiled)
    bare, examples, rounds = BareLoop(config), steps * config["defaults"]["batch_size"], 0
    on_gpu = bench.device == "cuda"

    def ours() -> float:
        """The second of two jobs, during which the first is uploaded. Any compiling is done in the first."""
        nonlocal rounds
        rounds += 2
        run = orchestrator.train(changed(config, defaults__steps=rounds * steps), backend="sequential", quiet=True)
        return examples / run.history()[-1].train_seconds

    def baseline() -> float:
        with kernels(deterministic=False, tf32=on_gpu):  # as a job does
            bare.train(2)
            return examples / timed(lambda: bare.train(steps))

    name = "With `compile`, against a bare compiled loop" if compiled else "Within a job, against a bare loop"
    target = "≥ 0.97" if on_gpu or not compiled else None
    (row,) = bench.throughput({name: ours}, baseline, target, 2 * bench.repeats)
    yield row
    if compiled and on_gpu:
        yield utilisation(config, row.ours, torch.cuda.get_device_name(), resolve_precision("auto", bare.device))


def measure(bench: Bench) -> Iterator[Row]:
    torch.set_num_threads(bench.threads)
    steps = bench.steps_in(_JOB_SECONDS, bench.threads)
    for compiled in (False, True):
        yield from against_bare_loop(bench, steps, compiled=compiled)


def main() -> None:
    print("| Measure | Ours | Baseline | Result | Range | Target |\n|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), sys.argv[1], repeats=1)
        torch.set_num_threads(bench.threads)
        for row in against_bare_loop(bench, _SHORT_JOB_STEPS, compiled=True):
            print(row, flush=True)


if __name__ == "__main__":
    main()
