"""Writes the records of a long run, without its weights or the time that it would take."""

import io

import numpy as np
from PIL import Image

from schemas.records.checkpoints import Position, StepMetrics, VersionId, WorkerInfo
from schemas.records.previews import Preview
from schemas.records.scores import Evaluation, Score
from tests.support import changed, make_start
from workers.checkpoint.metadata import checkpoint_metadata
from workers.sampling.grid import draw_grid
from workers.store import RunStore


def write_long_run(url, config, rounds, steps_per_job):
    """Returns the run's store. Its previews are noise, which compresses worst."""
    store, rng, picture = RunStore.at(url), np.random.default_rng(0), io.BytesIO()
    noise = [Image.fromarray(rng.integers(0, 256, (128, 128, 3), np.uint8)) for _ in range(32)]
    grid = draw_grid([f"a bird number {number}" for number in range(4)], {"base": noise[:16], "sr": noise[16:]})
    grid.picture.save(picture, "PNG")
    store.create()
    lengths = {"defaults__steps": rounds * steps_per_job, "defaults__steps_per_job": steps_per_job}
    start = store.add_start(make_start(changed(config, evaluation={"every": 1}, **lengths)))
    latest = dict.fromkeys(start.plans)
    for round_ in range(1, rounds + 1):
        step, now, identity = round_ * steps_per_job, round_ * 600, VersionId(number=round_, nonce="0")
        for gpu, name in enumerate(latest):
            steps = range(step - steps_per_job + 1, step + 1)
            metrics = [StepMetrics(step=s, loss=s**-0.2 * rng.uniform(0.9, 1.1), grad_norm=1, lr=1e-4) for s in steps]
            workers = [WorkerInfo(host="node", pid=round_ // 300, gpu_ids=[gpu])]
            job = {"precision": "bf16", "micro_batch_size": None, "train_seconds": 570, "workers": workers}
            draft = checkpoint_metadata(
                start, name, identity, latest[name], Position(step=step), metrics, started=now - 580, **job
            )
            latest[name] = store.stage(name).publish(draft.model_copy(update={"finished": now}), {}, metrics)
            scores = [
                Score(name=score, data="validation", value=step**-0.2 * factor, count=512)
                for score, factor in (("validation_loss", 0.9), ("loss_at_0-199", 0.5), ("loss_at_800-999", 2))
            ]
            about = {"stage": name, "version": identity, "step": step, "kind": "validation", "start": 1}
            store.stage(name).add_evaluation(
                Evaluation(scores=scores, started=now, finished=now + 10, workers=workers, **about)
            )
        shown = {"versions": dict.fromkeys(latest, identity), "steps": dict.fromkeys(latest, step)}
        store.add_preview(Preview(round=round_, prompts=["a bird"], rows=grid.rows, **shown), picture.getvalue())
    return store
