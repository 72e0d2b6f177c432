"""Describes what a stage's model costs, and estimates from that the memory that each of its workers needs."""

from dataclasses import dataclass

from schemas.config.stage import StageConfig

# The rest of a GPU's memory goes to the CUDA context, to libraries' workspaces and to fragmentation.
USABLE_MEMORY = 0.85
MIXED_ACTIVATION_RATIO = 0.75  # in mixed precision, about half of the activations stay in fp32
# A sharded model gathers the weights of the block that runs and of the next, and holds one block's whole gradients.
_GATHERED_BLOCKS = 3


@dataclass(frozen=True)
class Footprint:
    """The sizes of a model and of its training state, in bytes unless said otherwise, and the work of one example."""

    parameters: int
    """The number of parameters, frozen ones included."""
    weights: int
    gradients: int
    optimizer: int
    ema: int
    largest_block: int = 0
    frozen: int = 0
    """The part of `weights` that is not trained."""
    flops: int | None = None
    """The FLOPs of one example's forward pass. This and the fields below are None if tracing failed."""
    operations: int | None = None
    """The number of tensor operations in a forward pass, whatever its batch size."""
    activations: int | None = None
    """The most that one example holds at any moment of the forward and backward passes, in fp32."""

    @property
    def checkpoint(self) -> int:
        return self.weights - self.frozen + self.optimizer + self.ema

    def state_memory(self, workers: int, *, shard_optimizer: bool, shard_model: bool) -> int:
        """Returns the bytes of weights, gradients, optimizer state and EMA on each worker."""
        model, rest = self.weights + self.gradients, self.optimizer + self.ema
        if shard_model and workers > 1:
            return (model + rest) // workers + min(_GATHERED_BLOCKS * self.largest_block, model)
        return model + rest // (workers if shard_optimizer else 1)

    def memory(self, stage: StageConfig, workers: int, micro_batch_size: int, *, on_cuda: bool) -> int:
        """Returns the bytes of all the tensors on each worker, at the peak of a step."""
        state = self.state_memory(workers, shard_optimizer=stage.shard_optimizer, shard_model=stage.shard_model)
        is_sharded = stage.shard_model and workers > 1
        if is_sharded and stage.optimizer.kind != "adamw":
            state += 2 * self.gradients // workers  # these work on whole tensors, so each has an owner with a copy
        activations = (self.activations or 0) * micro_batch_size
        if stage.precision == "fp32" or (stage.precision == "auto" and not on_cuda):
            return state + activations
        # Autocast keeps a 16-bit copy of the weights for the backward pass, unless they are gathered in 16 bits.
        copy = 0 if is_sharded else self.weights // 2
        if stage.lora and on_cuda and not is_sharded:  # the frozen weights exist only in 16 bits
            copy -= self.frozen
        return state + copy + int(activations * MIXED_ACTIVATION_RATIO)

    def min_workers(self, stage: StageConfig, gpu_memory: int) -> int | None:
        """Returns the fewest GPUs on which the stage fits with micro-batches of one example, or None if none do."""
        sizes = range(1, stage.batch_size + 1)
        return next((n for n in sizes if self.memory(stage, n, 1, on_cuda=True) <= USABLE_MEMORY * gpu_memory), None)
