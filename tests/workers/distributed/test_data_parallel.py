"""Three real ranks over gloo, without Ray. They start once, and play every scene."""

import multiprocessing
import os
import shutil

import pytest
import torch

from schemas.config.code import Code
from schemas.events import GroupBroken, JobEnded, Notice
from schemas.jobs import TrainJob, WorkerConfig
from tests.support import base_only, changed, checksums, make_start, tiny_config, train, versions_of
from workers.distributed.process_group import ProcessGroup
from workers.runtime.failures import CollectiveError, machine_fault
from workers.store import RunStore
from workers.training.trainer import Trainer
from workers.worker import forwarding_messages, serve

RANKS = 3
RECIPES = {
    "adamw": {},
    "adafactor": {"optimizer": {"kind": "adafactor", "lr": 1e-3, "warmup_steps": 0}, "ema": None},
    "muon": {"optimizer": {"kind": "muon", "warmup_steps": 0}},
    "fp16": {"precision": "fp16", "micro_batch_size": 1},
}


class Script:
    """A link that gives these jobs, and keeps what it hears."""

    def __init__(self, jobs):
        self.jobs, self.heard = list(jobs), []

    def next_job(self):
        return self.jobs.pop(0) if self.jobs else None

    def emit(self, event):
        self.heard.append(event)

    def stop_requested(self):
        return False


def _play(rank, folder, config, dataset, results):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", (folder / "meet").as_uri(), rank=rank, world_size=RANKS)
    process_group, step, seen = ProcessGroup("cpu", rank, RANKS), Trainer.step, {}

    def run(name, to_steps, before_step=lambda trainer, batches: None, **settings):
        def watched(trainer, batches, **options):
            before_step(trainer, batches)
            outcome = step(trainer, batches, **options)
            weights = torch.cat([parameter.detach().flatten() for parameter in trainer.state.model.parameters()])
            seen[name] = {
                "weights": weights.tolist(),
                "states": len(trainer.state.updates[0].optimizer.state),
                "heard": link.heard,
            }
            return outcome

        start = make_start(config | {"defaults": config["defaults"] | settings}).model_copy(update={"dataset": dataset})
        link = Script(
            TrainJob(start=start, code=Code(), stage="base", to_step=to, resumed_version=99) for to in to_steps
        )
        Trainer.step = watched
        worker_config = WorkerConfig(store=str(folder / name), storage_options={}, retry_for=1, device="cpu")
        with forwarding_messages(link, process_group):
            serve(worker_config, process_group, link)

    for name, recipe in RECIPES.items():
        run(f"{name}-whole", [4], **recipe)
        for to_step in (2, 4):
            run(f"{name}-sharded", [to_step], shard_optimizer=True, **recipe)

    def poison(trainer, _):
        if rank == 1 and trainer.state.position.step == 1:
            hook = trainer.state.trainable["conv_out.bias"].register_hook(
                lambda grad: hook.remove() or grad * torch.nan
            )

    def drift(trainer, _):
        if rank == 2 and trainer.state.position.step == 1:
            trainer.state.trainable["conv_out.bias"].data += 1e-6

    def die(trainer, _):
        if rank == 1 and trainer.state.position.step == 1:
            results.put((rank, seen))
            results.close()
            results.join_thread()
            os._exit(1)

    run("nan", [3], poison, shard_optimizer=True)
    run("drift", [2, 3], drift)
    with pytest.raises(CollectiveError):
        run("death", [3], die)
    results.put((rank, seen))


@pytest.fixture(scope="module")
def played(tmp_path_factory, data):
    """The folder of the scenes' stores, and what each rank saw in each."""
    folder = tmp_path_factory.mktemp("ranks")
    config = base_only(tiny_config(folder / "template", data))
    train(changed(config, defaults__steps=1))
    for name in [*(f"{recipe}-{kind}" for recipe in RECIPES for kind in ("whole", "sharded")), "nan", "drift", "death"]:
        shutil.copytree(folder / "template", folder / name, ignore=shutil.ignore_patterns("stages"))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["workers.stages.diffusion", "workers.training.trainer"])  # once for all ranks
    results, dataset = context.Queue(), RunStore.at(config["store"]).latest_start().dataset
    for rank in range(RANKS):
        context.Process(target=_play, args=(rank, folder, config, dataset, results), daemon=True).start()
    seen = dict(results.get(timeout=240) for _ in range(RANKS))
    return folder, [seen[rank] for rank in range(RANKS)]


def identical(ranks, scene):
    return all(seen[scene]["weights"] == ranks[0][scene]["weights"] for seen in ranks)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_sharded_optimizer_resumes_to_the_same_files_with_each_state_held_once(played, recipe):
    folder, ranks = played
    assert checksums(folder / f"{recipe}-sharded") == checksums(folder / f"{recipe}-whole")
    assert identical(ranks, f"{recipe}-sharded")
    assert identical(ranks, f"{recipe}-whole")
    held = [seen[f"{recipe}-sharded"]["states"] for seen in ranks]
    assert sum(held) == ranks[0][f"{recipe}-whole"]["states"]
    assert min(held) > 0


def test_a_nan_on_one_rank_is_skipped_on_all(played):
    folder, ranks = played
    assert identical(ranks, "nan")
    assert [(version.step, version.skipped_steps) for version in versions_of(folder / "nan", "base")] == [(3, 1)]


def test_ranks_that_have_drifted_apart_are_noticed_and_brought_together(played):
    _, ranks = played
    notices = [event.text for event in ranks[0]["drift"]["heard"] if isinstance(event, Notice)]
    assert [text.partition(",")[0] for text in notices] == ["base: its workers' weights differ at step 2"]
    assert identical(ranks, "drift")


def test_the_survivors_of_a_death_do_not_blame_the_job(played):
    _, ranks = played
    for heard in (ranks[0]["death"]["heard"], ranks[2]["death"]["heard"]):
        assert isinstance(heard[-1], GroupBroken)
        assert not any(isinstance(event, JobEnded) for event in heard)


def test_a_failing_gpu_is_worth_a_retry_and_a_bug_is_not():
    assert machine_fault(RuntimeError("CUDA error: uncorrectable ECC error encountered\nmore")).startswith(
        "a GPU failed"
    )
    for text in ("CUDA error: device-side assert triggered", "CUDA error: out of memory", "shapes do not match"):
        assert machine_fault(RuntimeError(text)) is None
