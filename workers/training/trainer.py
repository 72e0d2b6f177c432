"""One stage on its device: model, optimizers, EMA and scaler, and the training step."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from schemas.config.curriculum import phase_at
from schemas.config.stage import StageConfig
from schemas.errors import UsageError
from schemas.records.run import Position, Start, StepMetrics, Version
from workers.checkpoint.snapshot import Snapshot, Tensors
from workers.data.batches import Batch
from workers.data.loader import Loader, MicroBatches
from workers.distributed.process_group import ProcessGroup
from workers.distributed.zero import Shards
from workers.runtime.devices import autocast, resolve_precision
from workers.runtime.global_rng import seed_global_rng
from workers.runtime.keyed_random import derive
from workers.stages.base import Callback, FrozenStage, StepInfo
from workers.stages.create import make_callbacks, make_stage
from workers.stages.model import WeightsDoNotFit, build_model
from workers.training.buffers import Buffers
from workers.training.compile import compile_model
from workers.training.ema import Ema, averaged_parameters
from workers.training.losses import LOSS, parts_of
from workers.training.micro_batch import largest_that_fits
from workers.training.offload import LiveState, Parked
from workers.training.optimizer import UpdateOptimizer, check_updates, learning_rate


def to_device(batch: Any, device: torch.device) -> Any:
    return batch.to(device) if isinstance(batch, Batch) else send_to_device(batch, device)


def passes_of(
    config: StageConfig, process_group: ProcessGroup, position: Position, ahead: int, examples: int, most: int | None
) -> MicroBatches:
    """This worker's, in the step that lies so many steps ahead of the next one."""
    cursor = position.cursor + ahead * config.batch_size
    share = process_group.share(range(cursor, cursor + config.batch_size))
    size, phase = most or len(share), phase_at(config.curriculum, position.step + ahead, cursor, examples)
    return MicroBatches(tuple(share[first : first + size] for first in range(0, len(share), size)), phase)


