import re

import yaml
from typer.main import get_command

from orchestrator.cli.commands import app
from schemas.config.loading import load_config
from schemas.config.messages import _all_keys
from schemas.config.run import Config
from tests.support import REPOSITORY

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def test_every_key_is_in_the_config_reference():
    text = (REPOSITORY / "docs/reference/config.md").read_text() + (REPOSITORY / "docs/guides/clusters.md").read_text()
    keys = {key.removeprefix("defaults.") for key in _all_keys(Config)}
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
