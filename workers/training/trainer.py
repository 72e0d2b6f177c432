"""One stage on its device: model, optimizer, EMA and scaler, and the training step."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from schemas.errors import RunError
from schemas.records import Position, Start, StepMetrics
from workers.data.batches import Batch
from workers.data.loader import Loader
from workers.devices import autocast, resolve_precision
from workers.models.diffusion import DiffusionStage
from workers.randomness import derive
from workers.training.ema import Ema
from workers.training.micro_batch import largest_that_fits
from workers.training.optimizer import build_optimizer, learning_rate
from workers.training.shards import Shards
from workers.training.snapshot import Snapshot, Tensors
from workers.training.team import Team

_OPTIMIZER = "main"


class WeightsDoNotFit(RunError):
    pass


def restored_module(stage: DiffusionStage, weights: Tensors, device: torch.device) -> nn.Module:
    """The stage's model with these weights, skipping the cost of initialising it."""
    with init_empty_weights(include_buffers=False):
        module = stage.build()
    module.to_empty(device=device)
    try:
        module.load_state_dict(weights.by_name())
    except RuntimeError as error:
        detail = str(error).splitlines()[1].strip()[:300]
        raise WeightsDoNotFit(f"The weights do not fit the model of '{stage.config.name}': {detail}") from None
    return module


