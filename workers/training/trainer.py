"""One training step: forward and backward passes, all-reduce, clipping, the optimizer and the EMA."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from schemas.config.curriculum import phase_at
from schemas.config.stage import StageConfig, local_batch_size
from schemas.errors import UsageError
from schemas.jobs import StageSpec
from schemas.records.checkpoints import Position, StepMetrics, Version
from workers.checkpoint.restore import SavedState
from workers.data.batches import Batch, to_device
from workers.data.loader import MicroBatches
from workers.distributed.process_group import ProcessGroup
from workers.runtime.devices import autocast
from workers.runtime.global_rng import seed_global_rng
from workers.runtime.keyed_random import derive
from workers.stages.base import Callback, Losses, StepInfo
from workers.stages.build import make_callbacks
from workers.training.optimizer import UpdateOptimizer, learning_rate
from workers.training.state import TrainState

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class _UpdateResult:
    loss: float
    grad_norm: float
    lr: float
    stop: bool

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


class Trainer:
    """Advances a `TrainState` one step at a time, and calls the stage's callbacks."""

    def __init__(self, spec: StageSpec, group: ProcessGroup, saved: SavedState | None) -> None:
        self.config = spec.config
        self.group = group
        self.micro_batch_size = None if self.config.micro_batch_size == "auto" else self.config.micro_batch_size
        self._callbacks = make_callbacks(spec)
        self.state = TrainState(spec, group, saved)
        self.context = self.state.built.context
        self._has_buckets = spec.start.config.data.fit == "buckets"
        self._dry_run = False
        self._has_had_gradients = False

    def step(self, batches: Sequence[Any], *, wants_stop: bool = False) -> tuple[StepMetrics, bool]:
        """Takes one step on this rank's micro-batches.

        Returns the step's metrics, and whether any rank wants to stop, so that all stop at the same step.
        A step whose loss or gradient is not finite is skipped: it uses up its examples and changes no weight.
        """
        state = self.state
        step = self.begin_step()
        buffers_before = state.buffers.clone()
        metrics: Metrics = {}

        # Most stages have one update. A GAN has one for its critic and one for its generator.
        positions = list(self.micro_batches().positions)
        if self._has_buckets and isinstance(batches[0], Batch):  # the loader has split them where the shape changes
            positions = [batch.positions for batch in batches]
        micro_batches = list(zip(positions, batches, strict=True))
        due = [update for update in state.updates if step % update.every == 0]
        results = {update.name: self._update(update, micro_batches, metrics, wants_stop) for update in due}
        state.scaler.update()
        finite = all(result.finite for result in results.values())
        loss = sum(result.loss for result in results.values()) if finite else None

        applied = finite and not self._dry_run
        if applied:
            state.parallel.sync_buffers(state.buffers.tensors())
        else:  # running statistics may have absorbed a NaN
            state.buffers.restore(buffers_before)
        if not self._dry_run:
            self._call_hook("after_step", metrics, loss=loss)

        ema_updates = state.position.ema_updates
        if applied and state.ema and step % state.ema.config.every == 0:
            ema_updates += 1
            state.ema.update(ema_updates)
        state.position = self._next_position(results, ema_updates)

        first = results[due[0].name]
        grad_norm = math.hypot(*(result.grad_norm for result in results.values())) if finite else None
        recorded = {name: float(v) if v is not None and math.isfinite(v) else None for name, v in metrics.items()}
        return StepMetrics(step=step, loss=loss, grad_norm=grad_norm, lr=first.lr, metrics=recorded), first.stop

    def _update(
        self, update: UpdateOptimizer, micro_batches: list[tuple[range, Any]], metrics: Metrics, wants_stop: bool
    ) -> _UpdateResult:
        """Runs one optimizer's part of the step, and adds what its loss reports to `metrics`."""
        state, parallel = self.state, self.state.parallel

        # 1. Accumulate gradients over the micro-batches. The last backward pass also all-reduces them.
        parallel.begin_update(update.name, update.parameters)
        local_batch = local_batch_size(self.config.batch_size, self.group.world_size)
        most = None if self._has_buckets else math.ceil(local_batch / (self.micro_batch_size or local_batch))
        passes = parallel.passes(len(micro_batches), most)
        means: dict[str, Tensor] = {}
        for number, (positions, batch) in enumerate(micro_batches, start=1):
            for name, part in self.forward_backward(update, positions, batch, sync=number == passes).items():
                means[name] = means[name] + part if name in means else part
        for _ in range(len(micro_batches), passes):  # this rank has no more examples, but must join the collectives
            self.forward_backward(update, *micro_batches[-1], weight=0)

        # 2. All-reduce the loss. Two flags travel with it, which saves further collectives.
        local_loss = means.pop("loss")
        flags = [torch.full((), float(flag), device=self.group.device) for flag in (wants_stop, bool(means))]
        totals = self.group.all_reduce(torch.stack([local_loss, *flags]))
        state.scaler.unscale_(update.optimizer)
        self._call_hook("after_backward", metrics, update=update.name)
        self._check_for_gradients(update)

        # 3. Read the scalars back. This is the update's only wait for the device.
        scalars = torch.stack([*totals, parallel.grad_norm(update.parameters), *means.values()])
        loss, stop_votes, has_metrics, grad_norm, *local_metrics = scalars.tolist()
        reported = {"loss": loss} if len(state.updates) > 1 else {}
        if has_metrics:
            reported |= parallel.sum_metrics(dict(zip(means, local_metrics, strict=True)))
        prefix = f"{update.name}/" if len(state.updates) > 1 else ""
        metrics |= {prefix + name: value for name, value in reported.items()}

        # 4. Clip the gradients and step the optimizer, unless the step is skipped.
        lr = learning_rate(update.config, self.context.step, self.context.steps)
        result = _UpdateResult(loss, grad_norm, lr, stop_votes > 0)
        if result.finite and not self._dry_run:
            parallel.clip(update.parameters, grad_norm, update.config.clip)
            update.step(lr)
        update.optimizer.zero_grad(set_to_none=True)
        return result

    def forward_backward(
        self, update: UpdateOptimizer, positions: range, batch: Any, *, sync: bool = False, weight: float = 1
    ) -> dict[str, Tensor]:
        """Adds one micro-batch to the gradients, and returns its part of the whole batch's mean loss and metrics."""
        state, device = self.state, self.group.device

        def forward() -> dict[str, Tensor]:
            with autocast(state.precision, device):
                losses = update.loss(state.model, to_device(batch, device))
            return _parts_of_batch_means(losses, len(positions), self.config)

        self._seed(positions.start, update.name)
        with self._other_parameters_frozen(update):
            parts = state.parallel.forward(forward)
            state.parallel.backward(state.scaler.scale(parts["loss"] * weight), sync=sync)
        return {name: part.detach() for name, part in parts.items()}

    @contextlib.contextmanager
    def _other_parameters_frozen(self, update: UpdateOptimizer) -> Iterator[None]:
        """Keeps gradients from the other updates' parameters, so that no loss needs `detach`."""
        others = []
        if len(self.state.updates) > 1:
            own = set(map(id, update.parameters))
            others = [parameter for parameter in self.state.trainable.values() if id(parameter) not in own]
        try:
            for parameter in others:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in others:
                parameter.requires_grad_(True)

    def _check_for_gradients(self, update: UpdateOptimizer) -> None:
        if not self._has_had_gradients and all(parameter.grad is None for parameter in update.parameters):
            which = "its loss" if update.name == "main" else f"the loss of '{update.name}'"
            raise UsageError(
                f"stages.{self.config.name}.model: {which} reaches none of its parameters. "
                "Compute it with the `model` that it is given, and not with a module from outside the stage."
            )
        self._has_had_gradients = True

    def _next_position(self, results: Mapping[str, _UpdateResult], ema_updates: int) -> Position:
        before = self.state.position
        finite = all(result.finite for result in results.values())
        # An update that sits out some steps counts its own skips in a row, since those steps end the stage's count.
        streaks = {}
        for update in self.state.updates:
            streak = before.update_streaks.get(update.name, 0)
            if result := results.get(update.name):
                streak = 0 if result.finite else streak + 1
            if update.every > 1 and streak:
                streaks[update.name] = streak
        return Position(
            step=before.step + 1,
            cursor=before.cursor + self.config.batch_size,
            ema_updates=ema_updates,
            skipped_steps=before.skipped_steps + (0 if finite else 1),
            nonfinite_streak=0 if finite else before.nonfinite_streak + 1,
            update_streaks=streaks,
            scaler=self.state.scaler.state_dict() or None,
        )

    def begin_step(self) -> int:
        """Tells the stage which step is being taken, and returns its number."""
        step = self.state.built.stage.context.step = self.state.position.step + 1
        return step

    def micro_batches(self, ahead: int = 0, examples: int = 0) -> MicroBatches:
        return micro_batches_at(self.config, self.group, self.state.position, ahead, examples, self.micro_batch_size)

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[None]:
        """Steps inside the block change no weight, and are forgotten afterwards."""
        position, scaler = self.state.position, self.state.scaler.state_dict()
        self._dry_run = True
        try:
            yield
        finally:
            self._dry_run = False
            self.state.position = position
            if scaler:
                self.state.scaler.load_state_dict(scaler)

    def _seed(self, *key: int | str) -> None:
        seed_global_rng(derive(self.context.cascade.seed, self.config.name, *key), self.group.device)

    def listeners(self, hook: str) -> list[Callback]:
        """Returns those of the stage and its callbacks that override the hook."""
        everyone = [self.state.built.stage, *self._callbacks]
        return [each for each in everyone if getattr(type(each), hook) is not getattr(Callback, hook)]

    def _call_hook(self, hook: str, metrics: Metrics, *arguments: Any, **info: Any) -> None:
        for number, callback in enumerate(self.listeners(hook)):
            self._seed(self.context.step, hook, number, info.get("update", ""))  # the same on every rank
            step_info = StepInfo(
                self.config.name, self.context.step, self.state.model, self.group.rank, metrics, **info
            )
            getattr(callback, hook)(step_info, *arguments)

    def after_publish(self, version: Version) -> None:
        """Calls the hook. The state is saved already, so changes to buffers and modes are undone afterwards."""
        buffers = self.state.buffers.clone()
        modes = [(module, module.training) for module in self.state.model.modules()]
        self.context.step = version.step
        try:
            self._call_hook("after_publish", {}, version, loss=version.loss)
        finally:
            self.state.buffers.restore(buffers)
            for module, training in modes:
                module.training = training


