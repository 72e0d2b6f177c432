"""How FSDP divides a model: into blocks that it gathers one at a time, and each parameter into rows for the ranks."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from schemas.config.model_base import ModelConfig

# A block with more than this fraction of the parameters is divided further, if it has blocks of its own.
_MAX_BLOCK_FRACTION = 1 / 16


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")  # importing `DTensor` itself would slow every start


def local_shard(tensor: Any) -> Tensor:
    """Returns a view of this rank's rows, or the tensor itself if it is not sharded."""
    local: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return local


def rows_of_rank(whole: Tensor, rank: int, world_size: int) -> Tensor:
    """Returns a view of the rows that FSDP gives to a rank. The last ranks may get fewer, or none."""
    rows = -(-len(whole) // world_size)
    return whole[rank * rows : (rank + 1) * rows]


def blocks_of(model: nn.Module, config: ModelConfig) -> list[nn.Module]:
    """Returns the modules to gather one at a time, inner ones first: the members of `ModuleList`s and `Sequential`s."""
    if config.library:  # the other trainers' models decide at random whether to run twice, so ranks would differ
        return []

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    def size(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters())

    def search(module: nn.Module, in_block: bool) -> Iterator[nn.Module]:
        for child in module.children():
            is_member = isinstance(module, nn.ModuleList | nn.Sequential)
            is_callable = type(child).forward is not nn.Module.forward
            is_tied = any(count < all_uses[key] for key, count in uses(child).items())
            # A single layer stays with the block around it, which may be compiled as a whole.
            is_inner_layer = in_block and not list(child.children())
            is_block = is_member and is_callable and size(child) > 0 and not (is_tied or is_inner_layer)
            if not is_block or size(child) > limit:
                yield from search(child, in_block or is_block)
            if is_block:
                yield child

    all_uses = uses(model)
    limit = size(model) * _MAX_BLOCK_FRACTION
    return list(search(model, False))


def gathered_bytes(model: nn.Module, blocks: list[nn.Module]) -> list[int]:
    """Returns the bytes that each block gathers, without those of blocks inside it, and last those of the rest."""
    left = set(model.parameters())
    sizes = []
    for block in [*blocks, model]:
        sizes.append(sum(parameter.nbytes for parameter in block.parameters() if parameter in left))
        left -= set(block.parameters())
    return sizes
