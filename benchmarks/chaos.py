"""Kills drivers and workers with SIGKILL at random moments, and compares each run with an undisturbed one.

python -m benchmarks.chaos
"""

import argparse
import itertools
import os
import random
import signal
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from orchestrator import load
from tests import warm
from tests.minio import Minio
from tests.support import (
    COMMAND,
    STEP_HOOKS,
    alive,
    cascade,
    changed,
    checksums,
    tiny_config,
    train,
    wait_until,
    write_config,
    write_images,
    write_t5,
)
from workers.store import RunStore

STAGES = ("base", "sr")
STEPS_PER_JOB = 4
# A job in progress, and the one before it still uploading.
ALLOWED_LOSS = 2 * STEPS_PER_JOB
_SETUPS = ["sequential", "ray", "sharded"]  # the last is Ray with two ranks for each stage, which each save a shard
_START_UP_SECONDS = {"sequential": 7, "ray": 20}


@dataclass(frozen=True)
class Kill:
    victim: str
    moment: str
    mid_publish: bool
    """Whether it left blobs without a record."""
    lost_steps: int
    """The most that any stage had trained beyond its published step."""


@dataclass(frozen=True)
class Outcome:
    kills: list[Kill]
    identical: bool
    verified: bool


def draw_plan(rng: random.Random, backend: str, kills: int) -> list[tuple[str, str]]:
    """Whom to kill, and when."""
    victims = [rng.choice(["driver", "worker", "worker"]) if backend == "ray" else "driver" for _ in range(kills)]
    moments = {"driver": ["start-up", "training", "publish", "publish"], "worker": ["training", "publish"]}
    return [(victim, rng.choice(moments[victim])) for victim in victims]


