"""Tiny configs, data and helpers that the tests share."""

import contextlib
import copy
import ipaddress
import json
import shutil
import subprocess
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import numpy as np
import psutil
import yaml
from PIL import Image

import orchestrator
from schemas.config.loading import load_config
from schemas.jobs import StageSpec
from schemas.records.checkpoints import Version
from schemas.records.run import Encoder, StagePlan, Start
from tests import warm
from workers.store import RunStore
from workers.user_code import code_of

REPOSITORY = Path(__file__).parent.parent
COMMAND = warm.command()
STEP_HOOKS = str(REPOSITORY / "tests/step_hooks")
WORDS = ["a", "red", "green", "blue", "square", "dot"]
TINY_TRANSFORMER = {"kind": "transformer", "width": 16, "depth": 2, "head_dim": 8, "decoder_channels": 4}
HOSTILE = "</li></script><img src=x onerror=document.title=666> [red]{{7*7}}\x1b[2J"


def write_images(folder, count=24, size=16, captions=True, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = rng.integers(0, 60, (size, size, 3), dtype=np.uint8)
        pixels[..., number % 3] += 180
        Image.fromarray(pixels).save(folder / f"{number:03d}.png")
        if captions:
            colour = WORDS[1 + number % 3]
            (folder / f"{number:03d}.txt").write_text(f"a {colour} square\nA {colour} dot\n")
    return folder


def write_shapes(folder):
    """Writes 23 captioned pictures of six shapes, one of which is rare. A picture's red tells its number."""
    sizes = [(40, 40)] * 7 + [(60, 40)] * 6 + [(30, 60)] * 5 + [(48, 36)] * 2 + [(90, 30)] * 2 + [(20, 80)]
    rng = np.random.default_rng(0)
    for number, size in enumerate(sizes):
        pixels = np.array(Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8)).resize(size))
        pixels[..., 0] = 10 * number
        Image.fromarray(pixels).save(folder / f"{number:03d}.png")
        (folder / f"{number:03d}.txt").write_text(f"a {WORDS[1 + number % 3]} dot")
    return folder


def write_t5(folder):
    """A real T5 of one small layer, so that no test but the demo's needs the network."""
    import torch
    from transformers import T5Config, T5EncoderModel, T5Tokenizer

    vocabulary = [(piece, 0.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS)]]
    T5Tokenizer(vocab=vocabulary, extra_ids=0).save_pretrained(folder)
    torch.manual_seed(0)
    shape = T5Config(vocab_size=len(vocabulary), d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    T5EncoderModel(shape).save_pretrained(folder)
    return folder


def write_vision_model(folder):
    import torch
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    shape = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=4)
    Dinov2Model(shape).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 16}}')
    return folder


def tiny_config(store, data, encoder=None):
    return {
        "store": str(store),
        "device": "cpu",
        "data": {"path": str(data), "validation": 0, "caption_lines": "alternatives"},
        "text": encoder and {"encoder": str(encoder), "max_tokens": 6},
        "defaults": {
            "model": {"dims": [8, 16], "attention": [False, False], "head_dim": 8},
            "batch_size": 5,
            "steps": 20,
            "steps_per_job": 20,
            "threads": 1,
            "optimizer": {"lr": 1e-3, "warmup_steps": 2},
            "sampling": {"steps": 2},
        },
        "stages": [{"name": "base", "image_size": 8}, {"name": "sr", "image_size": 16, "crop_size": 8}],
        "preview": None,
        "evaluation": None,
    }


def changed(config, **overrides):
    """A copy with `--set` overrides, where `__` stands for a dot."""
    config = copy.deepcopy(config)
    for key, value in overrides.items():
        section, (*parents, leaf) = config, key.split("__")
        for part in parents:
            if isinstance(section, list):
                section = next(stage for stage in section if stage["name"] == part)
            else:
                section[part] = section.get(part) or {}
                section = section[part]
        section[leaf] = str(value) if isinstance(value, Path) else value
    return config


def copied_run(config, store):
    """Returns the config of a copy of its run, which a test may change."""
    return changed(config, store=shutil.copytree(config["store"], store))


def base_only(config, **overrides):
    return changed(config | {"stages": config["stages"][:1]}, **overrides)


