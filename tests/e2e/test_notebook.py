"""Runs the example notebook, and interrupts training, in a real Jupyter kernel."""

import re
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from orchestrator import load
from tests.browser import loss_chart, readout
from tests.support import REPOSITORY, wait_until


@pytest.fixture(autouse=True)
def own_jupyter_folders(tmp_path, monkeypatch):
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    """The outputs of each of the example's code cells."""
    folder = tmp_path_factory.mktemp("notebook")
    notebook = nbformat.read(REPOSITORY / "examples/notebook/fork_and_compare.ipynb", as_version=4)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("JUPYTER_DATA_DIR", "IPYTHONDIR", "TMPDIR"):
            patch.setenv(name, str(folder))
        with ThreadPoolExecutor(1) as thread:
            thread.submit(
                NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute
            ).result()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def test_the_example_shows_progress_previews_its_run_and_a_comparison(executed, tmp_path, visit):
    _, training, sample, comparing, module = executed
    bars, preview = (output.data for output in training if output.output_type == "display_data")
    assert '<progress value="300" max="300">' in bars["text/html"]
    assert "Preview of round 3" in preview["text/plain"] and preview["image/png"]
    assert [output for cell in executed for output in cell if output.get("name") == "stderr"] == []
    assert sample[-1].data["text/html"].count("<img") == 8
    before, after = map(float, re.findall(r"\d+\.\d+", module[-1].text))
    assert after < before / 10

    for outputs, lines in ((training, 2), (comparing, 6)):
        (tmp_path / "output.html").write_text('<meta charset="utf-8">' + outputs[-1].data["text/html"])
        frame = visit(tmp_path / "output.html").frame_locator("iframe")
        chart = loss_chart(frame)
        chart.locator(".plot").press("End")
        assert (readout(chart)[0], len(readout(chart)[1])) == ("Step 300", lines)
        assert frame.locator("figure:not(.chart) > figcaption").all_inner_texts() == ["circle", "square", "triangle"]


CELL = """
import orchestrator, torch
stage = {"model": torch.nn.Linear(1, 1), "loss": torch.nn.MSELoss(), "dataset": [torch.ones(2, 1).unbind()] * 9}
orchestrator.train({"store": "run", "stages": [stage | {"steps": 10**7, "steps_per_job": 10**7}]})
"""


def test_an_interrupt_saves_and_the_cell_resumes(tmp_path):
    def interrupted(client, manager, after):
        reply = client.execute(CELL)
        wait_until(lambda: (tmp_path / "run/run.json").exists() and steps_reached() > after)
        manager.interrupt_kernel()
        content = client.get_shell_msg(timeout=120)
        assert content["parent_header"]["msg_id"] == reply
        assert content["content"]["ename"] == "Stopped"
        (status,) = load(tmp_path / "run").status()
        assert content["content"]["traceback"] == [
            f"Stopped, with base at step {status.step:,}. The same call continues."
        ]
        return status.step

    def steps_reached():
        beat = load(tmp_path / "run").store.stage("base").heartbeat()
        return beat.step if beat and beat.state == "running" else 0

    def twice():
        manager, client = start_new_kernel(cwd=tmp_path)
        try:
            first = interrupted(client, manager, 0)
            return first, interrupted(client, manager, first)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)

    with ThreadPoolExecutor(1) as thread:  # the browser's event loop may be running in this one
        first, second = thread.submit(twice).result()
    assert [(saved.from_step, saved.step) for saved in load(tmp_path / "run").history()] == [
        (0, first),
        (first, second),
    ]
