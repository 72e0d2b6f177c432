import re

import yaml
from typer.main import get_command

from orchestrator.cli.commands import app
from schemas.config.loading import load_config
from schemas.config.messages import _all_keys
from schemas.config.run import Config
from tests.support import REPOSITORY

DOCS = sorted((REPOSITORY / "docs").rglob("*.md"))
PAGES = [*(REPOSITORY / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")), *DOCS]


def test_every_key_is_in_the_config_reference():
    text = (REPOSITORY / "docs/reference/config.md").read_text()
    keys = {key.removeprefix("defaults.") for key in _all_keys(Config)}
    written_by_train = (
        "model.inherited.",
        "model.pipeline",
        "autoencoder.latents",
        "text.pipeline_folder",
        "dataset.validation_objects",
    )
    keys = {key for key in keys if not key.startswith(written_by_train)}
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert {key for key in leaves if f"`{key}`" not in text} == set()
    assert load_config(yaml.safe_load(re.search(r"```yaml(.*?)```", text, re.DOTALL)[1])).stages


def test_every_command_and_option_is_in_the_command_reference():
    text = (REPOSITORY / "docs/reference/commands.md").read_text()
    commands = get_command(app).commands
    options = {option for command in commands.values() for parameter in command.params for option in parameter.opts}
    assert {name for name in commands if f"`{name} " not in text} == set()
    assert {option for option in options if option.startswith("-") and option not in text} == set()


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_links_to_sections_find_them():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text())]
    assert links
    assert [
        (file, anchor) for page, file, anchor in links if anchor not in anchors(page.parent / file if file else page)
    ] == []


def test_the_readme_links_to_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    assert [page for page in DOCS if f"]({page.relative_to(REPOSITORY).as_posix()})" not in readme] == []


def test_the_tests_and_examples_that_pages_name_exist():
    paths = {
        path for page in PAGES for path in re.findall(r"\b(?:tests|examples)/[\w/]+(?:\.py|\.ipynb)?", page.read_text())
    }
    assert paths
    assert {path for path in paths if not (REPOSITORY / path).exists()} == set()
