import functools
import importlib.util
import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from orchestrator.backends.ray.installation import has_ray
from tests import warm
from tests.azurite import Azurite, find_azurite
from tests.browser import OFFLINE
from tests.gcs import Gcs
from tests.minio import Minio, find_minio, find_old_minio
from tests.support import (
    COMMAND,
    HOSTILE,
    changed,
    tiny_config,
    train,
    write_images,
    write_shapes,
    write_t5,
    write_vision_model,
)
from tests.workers.store.support import BUCKETS, new_bucket

REHEARSING = bool(os.environ.get("CASCADE_REHEARSE_GPU"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ.pop("RAY_ADDRESS", None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # tests share the cores, and spinning threads would starve each other
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # a test may start cuBLAS before a worker sets this
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

# Under `nohup`, the runs that tests start would inherit an ignored SIGHUP. A handler is not inherited.
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
# A script's background job ignores SIGINT in the same way.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("ray") and not has_ray():
        pytest.skip("needs Ray")
    if item.get_closest_marker("gpu") and not (REHEARSING and "gpu_device" in item.fixturenames):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def gpu_device():
    """The device of a `gpu` test whose body can also be rehearsed on the CPU."""
    return "cpu" if REHEARSING else "cuda"


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path, monkeypatch):
    """`submit` notes there where a run went."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_t5(tmp_path_factory.mktemp("t5"))


def _require(found, what):
    if not found:
        if os.environ.get("CASCADE_REQUIRE_SERVERS"):
            pytest.fail(f"{what} is required, and was not found")
        pytest.skip(f"needs {what}, which `make install servers` installs")
    return found


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio"), _require(find_minio(), "MinIO")) as server:
        yield server


@pytest.fixture(scope="session")
def old_minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio"), _require(find_old_minio(), "an old MinIO")) as server:
        yield server


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    _require(find_azurite() and importlib.util.find_spec("adlfs"), "Azurite with adlfs")
    with Azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs():
    _require(importlib.util.find_spec("gcsfs"), "gcsfs")
    with Gcs() as server:
        yield server


@pytest.fixture(params=BUCKETS)
def bucket(request):
    """A new store on each kind of server."""
    return new_bucket(request, request.param)


@pytest.fixture
def config(tmp_path, data, encoder):
    return tiny_config(tmp_path / "run", data, encoder)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, data, encoder):
    """The config of a finished two-stage run, with previews and validation. Tests must leave the run as it is."""
    config = tiny_config(tmp_path_factory.mktemp("trained") / "run", data, encoder)
    config = changed(config, defaults__steps_per_job=10, preview={"count": 4}, evaluation={"validation_examples": 32})
    train(config)
    return config


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def evaluated(tmp_path_factory, data, encoder, network):
    """Like `trained`, with three rounds and every kind of score."""
    config = changed(
        tiny_config(tmp_path_factory.mktemp("evaluated") / "run", data, encoder),
        text__max_tokens=77,
        data__validation={"held": str(write_images(tmp_path_factory.mktemp("held"), count=9, seed=1))},
        defaults__steps=30,
        defaults__steps_per_job=10,
        defaults__optimizer__lr=1e-2,
        preview={"prompts": ["a red dot", HOSTILE], "count": 2},
        evaluation={"every": 2, "validation_every": 1, "validation_examples": 40, "psnr_images": 3},
        evaluation__metrics=["fid", "kid"],
        evaluation__samples=6,
        evaluation__network=network,
    )
    train(config)
    return config


@pytest.fixture
def launch(tmp_path):
    """Starts the command in the background, and ends it after the test."""
    started = []

    def start(*arguments, env=None):
        log = tmp_path / f"command-{len(started)}.log"
        with log.open("w") as file:
            process = warm.start([COMMAND, *arguments], file, file, env)
        process.log = log
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
        print(process.log.read_text())


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    """Returns the folder of a family's small stock pipeline. Tests must leave it as it is."""
    from tests.pipelines import write_pipeline

    folder = tmp_path_factory.mktemp("pipelines")
    return functools.cache(lambda family: write_pipeline(family, folder / family))


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CASCADE_REQUIRE_CHROMIUM") else pytest.skip)("needs `chromium` on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a file in a new page. The test fails if the page logs an error or asks for another file."""
    pages, trouble = [], []

    def note(request):
        if not (request.is_navigation_request() or request.url.startswith("data:")):
            trouble.append(request.url)

    def open_page(path, *, touch=False):
        pages.append(page := browser.new_page(has_touch=touch))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("request", note)
        page.goto(Path(path).as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert trouble == []
