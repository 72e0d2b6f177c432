"""No command replaces what it did not write, or feeds a run its own pictures."""

import json
import shutil

import pytest
from PIL import Image

from orchestrator import UsageError, load, prepare
from orchestrator.cli.commands import app
from tests.support import base_only, cascade, changed, files_of, train, write_config, write_images
from tests.toys import toy_config
from workers.sampling.sample import LoadedStage

pytestmark = pytest.mark.filterwarnings("ignore:The stock pipelines")


@pytest.mark.parametrize(
    ("name", "format"),
    [("base.safetensors", "safetensors"), ("sr.json", "safetensors"), ("sr/model_index.json", "diffusers")],
)
def test_an_export_replaces_a_foreign_file_only_with_force(trained, tmp_path, name, format):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match="force=True"):
        load(trained).export(tmp_path, format=format)
    assert files_of(tmp_path) == {tmp_path / name: b"mine"}

    cascade("export", trained["store"], "--out", tmp_path, "--format", format, "--force")
    assert (tmp_path / name).read_bytes() != b"mine"


def test_an_export_replaces_its_own_unless_that_was_edited_or_is_of_another_run(trained, evaluated, tmp_path):
    load(trained).export(tmp_path)
    first = files_of(tmp_path)
    with pytest.raises(UsageError, match=r"base\.safetensors exists"):
        load(evaluated).export(tmp_path)
    load(trained).export(tmp_path, at=10)
    assert files_of(tmp_path) != first

    (tmp_path / "sr.json").write_text("{}")
    with pytest.raises(UsageError, match=r"sr\.json exists"):
        load(trained).export(tmp_path)


@pytest.mark.parametrize("format", ["safetensors", "diffusers"])
def test_init_from_an_export_gets_the_check_that_a_store_gets(trained, config, tmp_path, capsys, format):
    load(trained).export(tmp_path / "out", format=format)
    config = base_only(config, defaults__steps=1, defaults__init_from=tmp_path / "out")
    train(config)
    assert "init_from" not in capsys.readouterr().err
    train(changed(config, store=tmp_path / "other", defaults__diffusion={"prediction": "epsilon"}))
    assert (
        "another text encoder or `diffusion` (objective: ddpm, prediction: v, schedule: cosine)"
        in capsys.readouterr().err
    )


@pytest.fixture
def project(trained, data, tmp_path):
    """Returns the finished run's config, with a copy of its data."""
    write_images(shutil.copytree(data, tmp_path / "data") / "more", count=2)
    return write_config(tmp_path / "cascade.yaml", changed(trained, data__path=tmp_path / "data"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sample", "--out=data"], "lies in the run's data"),
        (["sample", "--out=data/more"], "lies in the run's data"),
        (["sample", "--out=out", "--grid=data/grid.png", "--force"], "lies in the run's data"),
        (["data", "--sheet=data/sheet.png"], "lies in the run's data"),
        (["sample", "--out=mine"], "is not a list of earlier samples"),
        (["sample", "--out=photos"], "holds pictures that are no samples"),
        (["sample", "--out=out", "--grid=mine/photo.png"], "--force"),
        (["data", "--sheet=mine/photo.png"], "--force"),
        (["report", "--out=cascade.yaml"], "--force"),
    ],
)
def test_the_users_files_and_data_are_left_as_they_are(project, tmp_path, arguments, message):
    write_images(tmp_path / "photos", count=1)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/metadata.jsonl").write_text('{"file_name": "photo.png", "text": "mine"}\n')
    Image.new("RGB", (8, 8)).save(tmp_path / "mine/photo.png")
    before = files_of(tmp_path)
    assert message in cascade(arguments[0], project, *arguments[1:], cwd=tmp_path, expect=2).stderr
    assert files_of(tmp_path) == before


def test_a_command_replaces_its_own_files_and_a_new_folder_in_the_data_is_not_read(project, tmp_path):
    for _ in range(2):
        cascade("sample", project, "a dot", "--out=data/new", "--grid=data/new/grid.png", cwd=tmp_path)
        cascade("report", project, "--out=page.html", cwd=tmp_path)
        found = json.loads(cascade("data", project, "--sheet=sheet.png", "--json", cwd=tmp_path).stdout)
    assert (found["examples"], found["skipped"], len(list(tmp_path.glob("data/new/*.png")))) == (26, [], 3)


def test_a_dump_that_was_edited_is_not_replaced(project, tmp_path):
    cascade("data", project, "--dump=dump", cwd=tmp_path)
    (tmp_path / "dump/metadata.jsonl").write_text("corrected")
    assert "has been edited" in cascade("data", project, "--dump=dump", cwd=tmp_path, expect=2).stderr
    assert (tmp_path / "dump/metadata.jsonl").read_text() == "corrected"


def test_prepared_data_stay_out_of_a_data_folder_of_the_users(config, tmp_path):
    before = files_of(write_images(tmp_path / "place/data"))
    with pytest.raises(UsageError, match=r"data\.prepared: .* is not prepared data"):
        prepare(changed(config, data__prepared=tmp_path / "place"), quiet=True)
    assert files_of(tmp_path / "place") == before


def test_samples_are_written_as_they_are_drawn_and_a_grid_takes_the_first(tmp_path, monkeypatch):
    file = write_config(tmp_path / "cascade.yaml", toy_config(tmp_path / "run"))
    train(file)
    said = cascade(
        "sample", file, "a", "b", "-n", 500, "--out", tmp_path / "all", "--grid", tmp_path / "grid.png"
    ).stdout
    assert "with the first 128 of each prompt" in said
    rows = [json.loads(line) for line in (tmp_path / "all/metadata.jsonl").read_text().splitlines()]
    assert [row["text"] for row in rows] == ["a"] * 500 + ["b"] * 500
    assert len({row["noise_seeds"]["base"] for row in rows}) == len(list(tmp_path.glob("all/*.png"))) == 1000

    on_disk, sample = [], LoadedStage.sample

    def draw(*arguments, **options):
        on_disk.append(len(list(tmp_path.glob("out/*.png"))))
        return sample(*arguments, **options)

    monkeypatch.setattr(LoadedStage, "sample", draw)
    app(["sample", str(file), "-n", "150", "--out", str(tmp_path / "out")], standalone_mode=False)
    assert on_disk == [0, 64, 128]


def test_guidance_that_changes_nothing_is_pointed_out(config):
    run = train(base_only(config, defaults__steps=1, text=None))
    with pytest.warns(UserWarning, match="The guidance changes nothing"):
        run.sample(guidance=5)
