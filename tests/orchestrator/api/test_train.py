import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image

import orchestrator
from orchestrator import UsageError
from orchestrator.backends import Resources
from orchestrator.scheduler import Pool
from orchestrator.startup.preflight import Preflight
from schemas.config.loading import load_config
from tests.support import base_only, changed, checksums, files_of, train, versions_of, write_images
from workers import worker
from workers.store import RunStore


def previews(store):
    return [json.loads(path.read_text()) for path in sorted(Path(store).glob("previews/round-*.json"))]


def test_stages_take_turns_and_each_round_has_a_preview(trained):
    versions = sorted(orchestrator.load(trained).history(), key=lambda version: version.started)
    assert [(version.stage, version.step) for version in versions] == [
        ("base", 10),
        ("sr", 10),
        ("base", 20),
        ("sr", 20),
    ]
    assert [(p["round"], p["steps"]) for p in previews(trained["store"])] == [
        (1, {"base": 10, "sr": 10}),
        (2, {"base": 20, "sr": 20}),
    ]
    first, second = (Image.open(path) for path in sorted(Path(trained["store"]).glob("previews/round-*.png")))
    assert first.size == second.size
    assert first.tobytes() != second.tobytes()


def test_the_loss_falls(trained):
    last, first = versions_of(trained["store"], "base")
    assert last.loss < first.loss


def test_a_run_holds_nothing_that_opening_it_could_execute(trained):
    written_only = ("tensorboard", "report.html")
    files = [path.relative_to(trained["store"]) for path in files_of(trained["store"])]
    suffixes = {path.suffix for path in files if path.parts[0] not in written_only}
    assert suffixes == {".json", ".jsonl", ".safetensors", ".arrow", ".png", ".log"}


def test_stages_trained_apart_without_previews_equal_those_trained_together(config, trained):
    train(config, stages=["sr"])
    assert [(s.step, s.state) for s in orchestrator.load(config).status()] == [(0, "waiting"), (20, "done")]
    train(config, stages=["base"])
    assert checksums(config["store"]) == checksums(trained["store"])


def test_a_moved_project_resumes_and_shows_what_changed(trained, data, encoder, tmp_path, capsys):
    for name, folder in (("run", trained["store"]), ("data", data), ("t5", encoder)):
        shutil.copytree(folder, tmp_path / name)
    moved = changed(trained, store=tmp_path / "run", data__path=tmp_path / "data", text__encoder=tmp_path / "t5")
    moved["stages"].append({"name": "big", "image_size": 32, "steps": 1})
    run = orchestrator.train(changed(moved, stages__base__steps=22, stages__base__ema=None), backend="sequential")
    assert [stage.step for stage in run.status()] == [22, 20, 1]
    said = capsys.readouterr().out
    for change in ("stages.base.steps 20 -> 22", "stage 'big' added", "stages.base.ema turned off"):
        assert f"Changed: {change}" in said
    assert run.sample("a red dot")[0].size == (32, 32)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"stages__sr__image_size": 32}, "stages.sr.image_size"),
        ({"stages__base__model": {"dims": [16, 16]}}, "stages.base.model.dims"),
        ({"stages__base__optimizer": {"kind": "adafactor"}}, "stages.base.optimizer.kind"),
        ({"data__channels": 1}, "data.channels"),
        ({"text": None}, "text.encoder"),
    ],
)
def test_a_change_that_the_weights_cannot_take_leaves_the_run_untouched(trained, overrides, key):
    before = files_of(trained["store"])
    with pytest.raises(UsageError, match=rf"^{key}: .*Put the old value back"):
        train(changed(trained, **overrides))
    assert files_of(trained["store"]) == before


def test_an_unconditional_grey_run_in_epochs_on_an_object_store(config, tmp_path):
    folder = write_images(tmp_path / "bare", count=12, captions=False)
    config = changed(config, store=f"memory:/{tmp_path}", text=None, preview={"count": 2}, data__path=folder)
    run = train(changed(config, data__channels=1), overrides={"defaults.epochs": 2, "defaults.epochs_per_job": 1})
    assert [version.step for version in run.history()] == [3, 5, 3, 5]
    assert [(image.mode, image.size) for image in run.sample(n=2)] == [("L", (16, 16))] * 2
    with pytest.raises(UsageError, match="takes no prompt"):
        run.sample("a cat")


def test_data_are_prepared_again_only_when_they_change(config, data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    for steps in (1, 2, 3):
        if steps == 3:
            (folder / "000.txt").write_text("a blue dot")
        train(base_only(config, data__path=folder, defaults__steps=steps))
    first, second, third = (RunStore.at(config["store"]).start(number).dataset for number in (1, 2, 3))
    assert first == second != third


def test_a_failed_preview_does_not_stop_training_and_is_made_up_for(config, monkeypatch, capsys):
    config = base_only(config, defaults__steps=4, defaults__steps_per_job=2, preview={"count": 1})
    with monkeypatch.context() as patch:
        patch.setattr(worker.PreviewMaker, "draw_round", lambda *_: 1 / 0)
        assert train(config).status()[0].state == "done"
    assert "The preview of round 1 failed" in capsys.readouterr().err
    train(config)
    assert [preview["round"] for preview in previews(config["store"])] == [2]


def test_the_sequential_backend_says_that_it_uses_one_device(config, capsys):
    train(base_only(config, defaults__steps=1, defaults__devices=2))
    assert "asks for 2 devices, but the sequential backend uses one" in capsys.readouterr().err


def test_training_leaves_the_callers_process_as_it_was(config):
    def state():
        return torch.get_num_threads(), torch.get_rng_state().tolist(), signal.getsignal(signal.SIGINT)

    before = state()
    train(base_only(config, defaults__steps=1, text=None))
    assert state() == before


def test_unreadable_data_are_a_usage_error(config, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/a.jpg").write_text("<html>")
    with pytest.raises(UsageError, match=r"not an image \(1, such as a\.jpg\)"):
        train(changed(config, text=None, data__path=tmp_path / "broken"))


def test_a_finished_stage_is_given_no_devices(trained):
    preflight = Preflight(load_config(changed(trained, stages__sr__steps=21)), None)
    run_plan = preflight.plan_run(
        {"base": 24, "sr": 24}, Resources("cpu", "GPU", 3, 6, 6, True, local=True), [Pool("all", 3)]
    )
    assert [phase.workers for phase in run_plan.phases] == [{"sr": 3}]