class Trainer:
    def __init__(self, start: Start, name: str, team: Team, saved: tuple[Position, Snapshot] | None) -> None:
        self._stage = DiffusionStage(start, name)
        self._config = config = self._stage.config
        self._steps = start.plans[name].steps
        self._team = team
        # `auto` differs between GPUs with and without bf16, and a team needs one.
        precisions = set(team.gather(resolve_precision(config.precision, team.device)))
        self.precision = precisions.pop() if len(precisions) == 1 else "fp16"

        if saved:
            module = restored_module(self._stage, saved[1]["weights"], team.device)
        else:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(derive(start.config.seed, name, "initial weights"))
                module = self._stage.build().to(team.device)
        self._accelerator = team.accelerator()
        # Evaluation mode only keeps DDP off the model: `Team.add_up` reduces the gradients.
        self._module: nn.Module = self._accelerator.prepare_model(module, evaluation_mode=True).train()
        self._parameters = dict(self._module.named_parameters())
        self._optimizer = self._accelerator.prepare_optimizer(
            build_optimizer(config.optimizer, self._parameters.values())
        )
        self._scaler = torch.amp.GradScaler(team.device.type, enabled=self.precision == "fp16")
        self._shards = Shards(self._parameters, team, sharded=config.shard_optimizer)
        self._ema = Ema(config.ema, dict(self._shards.own)) if config.ema else None
        self.micro_batch_size = None if config.micro_batch_size == "auto" else config.micro_batch_size
        self._position = Position()
        self._looking_ahead = False
        if saved:
            self._restore(*saved)

    @property
    def position(self) -> Position:
        return self._position

    @property
    def device(self) -> torch.device:
        return self._team.device

    def fingerprint(self) -> int:
        """The sum of the weights' bits, to compare with other workers."""
        sums = [parameter.detach().view(torch.int32).sum() for parameter in self._parameters.values()]
        return int(torch.stack(sums).sum())

    def micro_batches(self, cursor: int) -> list[range]:
        """This worker's positions in the step that begins at `cursor`."""
        share = self._team.share(range(cursor, cursor + self._config.batch_size))
        size = self.micro_batch_size or len(share)
        return [share[first : first + size] for first in range(0, len(share), size)]

    def step(self, batches: Sequence[Batch], *, wants_stop: bool = False) -> tuple[StepMetrics, bool]:
        """Takes one step. Also says whether any worker wants to stop, so that all stop together."""
        config, device, before = self._config, self._team.device, self._position
        step = before.step + 1

        loss = torch.zeros((), device=device)
        for batch in batches:
            loss += self._accumulate(batch)

        votes = torch.full((), float(wants_stop), device=device)
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
        self._team.add_up([*gradients, loss, votes])
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.get_total_norm(gradients)
        mean_loss, grad_norm, stop_votes = torch.stack([loss, norm, votes]).tolist()

        lr = learning_rate(config.optimizer, step, self._steps)
        finite = math.isfinite(mean_loss) and math.isfinite(grad_norm)
        updates = finite and not self._looking_ahead
        if updates:
            if config.optimizer.clip and grad_norm > config.optimizer.clip:
                torch._foreach_mul_(gradients, config.optimizer.clip / grad_norm)
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._shards.keep_own_gradients()
            self._optimizer.step()
            self._shards.exchange_weights()
        self._scaler.update()
        self._optimizer.zero_grad(set_to_none=True)

        ema_updates = before.ema_updates
        if self._ema and updates and step % self._ema.config.every == 0:
            ema_updates += 1
            self._ema.update(ema_updates)

        self._position = Position(
            step=step,
            cursor=before.cursor + config.batch_size,
            ema_updates=ema_updates,
            skipped_steps=before.skipped_steps + (not finite),
            nonfinite_streak=0 if finite else before.nonfinite_streak + 1,
            scaler=self._scaler.state_dict() or None,
        )
        metrics = StepMetrics(
            step=step, loss=mean_loss if finite else None, grad_norm=grad_norm if finite else None, lr=lr
        )
        return metrics, stop_votes > 0

    def _accumulate(self, batch: Batch) -> Tensor:
        """Adds to the gradients, and returns this batch's part of the step's mean loss."""
        with autocast(self.precision, self._team.device):
            part = self._stage.losses(self._module, batch.to(self._team.device)).sum() / self._config.batch_size
        self._accelerator.backward(self._scaler.scale(part))
        return part.detach()

    @contextlib.contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """Steps taken inside change no weight, and are forgotten afterwards."""
        position, scaler = self._position, self._scaler.state_dict()
        self._looking_ahead = True
        try:
            yield
        finally:
            self._looking_ahead, self._position = False, position
            if scaler:
                self._scaler.load_state_dict(scaler)

    def fit_micro_batch(self, loader: Loader, at_most: int | None) -> int:
        """Tries passes without an update, while holding back the memory that the optimizer has yet to take."""
        device, share = self._team.device, math.ceil(self._config.batch_size / self._team.size)
        moments = 0 if self._optimizer.state else 2 if self._config.optimizer.kind == "adamw" else 1
        reserve = moments * sum(parameter.nbytes for parameter in self._shards.own.values())
        if device.type == "cuda":  # a margin for fragmentation
            reserve += torch.cuda.get_device_properties(device).total_memory // 20

        def attempt(size: int) -> None:
            try:
                _held_back = torch.empty(reserve, dtype=torch.uint8, device=device)
                for _ in range(1 if size == share else 2):  # a second pass finds the gradients in its way
                    self._accumulate(loader.batch(range(size)))
            finally:
                self._optimizer.zero_grad(set_to_none=True)

        return largest_that_fits(share, at_most or share, attempt)

    def snapshot(self) -> Snapshot:
        """The whole state for the leader, and nothing for the others, who must call it too."""
        optimizer_state = self._shards.collect(
            {
                f"{_OPTIMIZER}/{name}/{key}": value
                for name, parameter in self._shards.own.items()
                for key, value in self._optimizer.state.get(parameter, {}).items()
            }
        )
        ema = self._shards.collect(self._ema.weights) if self._ema else None
        if not self._team.leads:
            return {}
        weights = self._module.state_dict(keep_vars=True)
        snapshot = {"weights": Tensors.copy_of(weights), "optimizer": Tensors.copy_of(optimizer_state)}
        if ema is not None:
            averages = {id(self._parameters[name]): tensor for name, tensor in ema.items()}
            snapshot["ema"] = Tensors.copy_of({name: averages.get(id(t), t) for name, t in weights.items()})
        return snapshot

    def _restore(self, position: Position, snapshot: Snapshot) -> None:
        kept = {name: getattr(position, name) for name in Position.model_fields}
        self._position = Position(**kept | ({} if "ema" in snapshot else {"ema_updates": 0}))
        if self._ema and "ema" in snapshot:
            averages = snapshot["ema"].by_name()
            for name, tensor in self._ema.weights.items():
                tensor.copy_(averages[name])
        if position.scaler and self._scaler.is_enabled():
            self._scaler.load_state_dict(position.scaler)

        saved = snapshot.get("optimizer", Tensors({}))
        for key, value in {**saved.by_name(), **saved.numbers}.items():
            _, name, field = key.split("/")
            parameter = self._parameters[name]
            if name not in self._shards.own:
                continue
            if isinstance(value, Tensor):
                # Fused AdamW walks memory in order, so a moment needs its parameter's strides.
                like = parameter if value.shape == parameter.shape else value
                value = torch.empty_like(like, dtype=value.dtype, device=parameter.device).copy_(value)
            self._optimizer.state[parameter][field] = value