class ChaosRun:
    def __init__(self, folder: Path, config: dict[str, Any], backend: str, rng: random.Random) -> None:
        self._folder, self._backend, self._rng = folder, backend, rng
        self._config = changed(config, defaults__steps=10**6, defaults__steps_per_job=STEPS_PER_JOB)
        self._file = write_config(folder / "cascade.yaml", self._config)
        self._store = RunStore.at(config["store"], config.get("storage_options"))
        self._trace = folder / "trace"
        self._driver: Any = None
        self._dead: set[int] = set()
        self._orphans: set[Any] = set()

    def play(self, plan: list[tuple[str, str]]) -> Outcome:
        try:
            kills = [self._kill(victim, moment) for victim, moment in plan]
            if self._driver:  # a driver must have recovered from its last worker's death by itself
                self._await_training()
                self._driver.terminate()
                assert self._driver.wait(300) == 75, (self._folder / "log").read_text()
        except AssertionError as error:
            state = f"Last steps: {self._traced()}. Published: {self._published()}. Killed: {sorted(self._dead)}."
            error.add_note(f"{state}\n{(self._folder / 'log').read_text()[-6000:]}")
            raise
        finally:
            if self._driver:
                self._driver.kill()

        ends = {f"stages__{name}__steps": step + STEPS_PER_JOB + 1 for name, step in self._published().items()}
        final = changed(self._config, **ends)
        cascade("train", write_config(self._file, final), "--backend", self._backend)
        undisturbed = self._folder / "undisturbed"
        whole = changed(final, store=undisturbed, storage_options={}, defaults__steps_per_job=10**6)
        if final["defaults"].get("shard_model"):  # only as many workers sum in the same order
            cascade("train", write_config(self._file, whole), "--backend", "ray")
        else:
            train(whole)
        identical = checksums(final["store"], final.get("storage_options")) == checksums(undisturbed)
        return Outcome(kills, identical, load(final).verify().ok)

    def _launch(self, cold: bool) -> Any:
        self._trace.write_text("")
        tracing = {"PYTHONPATH": STEP_HOOKS, "STEP_TRACE": str(self._trace)}
        with (self._folder / "log").open("a") as log:
            arguments = [COMMAND, "train", self._file, "--backend", self._backend]
            return warm.start(arguments, log, log, tracing, cold=cold)

    def _traced(self) -> dict[str, tuple[int, int]]:
        """Each stage's last step, and the process that took it. Of several ranks, that is whichever was slower."""
        return {stage: (step, pid) for stage, step, pid in self._steps_taken()}

    def _steps_taken(self) -> list[tuple[str, int, int]]:
        lines = (line.split() for line in self._trace.read_text().split("\n")[:-1])
        return [(stage, int(step), int(pid)) for stage, step, pid in lines]

    def _published(self) -> dict[str, int]:
        return {name: version.step if (version := self._store.stage(name).latest()) else 0 for name in STAGES}

    def _uncommitted(self) -> Iterator[tuple[str, Any]]:
        for name in STAGES:
            stage = self._store.stage(name)
            for blobs in stage.with_blobs()[-2:]:
                version = stage.version(blobs.number)
                if (version is None or version.id != blobs) and blobs not in self._orphans:
                    yield name, blobs

    def _await_training(self) -> None:
        """Until every stage has a living worker, and has published since the last kill."""
        before = self._published()

        def recovered() -> bool:
            traced, published = self._traced(), self._published()
            return all(s in traced and traced[s][1] not in self._dead and published[s] > before[s] for s in STAGES)

        wait_until(recovered, self._driver)

    def _kill(self, victim: str, moment: str) -> Kill:
        stage = self._rng.choice(STAGES)
        if moment == "start-up" and self._driver:
            moment = "training"
        self._driver = driver = self._driver or self._launch(cold=moment == "start-up")
        if moment == "start-up":
            time.sleep(self._rng.uniform(0, _START_UP_SECONDS[self._backend]))
        else:
            self._await_training()
            time.sleep(self._rng.uniform(0, 0.5))
        if moment == "publish":
            stage, _ = wait_until(lambda: next(self._uncommitted(), None), driver)
            time.sleep(self._rng.uniform(0, 0.02))

        assert driver.poll() is None, (self._folder / "log").read_text()
        if victim == "driver":
            family = psutil.Process(driver.pid).children(recursive=True)
            driver.kill()
            driver.wait()
            self._driver, hit = None, STAGES
        else:
            family, hit = [psutil.Process(self._traced()[stage][1])], (stage,)
            os.kill(family[0].pid, signal.SIGKILL)
            # Its stage's other ranks are restarted with it.
            self._dead |= {pid for name, _, pid in self._steps_taken() if name == stage}
        self._dead |= {process.pid for process in family}
        wait_until(lambda: not alive(family), seconds=60)

        traced, published = self._traced(), self._published()
        orphans = {blobs for name, blobs in self._uncommitted() if name in hit}
        self._orphans |= orphans
        lost = max((traced[name][0] - published[name] for name in hit if name in traced), default=0)
        return Kill(victim, moment, bool(orphans), lost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=_SETUPS, action="append")
    parser.add_argument("--store", choices=["folder", "MinIO"], action="append")
    parser.add_argument("--sequential-kills", type=int, default=36, help="for each store")
    parser.add_argument("--sharded-kills", type=int, default=10, help="for each store")
    parser.add_argument("--ray-kills", type=int, default=14, help="for each store")
    arguments = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

    passed = True
    print("| Backend | Store | Kills | Of workers | Mid-publish | Most steps lost | Bit-identical | `verify` |")
    with tempfile.TemporaryDirectory() as name, Minio(Path(name)) as minio:
        data, encoder = write_images(Path(name, "data")), write_t5(Path(name, "t5"))
        for setup, store in itertools.product(arguments.backend or _SETUPS, arguments.store or ["folder", "MinIO"]):
            folder, rng = Path(name, f"{setup}-{store}"), random.Random(f"{arguments.seed} {setup} {store}")
            backend = "sequential" if setup == "sequential" else "ray"
            folder.mkdir()
            config = changed(tiny_config(folder / "run", data, encoder), preview={"count": 1, "every": 3})
            if store == "MinIO":
                config = changed(config, store=minio.new_store(), storage_options=minio.options)
            if setup == "sharded":
                config = changed(config, defaults__devices=2, defaults__shard_model=True)
            plan = draw_plan(rng, backend, getattr(arguments, f"{setup}_kills"))
            outcome = ChaosRun(folder, config, backend, rng).play(plan)

            kills = outcome.kills
            workers, mid_publish = sum(k.victim == "worker" for k in kills), sum(k.mid_publish for k in kills)
            lost = max(kill.lost_steps for kill in kills)
            row = [setup, store, len(kills), workers, mid_publish, lost, outcome.identical, outcome.verified]
            print("|", " | ".join(map(str, row)), "|", flush=True)
            passed &= outcome.identical and outcome.verified and lost <= ALLOWED_LOSS
    raise SystemExit(0 if passed else "A run broke a guarantee.")


if __name__ == "__main__":
    main()