def write_config(path, config):
    path.write_text(yaml.safe_dump(config))
    return path


def train(config, **options):
    return orchestrator.train(config, backend="sequential", quiet=True, **options)


def make_start(config, text_dim=None):
    """A start for code below the driver, without a store."""
    cascade = load_config(config).cascade()
    plans = {
        s.name: StagePlan(steps=s.steps, steps_per_job=s.steps_per_job, devices=1, threads=1) for s in cascade.stages
    }
    encoder = text_dim and Encoder(source="t5", revision="0", dim=text_dim, max_tokens=6)
    where = {"time": 0, "host": "here", "pid": 1, "backend": "sequential", "device": "cpu"}
    return Start(config=cascade, encoder=encoder, dataset="00", plans=plans, **where)


def make_spec(config, name="base", text_dim=None):
    return StageSpec(make_start(config, text_dim), name, code_of(load_config(config)))


def draft_after(parent, nonce, **fields):
    step = parent.step if parent else 0
    values = {"stage": "base", "start": 1, "recipe": "r", "loss": 0.5, "precision": "fp32", "workers": []}
    values |= {"started": 0, "finished": 1, "train_seconds": 1, "from_step": step, "step": step + 10}
    return Version(
        number=parent.number + 1 if parent else 1, nonce=nonce, parent=parent and parent.id, **values | fields
    )


def checksums(store, options=None):
    """Each stage's step, and the SHA-256 of its weights, EMA and optimizer state."""
    run = RunStore.at(str(store), options)
    versions = [run.stage(stage.name).latest() for stage in run.latest_start().config.stages]
    return {v.stage: (v.step, {name: file.sha256 for name, file in v.files.items()}) for v in versions}


def tensors(store, stage="base", blob="weights"):
    from workers.checkpoint.snapshot import read_snapshot

    stage_store = RunStore.at(str(store)).stage(stage)
    return read_snapshot(stage_store, stage_store.latest(), [blob])[blob].by_name()


def difference(first, second):
    """The distance between two sets of weights, as a root mean square."""
    squares = sum((first[name] - second[name]).square().sum().item() for name in first)
    return (squares / sum(tensor.numel() for tensor in first.values())) ** 0.5


def damage(path):
    """Flips one bit, as a failing disk would."""
    contents = bytearray(path.read_bytes())
    contents[-1] ^= 1
    path.write_bytes(contents)


def blob_file(store, number, name="weights", stage="base"):
    (path,) = Path(store).glob(f"stages/{stage}/blobs/{number:08d}-*/{name}.safetensors")
    return path


def numbers_with_weights(store, stage="base"):
    return [blobs.number for blobs in RunStore.at(str(store)).stage(stage).with_blobs()]


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def cascade(*arguments, expect=0, command=COMMAND, env=None, cwd=None, cold=False):
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = warm.start([command, *arguments], stdout, stderr, env, cwd, cold=cold or command != COMMAND)
        try:
            process.wait(600)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        done = subprocess.CompletedProcess(process.args, process.returncode, stdout.read(), stderr.read())
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def borrowing_environment(folder):
    """The bin folder of a new environment, which borrows this one's dependencies but not its editable install."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def history(run):
    return [json.loads(line) for line in cascade("history", run, "--json").stdout.splitlines()]


def versions_of(store, stage, options=None):
    return list(RunStore.at(str(store), options).stage(stage).lineage())


def stored_scores(store, stage="base"):
    """By step, and by name and set."""
    found = {}
    for path in sorted(Path(store).glob(f"stages/{stage}/evals/*/*.json")):
        record = json.loads(path.read_text())
        found.setdefault(record["step"], {}).update({f"{s['name']}/{s['data']}": s["value"] for s in record["scores"]})
    return found


def wait_until(condition, process=None, seconds=300, pause=0.02):
    """Rests longer after a costly look: Ray's workers have a low priority, and busy polling would starve them."""
    deadline = (asked := time.monotonic()) + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None, f"the command ended with {process.returncode}"
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(max(pause, min(10 * (time.monotonic() - asked), 1)))
        asked = time.monotonic()
    return result


def alive(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if lives(process)]


def addresses(processes):
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {end.ip for socket in process.net_connections() for end in (socket.laddr, socket.raddr) if end}
    return {ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in found}
