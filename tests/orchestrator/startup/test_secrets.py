"""What is not known to be harmless stays out of the run, its report and the terminal."""

import shutil
import sys

import pytest

from orchestrator import load
from schemas.urls import secrets_in_urls, without_url_secrets
from tests.support import REPOSITORY, base_only, cascade, changed, files_of, train, write_config
from workers.io.credentials import first_secret_key
from workers.store import RunStore

SECRET_URLS = [
    "http://hunter22@127.0.0.1:9/d.zip",
    "https://me:hunter22@127.0.0.1:9/d.zip",
    "https://me:p@hunter22@127.0.0.1:9/d.zip",
    "s3://KEY:hunter22@bucket/data",
    "s3://KEY:abc/hunter22+x@bucket/data",
    "zip://*.png::http://hunter22@127.0.0.1:9/d.zip",
    "http://127.0.0.1:9/d.zip?auth=hunter22",
    "http://127.0.0.1:9/d.zip?a=1&code=hunter22",
    "http://127.0.0.1:9/d.zip?hunter22hunter22",
]


@pytest.mark.parametrize("url", SECRET_URLS)
def test_a_url_is_shown_without_what_may_be_secret(url):
    shown = without_url_secrets(f"Cannot open {url} today.")
    assert ("hunter22" in shown, shown.endswith(" today."), secrets_in_urls(shown)) == (False, True, [])


@pytest.mark.parametrize(
    "url",
    [
        "hf://datasets/owner/name@main/train",
        "sftp://me@host/run",
        "abfs://box@account.dfs.core.windows.net/run",
        "http://127.0.0.1:8000/icons/a@2x.png",
        "s3://bucket/shard-????.tar",
        "s3://bucket/year=2024/a#1.parquet",
        "/home/me@lab/what?=",
    ],
)
def test_a_harmless_url_stays_as_it_is(url):
    assert (without_url_secrets(url), secrets_in_urls(url)) == (url, [])


@pytest.mark.parametrize(
    ("key", "url"), [*(("data__path", SECRET_URLS[n]) for n in (0, 4, 6)), *(("store", SECRET_URLS[n]) for n in (3, 4))]
)
def test_a_url_with_a_secret_is_refused_and_not_repeated(config, tmp_path, key, url):
    file = write_config(tmp_path / "cascade.yaml", changed(config, **{key: url}))
    env = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    for command in (
        ["train", file],
        ["status", url] if key == "store" else ["init", url, "--out", tmp_path / "a.yaml"],
    ):
        done = cascade(*command, expect=2, env=env)
        assert "storage_options" in done.stderr
        assert "hunter22" not in done.stdout + done.stderr
    assert list(tmp_path.iterdir()) == [file]


def test_a_test_sets_url_with_a_secret_is_refused_and_not_repeated(trained):
    assert "hunter22" not in cascade("eval", trained["store"], "--data", SECRET_URLS[6], expect=2).stderr


def test_a_token_that_the_first_release_recorded_is_not_shown_again(tmp_path):
    run = shutil.copytree(REPOSITORY / "tests/fixtures/release-0.1.0/run", tmp_path / "run")
    for path in run.glob("starts/*.json"):
        path.write_text(path.read_text().replace("/cascade-fixture/data", SECRET_URLS[0]))
    assert [stage.step for stage in load(run).status()] == [8, 8]
    load(run).report()
    assert "http://***@127.0.0.1:9/d.zip" in (run / "report.html").read_text()


def test_the_usual_options_are_known_to_be_harmless():
    options = {"endpoint_url": "http://127.0.0.1:9", "anon": False, "profile": "lab", "token": "google_default"}
    options |= {"client_kwargs": {"region_name": "eu"}, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
    assert first_secret_key(options) is None


def test_the_arguments_of_a_users_script_are_recorded_only_where_they_are_known_to_be_harmless(
    config, tmp_path, monkeypatch
):
    arguments = ["--login", "hunter22", "--pin=hunter22", "-phunter22", "hunter22", "--set", "cluster.env.A=hunter22"]
    monkeypatch.setattr(sys, "argv", ["script.py", str(tmp_path), *arguments, "--stage", "base"])
    train(base_only(config, defaults__steps=1, text=None))
    assert RunStore.at(config["store"]).current_start().command[1:] == [
        *(str(tmp_path), "--login", "***", "--pin=***", "***", "***", "--set", "cluster.env.A=***", "--stage", "base")
    ]
    assert not any(b"hunter22" in contents for contents in files_of(config["store"]).values())