def micro_batches_at(
    config: StageConfig, group: ProcessGroup, position: Position, ahead: int, examples: int, size: int | None
) -> MicroBatches:
    """Returns which examples this rank takes, `ahead` steps after the next one. An epoch has `examples`."""
    cursor = position.cursor + ahead * config.batch_size
    local = group.local_batch(range(cursor, cursor + config.batch_size))
    size = size or len(local)
    phase = phase_at(config.curriculum, position.step + ahead, cursor, examples)
    return MicroBatches(tuple(local[first : first + size] for first in range(0, len(local), size)), phase)


def _parts_of_batch_means(losses: Losses, examples: int, config: StageConfig) -> dict[str, Tensor]:
    """Scales a micro-batch's values so that their sum over all micro-batches and ranks is the batch's mean."""
    named = losses if isinstance(losses, Mapping) else {"loss": losses}
    if not isinstance(loss := named.get("loss"), Tensor) or not loss.requires_grad:
        found = "a tensor without a gradient" if isinstance(loss, Tensor) else f"a {type(losses).__name__}"
        raise UsageError(
            f"stages.{config.name}.model: its loss gave {found}. Return a tensor that depends on the parameters being "
            "updated, or a dict with that under 'loss'."
        )

    def part(value: Tensor | float) -> Tensor:
        values = value.float().to(loss.device) if isinstance(value, Tensor) else torch.full_like(loss.sum(), value)
        if values.numel() == examples:
            return values.sum() / config.batch_size
        return values.mean() * (examples / config.batch_size)

    return {name: part(value) for name, value in named.items()}
