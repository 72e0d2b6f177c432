"""One stage on its device: model, optimizer, EMA and scaler, and the training step."""

import math
from collections.abc import Sequence

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from schemas.errors import RunError
from schemas.records import Position, Start, StepMetrics
from workers.data.batches import Batch
from workers.devices import autocast, resolve_precision
from workers.models.diffusion import DiffusionStage
from workers.randomness import derive
from workers.training.ema import Ema
from workers.training.optimizer import build_optimizer, learning_rate
from workers.training.snapshot import Snapshot, Tensors
from workers.training.team import Team

_OPTIMIZER = "main"


def restored_module(stage: DiffusionStage, weights: Tensors, device: torch.device) -> nn.Module:
    """The stage's model with these weights, skipping the cost of initialising it."""
    with init_empty_weights(include_buffers=False):
        module = stage.build()
    module.to_empty(device=device)
    try:
        module.load_state_dict(weights.by_name())
    except RuntimeError as error:
        raise RunError(
            f"The stored weights of '{stage.config.name}' do not fit its model: {str(error)[:300]} "
            "Use the config and the diffusers release that trained them."
        ) from None
    return module


class Trainer:
    def __init__(self, start: Start, name: str, team: Team, saved: tuple[Position, Snapshot] | None) -> None:
        self._stage = DiffusionStage(start, name)
        self._config = config = self._stage.config
        self._steps = start.plans[name].steps
        self._team = team
        self.precision = resolve_precision(config.precision, team.device)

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
        self._ema = Ema(config.ema, dict(self._parameters)) if config.ema else None
        self._position = Position()
        if saved:
            self._restore(*saved)

    @property
    def position(self) -> Position:
        return self._position

    def micro_batches(self, cursor: int) -> list[range]:
        """This worker's positions in the step that begins at `cursor`."""
        share = self._team.share(range(cursor, cursor + self._config.batch_size))
        size = self._config.micro_batch_size or len(share)
        return [share[first : first + size] for first in range(0, len(share), size)]

    def step(self, batches: Sequence[Batch], *, wants_stop: bool = False) -> tuple[StepMetrics, bool]:
        """Takes one step. Also says whether any worker wants to stop, so that all stop together."""
        config, device, before = self._config, self._team.device, self._position
        step = before.step + 1

        loss = torch.zeros((), device=device)
        for batch in batches:
            with autocast(self.precision, device):
                part = self._stage.losses(self._module, batch.to(device)).sum() / config.batch_size
            self._accelerator.backward(self._scaler.scale(part))
            loss += part.detach()

        votes = torch.full((), float(wants_stop), device=device)
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
        self._team.add_up([*gradients, loss, votes])
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.get_total_norm(gradients)
        mean_loss, grad_norm, stop_votes = torch.stack([loss, norm, votes]).tolist()

        lr = learning_rate(config.optimizer, step, self._steps)
        finite = math.isfinite(mean_loss) and math.isfinite(grad_norm)
        if finite:
            if config.optimizer.clip and grad_norm > config.optimizer.clip:
                torch._foreach_mul_(gradients, config.optimizer.clip / grad_norm)
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step()
        self._scaler.update()
        self._optimizer.zero_grad(set_to_none=True)

        ema_updates = before.ema_updates
        if self._ema and finite and step % self._ema.config.every == 0:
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

    def snapshot(self) -> Snapshot:
        optimizer_state = {
            f"{_OPTIMIZER}/{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state.get(parameter, {}).items()
        }
        weights = self._module.state_dict(keep_vars=True)
        snapshot = {"weights": Tensors.copy_of(weights), "optimizer": Tensors.copy_of(optimizer_state)}
        if self._ema:
            averages = {id(self._parameters[name]): tensor for name, tensor in self._ema.weights.items()}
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

        saved = snapshot["optimizer"]
        for key, value in {**saved.by_name(), **saved.numbers}.items():
            _, name, field = key.split("/")
            parameter = self._parameters[name]
            if isinstance(value, Tensor):
                # Fused AdamW walks memory in order, so a moment needs its parameter's strides.
                like = parameter if value.shape == parameter.shape else value
                value = torch.empty_like(like, dtype=value.dtype, device=parameter.device).copy_(value)
            self._optimizer.state[parameter][field] = value
