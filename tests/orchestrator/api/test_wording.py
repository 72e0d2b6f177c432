import ast
import re

import pytest

from orchestrator import UsageError, load
from orchestrator.api.wording import for_python
from tests.support import REPOSITORY, cascade, train

# No function of the Python API raises the messages of these files.
COMMAND_LINE_ONLY = (
    r"cli/|submit/|api/(init|fine_tuning|inspect_data|sample_folder|wording|doctor/)|provenance|node_process"
)
FLAGS_OF_OTHER_PROGRAMS = ("--qos", "--address=", "--gcs-address", "--autoscaling-config")


def test_a_mistake_is_named_by_its_argument_in_python_and_by_its_flag_in_a_shell(trained, tmp_path):
    run = load(trained)
    for call, message in [
        (lambda: run.sample(at="soon"), "^at: 'soon' is not understood"),
        (lambda: run.sample(strength=0.5), "`mask` and `strength` are for a picture .* Give one with `init`"),
        (lambda: run.rollback(), "roll back: `stages` to go back one checkpoint, or `version` or `step`"),
        (lambda: train(trained, max_time="soon"), "^max_time: "),
        (lambda: train(trained, overrides={"stages.x.steps": 1}), r'^overrides\["stages.x.steps"\]: there is no stage'),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    assert "--at: 'soon'" in cascade("export", run.location, "--at", "soon", "--out", tmp_path, expect=2).stderr


def test_paths_and_quoted_text_stay_as_they_are():
    text = "/runs/--at/x and a--force and '--raw' and --out-of-date"
    assert for_python(text) == text


def test_every_flag_in_a_message_has_a_wording_for_python():
    files = [
        path for package in ("orchestrator", "workers", "schemas") for path in (REPOSITORY / package).rglob("*.py")
    ]
    left = set()
    for path in (path for path in files if not re.search(COMMAND_LINE_ONLY, path.as_posix())):
        tree = ast.parse(path.read_text())
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                worded = re.sub(r"`cascade [^`]*(`|$)", "", for_python(node.value))
                left |= {(path.name, flag) for flag in re.findall(r"(?<![\w-])--[a-z][\w=-]*", worded)}
    assert {(name, flag) for name, flag in left if not flag.startswith(FLAGS_OF_OTHER_PROGRAMS)} == set()
    assert (
        for_python("go back with `cascade rollback RUN --stage sr --step 80`")
        == 'go back with `run.rollback("sr", step=80)`'
    )
