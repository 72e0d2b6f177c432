"""Checks that a run which is killed and resumed ends with the same bits as one that was never interrupted.

Imports take most of a tiny run's time, so there are only two processes, and one run with a stage for each precision.
The first process trains until it is killed. The second resumes that run, and then trains another from the start.
"""

import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestrator.api.doctor.children import Child, Children, as_sentence
from orchestrator.api.doctor.results import Check, CheckFailed
from orchestrator.api.run import Run
from schemas.config.run import DeviceKind
from schemas.errors import CascadeError, RunError
from schemas.records.checkpoints import Version
from workers.store import RunStore

_STEPS_PER_JOB = 4
_STEPS_AFTER_KILL = 12  # fp16 may skip its first few, while it looks for a loss scale
_ENDLESS = 10**6
_IMAGE_SIZE = 8
_POLL_SECONDS = 0.2
_REMEDY = "Try another build of torch, or report this."


def check_resume(children: Children, device: DeviceKind, precisions: Sequence[str]) -> list[Check]:
    folder = children.new_folder()
    resumed, unbroken = (Run(RunStore.at(str(folder / name))) for name in ("resumed", "unbroken"))

    def config(run: Run, steps: int) -> dict[str, Any]:
        return _tiny_config(run.location, folder / "data", device, precisions, steps)

    try:
        _write_images(folder / "data")
        _kill_once_saved(children.start(_train, config(resumed, _ENDLESS)), resumed)
        killed_at = _latest_checkpoints(resumed)
        steps = max((version.step for version in killed_at.values()), default=0) + _STEPS_AFTER_KILL
        children.run(_train, config(resumed, steps), config(unbroken, steps))
    except (CheckFailed, CascadeError, OSError) as error:
        return [Check(name=f"resume {name}", status="failed", detail=f"{error} {_REMEDY}") for name in precisions]
    return [_compare(name, killed_at.get(name), resumed, unbroken) for name in precisions]


def _tiny_config(store: str, data: Path, device: DeviceKind, precisions: Sequence[str], steps: int) -> dict[str, Any]:
    return {
        "store": store,
        "device": device,
        "deterministic": device != "cpu",
        "data": {"path": str(data), "validation": 0},
        "text": None,
        "preview": None,
        "evaluation": None,
        "defaults": {
            "image_size": _IMAGE_SIZE,
            "upsamples": None,
            "model": {"kind": "transformer", "width": 32, "depth": 2, "head_dim": 16, "decoder_channels": 16},
            "batch_size": 4,
            "steps": steps,
            "steps_per_job": _STEPS_PER_JOB,
            "threads": 1,
            "optimizer": {"lr": 1e-3, "warmup_steps": 0, "schedule": "constant"},
        },
        "stages": [{"name": precision, "precision": precision} for precision in precisions],
    }


def _write_images(folder: Path) -> None:
    from PIL import Image

    folder.mkdir()
    rng = random.Random(0)
    for number in range(10):
        Image.frombytes("RGB", (_IMAGE_SIZE,) * 2, rng.randbytes(3 * _IMAGE_SIZE**2)).save(folder / f"{number}.png")


def _train(*configs: dict[str, Any]) -> None:
    from orchestrator.api.train import train

    for config in configs:
        try:
            train(config, backend="sequential", quiet=True)
        except RunError:
            # A stage's own failure is in the store, and the other stages have gone on.
            if not any(stage.error for stage in Run(RunStore.at(config["store"])).status()):
                raise


def _kill_once_saved(child: Child[None], run: Run) -> None:
    """Kills the process in the middle of training, once each stage has either saved a checkpoint or failed."""
    while not child.has_ended():
        if (stages := run.status()) and all(stage.step or stage.error for stage in stages):
            child.kill()
            return
        time.sleep(_POLL_SECONDS)
    child.result()


def _latest_checkpoints(run: Run) -> dict[str, Version]:
    return {version.stage: version for version in run.history()}


def _compare(precision: str, killed_at: Version | None, resumed: Run, unbroken: Run) -> Check:
    def failed(cause: str) -> Check:
        remedy = f"Use another `precision`. {_REMEDY}"
        return Check(name=f"resume {precision}", status="failed", detail=f"{cause} {remedy}")

    for stage in (*resumed.status(), *unbroken.status()):
        if stage.name == precision and stage.state != "done":
            return failed(f"Training failed: {as_sentence(stage.error or f'it ended at step {stage.step}')}")
    if killed_at is None:
        return failed("Training failed in one process, but not in the next.")
    ours, theirs = (_latest_checkpoints(run)[precision] for run in (resumed, unbroken))
    if killed_at not in resumed.history():
        return failed(f"The run did not continue from its checkpoint at step {killed_at.step}.")
    if ours.skipped_steps - killed_at.skipped_steps == ours.step - killed_at.step:
        return failed("No step after the kill had a finite loss and gradient.")
    if different := [name for name, file in ours.files.items() if file != theirs.files.get(name)]:
        return failed(f"The resumed run differs from an unbroken one at step {ours.step}, in: {', '.join(different)}.")
    detail = f"Killed, and resumed from step {killed_at.step}. At step {ours.step}, every bit equals an unbroken run's."
    return Check(name=f"resume {precision}", status="ok", detail=detail)
