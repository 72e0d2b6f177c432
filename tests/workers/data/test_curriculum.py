import shutil
from pathlib import Path

import pytest
from torch import nn

from orchestrator import Stage, UsageError
from tests.support import base_only, changed, checksums, train, versions_of
from tests.toys import notes, toy_config
from workers.data.prepared_data import PreparedPart

LOW, ODD = {"number": {"max": 5}}, {"parity": {"one_of": ["odd"]}, "number": {"min": 8}}


@pytest.mark.parametrize("starts", [({"from_step": 2}, {"from_step": 4}), ({"from_epoch": 0.6}, {"from_epoch": 1.2})])
def test_each_phase_iterates_over_its_examples_across_a_resume(tmp_path, starts):
    curriculum, log = [starts[0] | {"where": LOW}, starts[1] | {"where": ODD}], tmp_path / "log"
    config = toy_config(tmp_path / "parts", steps=6, curriculum=curriculum)
    for steps in (3, 6):
        train(changed(config, defaults__steps=steps, defaults__model__options={"log": log}))
    batches = [sorted(line["numbers"]) for line in notes(log)]
    assert len({*batches[0], *batches[1]}) == 12
    assert batches[2:] == [[0, 1, 2, 3, 4, 5]] * 2 + [[9, 11, 13, 15, 17, 19]] * 2
    train(changed(config, store=tmp_path / "whole"))
    assert checksums(tmp_path / "parts") == checksums(tmp_path / "whole")


def test_a_phase_keeps_its_step_when_the_batch_has_changed(tmp_path):
    config = toy_config(tmp_path / "run", steps=2, curriculum=[{"from_step": 3, "where": LOW}])
    train(changed(config, defaults__batch_size=40))
    train(
        changed(config, defaults__steps=4, defaults__batch_size=12, defaults__model__options={"log": tmp_path / "log"})
    )
    assert [max(line["numbers"]) <= 5 for line in notes(tmp_path / "log")] == [False, True]


@pytest.fixture
def scored(config, data, tmp_path):
    """Returns a config whose data have a `score` column. It comes from a CSV file, so its numbers are text."""
    folder = shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("*.txt"))
    rows = [f"{number:03d}.png,a red dot,{number / 2 if number else ''}\n" for number in range(24)]
    (folder / "metadata.csv").write_text("file_name,text,score\n" + "".join(rows))
    return base_only(config, data__path=folder, defaults__steps=4)


def test_prepared_data_are_filtered_once_by_their_columns(scored, monkeypatch):
    seen, reads, all_columns = [], [], PreparedPart.all_columns
    monkeypatch.setattr(PreparedPart, "all_columns", lambda part: reads.append(1) or all_columns(part))

    class RecordingStage(Stage):
        def build(self):
            return nn.Linear(8, 1)

        def loss(self, model, batch):
            seen.append(sorted(float(columns["score"]) for columns in batch.columns))
            return model(batch.images).mean()

    phases = [
        {"where": {"score": {"max": 2.5}}},
        {"from_step": 2, "where": {"score": {"min": 9.5}, "width": {"min": 16}}},
    ]
    for steps in (3, 4):
        train(changed(scored, defaults__model=RecordingStage, defaults__curriculum=phases, defaults__steps=steps))
    assert seen == [[0.5, 1, 1.5, 2, 2.5]] * 2 + [[9.5, 10, 10.5, 11, 11.5]] * 2
    assert len(reads) == 2


def test_a_phase_that_matches_nothing_is_refused_at_the_start(scored):
    with pytest.raises(UsageError, match=r"curriculum\[0\].where: .*score runs from 0.5 to 11.5"):
        train(changed(scored, defaults__curriculum=[{"from_step": 3, "where": {"score": {"min": 12}}}]))
    assert versions_of(scored["store"], "base") == []
    assert not Path(scored["store"], "starts").exists()
