"""`TrainState`: everything about a stage in training that a checkpoint must hold."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from schemas.config.stage import StageConfig
from schemas.jobs import StageSpec
from schemas.records.checkpoints import Position, Version
from workers.checkpoint.restore import SavedState
from workers.checkpoint.snapshot import Snapshot, Tensors
from workers.distributed.data_parallel import DataParallel
from workers.distributed.process_group import ProcessGroup, Values
from workers.runtime.devices import resolve_precision
from workers.runtime.global_rng import HOST
from workers.stages.build import BuiltStage, WeightsDoNotFit
from workers.stages.frozen_parameters import halve_frozen_layers
from workers.training.compile import compile_model, should_compile
from workers.training.ema import Ema, averaged_parameters
from workers.training.frozen import FrozenParameters
from workers.training.optimizer import UpdateOptimizer, check_updates

_MIN_OFFLOADED_BYTES = 1024


class TrainState:
    """A stage's model, optimizers, EMA, gradient scaler and position in training, on one rank's device.

    There is no generator state, since all randomness follows from the position.
    """

    def __init__(self, spec: StageSpec, group: ProcessGroup, saved: SavedState | None) -> None:
        config = spec.config
        # `auto` differs between GPUs with and without bf16, and all ranks need the same.
        precisions = set(group.all_gather_object(resolve_precision(config.precision, group.device)))
        self.precision = precisions.pop() if len(precisions) == 1 else "fp16"
        self.scaler = torch.amp.GradScaler(group.device.type, enabled=self.precision == "fp16")

        self.is_sharded = shards_model(config, group)
        self.parallel = _parallelism(config, group)
        self._unrounded: dict[str, Tensor] = {}
        own_names = self._build_sharded(spec, saved) if self.is_sharded else self._build(spec, saved, group.device)
        may_write = config.model.runs_user_code or config.callbacks
        changed = own_names if saved and saved.frozen else ()
        self.frozen = FrozenParameters(self.model, self.built.pretrained, changed, group if may_write else None)
        if should_compile(config, group):
            compile_model(self.built.stage, self.model)
        self.buffers = Buffers(self.model)

        self.updates = [UpdateOptimizer(each, config, self.parallel) for each in self.built.stage.updates(self.model)]
        parameters = dict(self.model.named_parameters())
        check_updates(spec.name, self.updates, parameters)
        self.trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        # A parameter's EMA is kept beside its shard or else its optimizer state. Frozen parameters have none.
        self.owned = {
            name: parameter
            for name, parameter in self.trainable.items()
            if self.is_sharded or any(update.owns(parameter) for update in self.updates)
        }
        averaged = averaged_parameters(self.built.stage, self.model, self.owned)
        self.ema = Ema(config.ema, averaged) if config.ema else None

        self.position = Position()
        self._offloaded: list[tuple[Tensor, tuple[int, ...], Tensor]] = []
        if saved:
            self._load_checkpoint(saved)

    def _build(self, spec: StageSpec, saved: SavedState | None, device: torch.device) -> set[str]:
        """Builds and loads the model. Returns the names of the weights that the checkpoint itself holds."""
        frozen = dict(saved.frozen.read("weights")) if saved and saved.frozen else {}
        own = dict(saved.read("weights")) if saved else {}
        self.built = BuiltStage(spec, Tensors.of((frozen | own).items()) if saved else None)
        unrounded = halve_frozen_layers(self.built.stage, self.built.model, self.precision, device)
        if not (saved and isinstance(saved.position, Version)):  # the first checkpoint stores all of their bits
            self._unrounded = {name: tensor for name, tensor in unrounded.items() if name not in self.built.pretrained}
        self.model = self.parallel.wrap(_in_training_mode(self.built.model), self.precision)
        return set(own)

    def _build_sharded(self, spec: StageSpec, saved: SavedState | None) -> set[str]:
        """Like `_build`, but loads a tensor at a time into the shards, which `load_state_dict` cannot."""
        self.built = BuiltStage(spec, None, will_load=saved is not None)
        self.model = self.parallel.wrap(_in_training_mode(self.built.model), self.precision)
        if saved is None:
            return set()
        targets = self.model.state_dict()
        frozen = _load_shards(spec.name, targets, saved.frozen) if saved.frozen else set()
        own = _load_shards(spec.name, targets, saved)
        if missing := targets.keys() - frozen - own - self.built.pretrained:
            raise WeightsDoNotFit(f"The weights do not fit the model of '{spec.name}': they differ in {min(missing)}.")
        self.built.pretrained -= frozen | own
        return own

    def state_dict(self, *, with_frozen: bool = False) -> dict[str, Values]:
        """Returns the live `weights`, `optimizer` and `ema` tensors that this rank saves. Every rank must call it.

        Frozen parameters are left out. `with_frozen` adds those that no pretrained model supplies.
        Optimizer state is keyed `update/parameter/field`, and that of a parameter group `update//field`.
        """
        optimizer = self.parallel.gather_state(
            {
                f"{update.name}/{name}/{field}": value
                for update in self.updates
                for name, parameter in self.owned.items()
                for field, value in update.state_of(parameter).items()
            }
        )
        optimizer |= {f"{u.name}//{field}": value for u in self.updates for field, value in u.group_state().items()}
        ema = self.parallel.gather_state(self.ema.weights) if self.ema else None
        if not self.parallel.saves_here:
            return {}
        added = self.frozen.in_a_checkpoint if with_frozen else set()
        weights = {
            name: self._unrounded.get(name, tensor) if name in added else tensor
            for name, tensor in self.model.state_dict(keep_vars=True).items()
            if name in added or name not in self.frozen.tensors
        }
        state: dict[str, Values] = {"weights": weights, "optimizer": optimizer}
        # It loads in place of the weights, so what is not averaged is saved as it is. At step 0, it is only a copy.
        if ema is not None and (self.position.step or not added):
            averages = {id(self.trainable[name]): tensor for name, tensor in ema.items()}
            state["ema"] = {name: averages.get(id(tensor), tensor) for name, tensor in weights.items()}
        return state

    def _load_checkpoint(self, saved: SavedState) -> None:
        """Restores the position, EMA, scaler and optimizers. The weights were loaded as the model was built."""
        fields = {name: getattr(saved.position, name) for name in Position.model_fields}
        self.position = Position(**fields | ({} if "ema" in saved.blobs else {"ema_updates": 0}))
        if self.ema and "ema" in saved.blobs:
            for name, value in saved.read("ema"):
                if name in self.ema.weights:
                    saved.copy_into(self.ema.weights[name], torch.as_tensor(value))
        if saved.position.scaler and self.scaler.is_enabled():
            self.scaler.load_state_dict(saved.position.scaler)
        if "optimizer" in saved.blobs:
            self._load_optimizers(saved)

    def _load_optimizers(self, saved: SavedState) -> None:
        updates = {update.name: update for update in self.updates}
        for key, value in saved.read("optimizer"):
            update, _, rest = key.partition("/")
            name, _, field = rest.rpartition("/")
            if update not in updates:
                raise WeightsDoNotFit(f"Its saved state has an update '{update}', and the model has not.")
            if not name:
                updates[update].restore_group(field, value)
            elif name in self.owned and updates[update].owns(self.owned[name]):  # it may have been frozen since
                updates[update].restore(self.owned[name], field, value, saved)

    def snapshot(self, reusable: Snapshot | None = None, *, with_frozen: bool = False) -> Snapshot:
        """Copies `state_dict` to host memory, overwriting the `reusable` snapshot if there is one."""
        self.frozen.drop_changed()
        state = self.state_dict(with_frozen=with_frozen)
        self._unrounded = {}
        return {
            blob: replace(Tensors.copy_of(values, (reusable or {}).get(blob)), buffers=self.buffers.names)
            for blob, values in state.items()
        }

    @property
    def is_offloaded(self) -> bool:
        return bool(self._offloaded)

    def offload(self, snapshot: Snapshot) -> None:
        """Frees the device's memory until `reload`. It is for a single worker, and `snapshot` must be up to date.

        The tensors stay the same objects, so the stage's next turn costs one copy, and no building or compiling.
        """
        on_device = {name: tensor for name, tensor in self.frozen.tensors.items() if tensor.device != HOST}
        for blob, values in (self.state_dict() | {"frozen": on_device}).items():
            copies = snapshot[blob].by_name() if blob in snapshot else {}
            for name, tensor in values.items():
                # A view shares its storage, which emptying the view would not free.
                if (
                    isinstance(tensor, Tensor)
                    and tensor.untyped_storage().nbytes() == tensor.nbytes >= _MIN_OFFLOADED_BYTES
                ):
                    copy = copies[name] if name in copies else tensor.detach().to(HOST)
                    self._offloaded.append((tensor, tensor.stride(), copy))
                    tensor.data = tensor.new_empty(0)  # MPS cannot resize a storage

    @torch.no_grad()
    def reload(self) -> None:
        for tensor, strides, copy in self._offloaded:
            tensor.data = tensor.new_empty_strided(copy.shape, strides).copy_(copy, non_blocking=tensor.is_cuda)
        self._offloaded = []


class Buffers:
    """A model's saved buffers, such as running statistics, which a forward pass changes without any optimizer."""

    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict().keys()
        self.names = frozenset(name for name, _ in model.named_buffers(remove_duplicate=False) if name in saved)
        paths = (name.rpartition(".") for name in sorted(self.names))
        self._owners = [(model.get_submodule(owner), name) for owner, _, name in paths]

    def tensors(self) -> list[Tensor]:
        # They are looked up each time, since a module may replace its buffer rather than write into it.
        return [getattr(module, name).detach() for module, name in self._owners]

    def clone(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self.tensors()]

    def restore(self, clones: list[Tensor]) -> None:
        for buffer, clone in zip(self.tensors(), clones, strict=True):
            buffer.copy_(clone)


def shards_model(config: StageConfig, group: ProcessGroup) -> bool:
    return config.shard_model and group.world_size > 1


def _parallelism(config: StageConfig, group: ProcessGroup) -> DataParallel:
    if not shards_model(config, group):
        return DataParallel(group, config)
    from workers.distributed.fsdp import FullyShardedDataParallel  # it takes a second to import

    return FullyShardedDataParallel(group, config)


def _load_shards(stage: str, targets: dict[str, Tensor], saved: SavedState) -> set[str]:
    """Returns the names that it has loaded."""
    fits = {}
    for name, value in saved.read("weights"):
        fits[name] = name in targets and saved.copy_into(targets[name], torch.as_tensor(value))
    if misfits := [name for name in fits if not fits[name]]:
        raise WeightsDoNotFit(f"The weights do not fit the model of '{stage}': they differ in {misfits[0]}.")
    return set(fits)


def _in_training_mode(model: nn.Module) -> nn.Module:
    """Calls `train()`, except on frozen submodules that were built in evaluation mode."""
    in_eval_mode = [module for module in model.modules() if not module.training]
    model.train()
    for module in in_eval_mode:
        if (parameters := list(module.parameters())) and not any(parameter.requires_grad for parameter in parameters):
            module.eval()
    return model
