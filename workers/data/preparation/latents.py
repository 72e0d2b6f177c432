"""Runs the tasks that encode the prepared images of a latent stage, so that training needs no autoencoder."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from schemas.jobs import WorkerConfig
from schemas.records.prepared import LatentShards, Piece
from schemas.records.run import digest
from workers.data.pixels import decode_pixels
from workers.data.preparation.context import PreparationContext
from workers.data.preparation.executor import TaskContext, ordered_map
from workers.data.preparation.requirements import LatentUse, SourceRequirement
from workers.data.preparation.text import PartState
from workers.data.shards import CellWriter, ShardReader
from workers.io.credentials import adopt_credentials
from workers.store.prepared import PreparedStore


class LatentTask(NamedTuple):
    worker_config: WorkerConfig
    piece: Piece
    use: LatentUse


def encode_piece(task: LatentTask, task_context: TaskContext) -> LatentShards:
    """Stores the means and standard deviations of each image's latents, in half precision."""
    import torch

    from workers.data.batches import to_unit_range
    from workers.encoders.autoencoder import Autoencoder

    adopt_credentials(task.worker_config.credentials)
    store = PreparedStore.of(task.worker_config)
    reader, framing = ShardReader(store), task.use.framing
    autoencoder = Autoencoder(task.use.autoencoder)
    writer = CellWriter(store, task.use.cell_bytes)
    sizes = reader.table(task.piece.index).select(["width", "height"]).to_pylist()
    cells = (cell for shard in task.piece.images[framing.name] for cell in reader.cells(shard))
    for size, cell in zip(sizes, cells, strict=True):
        task_context.check()
        if cell:
            pixels = torch.from_numpy(decode_pixels(cell, framing.shape_of(**size), 3).copy())
            images = to_unit_range(pixels[None].to(task_context.device))
            cell = autoencoder.moments(images.flip(3) if task.use.flipped else images).half().cpu().numpy().tobytes()
        writer.add(cell)
    return LatentShards(cells=writer.finish())


def add_latents(parts: Sequence[PartState], needs: Sequence[SourceRequirement], context: PreparationContext) -> None:
    """Sets the `latents` of every piece that a latent stage uses."""
    wanted = [
        (part, number, use)
        for part, need in zip(parts, needs, strict=True)
        for use in need.latents.values()
        for number in range(len(part.pieces))
    ]
    if not wanted:
        return
    total = sum(part.pieces[number].index.rows for part, number, _ in wanted)
    done = 0
    executor, _ = context.executors.for_networks(total)

    def work(task: LatentTask) -> LatentShards:
        key = digest(["latents", task.use.name, [shard.sha256 for shard in task.piece.images[task.use.framing.name]]])
        found = context.result(key, LatentShards)
        return found or context.store.add_result(key, executor.call(encode_piece, task), replace=context.repair)

    tasks = [LatentTask(context.worker_config, part.pieces[number], use) for part, number, use in wanted]
    with contextlib.closing(executor):
        results = ordered_map(work, tasks, executor.size, lambda: context.report("latents", done, total))
        for (part, number, use), result in zip(wanted, results, strict=True):
            piece = part.pieces[number]
            part.pieces[number] = piece.model_copy(update={"latents": piece.latents | {use.name: result.cells}})
            done += piece.index.rows