@dataclass(frozen=True)
class _Outcome:
    """Of one update."""

    loss: float
    grad_norm: float
    lr: float
    stop: bool

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    def __init__(
        self, start: Start, name: str, process_group: ProcessGroup, saved: tuple[Position, Snapshot] | None
    ) -> None:
        self._stage = make_stage(start, name)
        self._context = self._stage.context
        self._config = config = self._context.config
        self._process_group = process_group
        self._callbacks: list[Callback] = [self._stage, *make_callbacks(start, name)]
        # `auto` differs between GPUs with and without bf16, and a team needs one.
        precisions = set(process_group.all_gather_object(resolve_precision(config.precision, process_group.device)))
        self.precision = precisions.pop() if len(precisions) == 1 else "fp16"

        module = _in_training_mode(
            build_model(self._stage, saved[1]["weights"] if saved else None, process_group.device)
        )
        self._accelerator = process_group.accelerator()
        # Evaluation mode only keeps DDP off the model: `ProcessGroup.all_reduce` reduces the gradients.
        self._module: nn.Module = self._accelerator.prepare_model(module, evaluation_mode=True)
        if config.compile:
            compile_model(self._stage, self._module)
        self._parameters = dict(self._module.named_parameters())
        self._buffers = Buffers(self._module)
        self._updates = [UpdateOptimizer(u, config, self._accelerator) for u in self._stage.updates(self._module)]
        check_updates(name, self._updates, self._parameters)
        self._trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        self._scaler = torch.amp.GradScaler(process_group.device.type, enabled=self.precision == "fp16")
        self._shards = Shards(self._trained, process_group, sharded=config.shard_optimizer)
        averaged = averaged_parameters(self._stage, self._module, self._shards.own)
        self._ema = Ema(config.ema, averaged) if config.ema else None
        self.micro_batch_size = None if config.micro_batch_size == "auto" else config.micro_batch_size
        self._position = Position()
        self._looking_ahead = self._has_had_gradients = False
        if saved:
            self._restore(*saved)

    @property
    def position(self) -> Position:
        return self._position

    @property
    def device(self) -> torch.device:
        return self._process_group.device

    def give(self, needs: Mapping[str, FrozenStage]) -> None:
        self._context.needs = needs

    def fingerprint(self) -> int:
        """The sum of the weights' bits, to compare with other workers."""
        sums = [parameter.detach().float().view(torch.int32).sum() for parameter in self._parameters.values()]
        return int(torch.stack(sums).sum())

    def passes(self, ahead: int = 0, examples: int = 0) -> MicroBatches:
        return passes_of(self._config, self._process_group, self._position, ahead, examples, self.micro_batch_size)

    def step(self, batches: Sequence[Any], *, wants_stop: bool = False) -> tuple[StepMetrics, bool]:
        """Takes one step. Also says whether any worker wants to stop, so that all stop together."""
        before, buffers, metrics = self._position, self._buffers.copies(), dict[str, float | None]()
        step = self._context.step = before.step + 1
        passes = list(zip(self.passes().positions, batches, strict=True))
        due = [update for update in self._updates if step % update.every == 0]
        outcomes = [self._update(update, passes, metrics, wants_stop) for update in due]
        streaks = dict(before.update_streaks)
        for update, outcome in zip(due, outcomes, strict=True):
            if update.every > 1:  # the steps without it end the stage's own streak
                streaks[update.name] = 0 if outcome.finite else streaks.get(update.name, 0) + 1
        self._scaler.update()
        finite = all(outcome.finite for outcome in outcomes)
        loss = sum(outcome.loss for outcome in outcomes) if finite else None

        counts = finite and not self._looking_ahead
        if counts:
            self._buffers.follow_leader(self._process_group)
        else:  # they may have taken in what was not finite
            self._buffers.put_back(buffers)
        if not self._looking_ahead:
            self._call("after_step", metrics, loss=loss)
        ema_updates = before.ema_updates
        if self._ema and counts and step % self._ema.config.every == 0:
            ema_updates += 1
            self._ema.update(ema_updates)

        self._position = Position(
            step=step,
            cursor=before.cursor + self._config.batch_size,
            ema_updates=ema_updates,
            skipped_steps=before.skipped_steps + (not finite),
            nonfinite_streak=0 if finite else before.nonfinite_streak + 1,
            update_streaks={u.name: streaks[u.name] for u in self._updates if u.every > 1 and streaks.get(u.name)},
            scaler=self._scaler.state_dict() or None,
        )
        return StepMetrics(
            step=step,
            loss=loss,
            grad_norm=math.hypot(*(outcome.grad_norm for outcome in outcomes)) if finite else None,
            lr=outcomes[0].lr,
            metrics={name: _finite(value) for name, value in metrics.items()},
        ), outcomes[0].stop

    def _update(
        self,
        update: UpdateOptimizer,
        passes: list[tuple[range, Any]],
        metrics: dict[str, float | None],
        wants_stop: bool,
    ) -> _Outcome:
        means: dict[str, Tensor] = {}
        with self._only(update):
            for positions, batch in passes:
                for name, part in self._accumulate(update, positions, batch).items():
                    means[name] = means[name] + part if name in means else part
        loss = means.pop(LOSS)
        votes, reporting = (torch.full((), float(flag), device=self.device) for flag in (wants_stop, bool(means)))
        self._process_group.add_up_gradients(update.parameters, also=[loss, votes, reporting])
        self._scaler.unscale_(update.optimizer)
        self._call("after_backward", metrics, update=update.name)
        gradients = [parameter.grad for parameter in update.parameters if parameter.grad is not None]
        if not gradients and not self._has_had_gradients:
            raise UsageError(
                f"stages.{self._config.name}.model: the loss of '{update.name}' reaches none of its parameters. "
                "Compute it with the `model` that it is given, and not with a module from outside the stage."
            )
        self._has_had_gradients = True
        norm = torch.nn.utils.get_total_norm(gradients).float()
        mean_loss, grad_norm, stops, reports, *own = torch.stack(
            [loss, norm, votes, reporting, *means.values()]
        ).tolist()

        prefix = f"{update.name}/" * (len(self._updates) > 1)
        if prefix:
            metrics[prefix + LOSS] = mean_loss
        for share in self._process_group.all_gather_object(dict(zip(means, own, strict=True))) if reports else ():
            metrics |= {prefix + name: (metrics.get(prefix + name) or 0) + value for name, value in share.items()}

        lr = learning_rate(update.config, self._context.step, self._context.steps)
        outcome = _Outcome(mean_loss, grad_norm, lr, stops > 0)
        if outcome.finite and not self._looking_ahead:
            if update.config.clip and grad_norm > update.config.clip:
                torch._foreach_mul_(gradients, update.config.clip / grad_norm)
            self._shards.keep_own_gradients()
            update.step(lr)
            self._shards.exchange_weights()
        update.optimizer.zero_grad(set_to_none=True)
        return outcome

    @contextlib.contextmanager
    def _only(self, update: UpdateOptimizer) -> Iterator[None]:
        """The other updates' parameters get no gradient, so a loss needs no `detach`."""
        own = set(map(id, update.parameters)) if len(self._updates) > 1 else None
        others = [parameter for parameter in self._trained.values() if id(parameter) not in own] if own else []
        try:
            for parameter in others:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in others:
                parameter.requires_grad_(True)

    def _accumulate(self, update: UpdateOptimizer, positions: range, batch: Any) -> dict[str, Tensor]:
        """Adds to the gradients, and returns this pass's part of the step's means."""
        self._seed(positions.start, update.name)
        with autocast(self.precision, self.device):
            losses = update.loss(self._module, to_device(batch, self.device))
        parts = parts_of(losses, len(positions), self._config.batch_size, self._config.name)
        self._accelerator.backward(self._scaler.scale(parts[LOSS]))
        return {name: part.detach() for name, part in parts.items()}

    def _seed(self, *key: int | str) -> None:
        seed_global_rng(derive(self._context.cascade.seed, self._config.name, *key), self.device)

    def listeners(self, hook: str) -> list[Callback]:
        return [each for each in self._callbacks if getattr(type(each), hook) is not getattr(Callback, hook)]

    def _call(self, hook: str, metrics: dict[str, float | None], *more: Any, **about: Any) -> None:
        for number, callback in enumerate(self.listeners(hook)):
            self._seed(self._context.step, hook, number, about.get("update", ""))  # the same on every worker
            info = StepInfo(
                self._config.name, self._context.step, self._module, self._process_group.rank, metrics, **about
            )
            getattr(callback, hook)(info, *more)

    def published(self, version: Version) -> None:
        """The state is saved already, so what a callback does to the buffers and modes must not last."""
        buffers, modes = self._buffers.copies(), [(module, module.training) for module in self._module.modules()]
        self._context.step = version.step
        try:
            self._call("after_publish", {}, version, loss=version.loss)
        finally:
            self._buffers.put_back(buffers)
            for module, training in modes:
                module.training = training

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
        """Tries passes without an update, while holding back the memory that the optimizers have yet to take."""
        share, buffers = math.ceil(self._config.batch_size / self._process_group.world_size), self._buffers.copies()
        moments = 0 if self._updates[0].optimizer.state else 2 if self._config.optimizer.kind == "adamw" else 1
        reserve = moments * sum(parameter.nbytes for parameter in self._shards.own.values())
        if self.device.type == "cuda":  # a margin for fragmentation
            reserve += torch.cuda.get_device_properties(self.device).total_memory // 20
        self._context.step = self._position.step + 1

        def attempt(size: int) -> None:
            _held_back = torch.empty(reserve, dtype=torch.uint8, device=self.device)
            for update in self._updates:
                try:
                    with self._only(update):
                        for _ in range(1 if size == share else 2):  # a second pass finds the gradients in its way
                            self._accumulate(update, range(size), *loader.load(MicroBatches((range(size),))))
                finally:
                    update.optimizer.zero_grad(set_to_none=True)
                    self._buffers.put_back(buffers)

        return largest_that_fits(share, at_most or share, attempt)

    def _live_state(self) -> LiveState:
        """The whole state for the leader, and nothing for the others, who must call it too."""
        optimizer_state = self._shards.collect(
            {
                f"{update.name}/{name}/{key}": value
                for update in self._updates
                for name, parameter in self._shards.own.items()
                for key, value in update.optimizer.state.get(parameter, {}).items()
            }
        )
        optimizer_state |= {f"{u.name}//{key}": value for u in self._updates for key, value in u.group_state().items()}
        ema = self._shards.collect(self._ema.weights) if self._ema else None
        if not self._process_group.is_main:
            return {}
        weights = self._module.state_dict(keep_vars=True)
        state = {"weights": weights, "optimizer": optimizer_state}
        if ema is not None:
            averages = {id(self._parameters[name]): tensor for name, tensor in ema.items()}
            state["ema"] = {name: averages.get(id(tensor), tensor) for name, tensor in weights.items()}
        return state

    def snapshot(self, spare: Snapshot | None = None) -> Snapshot:
        """`spare` is an earlier one that is no longer needed."""
        copies = {blob: Tensors.copy_of(live, (spare or {}).get(blob)) for blob, live in self._live_state().items()}
        return {blob: replace(tensors, buffers=self._buffers.names) for blob, tensors in copies.items()}

    @property
    def can_park(self) -> bool:
        """Users' code may hold the tensors or share them with other stages, and keep more on the device."""
        return not (self._config.is_custom or self._config.callbacks)

    def park(self, snapshot: Snapshot) -> Parked:
        """For a lone worker, whose last snapshot this is."""
        self.give({})
        return Parked(self._live_state(), snapshot)

    def _restore(self, position: Position, snapshot: Snapshot) -> None:
        kept = {name: getattr(position, name) for name in Position.model_fields}
        self._position = Position(**kept | ({} if "ema" in snapshot else {"ema_updates": 0}))
        if self._ema and "ema" in snapshot:
            averages = snapshot["ema"].by_name()
            for name, tensor in self._ema.weights.items():
                tensor.copy_(averages[name])
        if position.scaler and self._scaler.is_enabled():
            self._scaler.load_state_dict(position.scaler)

        saved, updates = snapshot.get("optimizer", Tensors({})), {update.name: update for update in self._updates}
        members = {update.name: set(map(id, update.parameters)) for update in self._updates}
        for key, value in saved.values().items():
            update, _, rest = key.partition("/")
            name, _, field = rest.rpartition("/")
            if update not in updates:
                raise WeightsDoNotFit(f"Its saved state has an update '{update}', and the model has not.")
            if not name:
                updates[update].restore_group(field, value)
            # One that has been frozen since needs no state.
            if name in self._shards.own and id(self._parameters[name]) in members[update]:
                updates[update].restore(self._parameters[name], field, value)


def _finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _in_training_mode(model: nn.Module) -> nn.Module:
    """But for the frozen parts that were built in evaluation mode."""
    resting = [module for module in model.modules() if not module.training]
    model.train()
    for module in resting:
        if (parameters := list(module.parameters())) and not any(parameter.requires_grad for parameter in parameters):
            module.eval()
    return model
